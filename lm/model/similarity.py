"""How well each query matches each key. Attention is a soft look-up by one of these scores."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from lm.config.model import ModelConfig
from lm.model.products import einsum_float32
from lm.model.roles import Role, Shape, Values, normal, parameter

QueryVectors = Float[Array, "batch heads queries head_size"]
KeyVectors = Float[Array, "batch heads keys head_size"]
AttentionScores = Float[Array, "batch heads queries keys"]
Similarity = Callable[[QueryVectors, KeyVectors], AttentionScores]


def dot(q: QueryVectors, k: KeyVectors) -> AttentionScores:
    """q'k"""
    return einsum_float32("bhqd,bhkd->bhqk", q, k)


def scaled_dot(q: QueryVectors, k: KeyVectors) -> AttentionScores:
    """q'k / sqrt(d), which keeps the scores' variance from growing with the head size d."""
    return dot(q, k) * (1 / math.sqrt(q.shape[-1]))


def gaussian(q: QueryVectors, k: KeyVectors) -> AttentionScores:
    """-|q - k|^2 / (2 sqrt(d)), the logarithm of a Gaussian kernel."""
    q_squared = jnp.square(q.astype(jnp.float32)).sum(axis=-1)
    k_squared = jnp.square(k.astype(jnp.float32)).sum(axis=-1)
    distances = q_squared[..., :, None] - 2 * dot(q, k) + k_squared[..., None, :]
    return -distances / (2 * math.sqrt(q.shape[-1]))


class General(nnx.Module):
    """q'Wk (Luong et al. 2015)"""

    def __init__(self, heads: int, size: int):
        self.bilinear = parameter((heads, size, size), Role(_as_scaled_dot, "others"))

    def __call__(self, q: QueryVectors, k: KeyVectors) -> AttentionScores:
        return dot(q @ self.bilinear[...].astype(q.dtype), k)


def _as_scaled_dot(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    heads, size, _ = shape
    return np.tile(np.eye(size, dtype=np.float32) * size**-0.5, (heads, 1, 1))


class Additive(nnx.Module):
    """v' tanh(Wq + Uk) (Bahdanau et al. 2015)"""

    def __init__(self, heads: int, size: int):
        role = Role(_unit_length, "others")
        self.w = parameter((heads, size, size), role)
        self.u = parameter((heads, size, size), role)
        self.v = parameter((heads, size), role)

    def __call__(self, q: QueryVectors, k: KeyVectors) -> AttentionScores:
        wq, uk = q @ self.w[...].mT, k @ self.u[...].mT
        pairs = jnp.tanh(wq[:, :, :, None] + uk[:, :, None, :])
        return (pairs * self.v[...][:, None, None]).sum(axis=-1)


def _unit_length(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    return normal(random, shape, 1 / math.sqrt(shape[-1]))


def similarity(config: ModelConfig) -> Similarity:
    """One that learns has its own parameters for each key head."""
    if config.similarity == "general":
        return General(config.key_heads, config.head_width)
    if config.similarity == "additive":
        return Additive(config.key_heads, config.head_width)
    return {"dot": dot, "scaled_dot": scaled_dot, "gaussian": gaussian}[config.similarity]
