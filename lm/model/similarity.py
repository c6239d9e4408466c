"""How well each query matches each key. Attention is a soft look-up by one of these scores."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lm.config.model import ModelConfig
from lm.model.products import einsum_float32

Queries = Float[Array, "batch heads queries head_size"]
Keys = Float[Array, "batch heads keys head_size"]
Scores = Float[Array, "batch heads queries keys"]
Similarity = Callable[[Queries, Keys], Scores]


def dot(q: Queries, k: Keys) -> Scores:
    """q'k"""
    return einsum_float32("bhqd,bhkd->bhqk", q, k)


def scaled_dot(q: Queries, k: Keys) -> Scores:
    """q'k / sqrt(d), which keeps the scores' variance from growing with the head size d."""
    return dot(q, k) * (1 / math.sqrt(q.shape[-1]))


def gaussian(q: Queries, k: Keys) -> Scores:
    """-|q - k|^2 / (2 sqrt(d)), the logarithm of a Gaussian kernel."""
    q_squared, k_squared = (jnp.square(x.astype(jnp.float32)).sum(axis=-1) for x in (q, k))
    distances = q_squared[..., :, None] - 2 * dot(q, k) + k_squared[..., None, :]
    return -distances / (2 * math.sqrt(q.shape[-1]))


class General(nnx.Module):
    """q'Wk (Luong et al. 2015)"""

    def __init__(self, heads: int, size: int):
        self.bilinear = nnx.Param(jnp.zeros((heads, size, size)))

    def __call__(self, q: Queries, k: Keys) -> Scores:
        return dot(q @ self.bilinear[...].astype(q.dtype), k)


class Additive(nnx.Module):
    """v' tanh(Wq + Uk) (Bahdanau et al. 2015)"""

    def __init__(self, heads: int, size: int):
        self.w = nnx.Param(jnp.zeros((heads, size, size)))
        self.u = nnx.Param(jnp.zeros((heads, size, size)))
        self.v = nnx.Param(jnp.zeros((heads, size)))

    def __call__(self, q: Queries, k: Keys) -> Scores:
        wq, uk = q @ self.w[...].mT, k @ self.u[...].mT
        pairs = jnp.tanh(wq[:, :, :, None] + uk[:, :, None, :])
        return (pairs * self.v[...][:, None, None]).sum(axis=-1)


def similarity(config: ModelConfig) -> Similarity:
    """One that learns has its own parameters for each key head."""
    if config.similarity == "general":
        return General(config.key_heads, config.head_width)
    if config.similarity == "additive":
        return Additive(config.key_heads, config.head_width)
    return {"dot": dot, "scaled_dot": scaled_dot, "gaussian": gaussian}[config.similarity]
