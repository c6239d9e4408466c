"""Attention: each token asks a query, and gets back a mix of the values whose keys match it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from lm.config import ModelConfig
from lm.model.cache import KVCache
from lm.model.layers import NO_DROPOUT, Dropout, Norm, linear
from lm.model.positions import rotate
from lm.model.similarity import Similarity, scaled_dot, similarity

MASKED = -1e30  # Minus infinity would make a row with no visible slot NaN.


def causal_mask(time: int) -> Bool[Array, "1 time time"]:
    """Each token sees itself and those before it."""
    return jnp.tri(time, dtype=bool)[None]


def attention_weights(
    queries: Float[Array, "batch heads time head_size"],
    keys: Float[Array, "batch kv_heads slots head_size"],
    mask: Bool[Array, "#batch time slots"],
    similarity: Similarity = scaled_dot,
) -> Float[Array, "batch heads time slots"]:
    """softmax(similarity(Q, K)), over the slots where `mask` is true."""
    # Heads that share a key head are stacked along time, so the keys need no copies.
    grouped = queries.reshape(*keys.shape[:2], -1, queries.shape[-1])
    scores = similarity(grouped, keys).reshape(*queries.shape[:3], -1)
    return jax.nn.softmax(jnp.where(mask[:, None], scores, MASKED), axis=-1)


def attend(
    queries: Float[Array, "batch heads time head_size"],
    keys: Float[Array, "batch kv_heads slots head_size"],
    values: Float[Array, "batch kv_heads slots head_size"],
    mask: Bool[Array, "#batch time slots"],
    dropout: Dropout = NO_DROPOUT,
    similarity: Similarity = scaled_dot,
) -> Float[Array, "batch heads time head_size"]:
    """The weights times V. By default, that is softmax(Q K' / sqrt(head_size)) V."""
    weights = dropout(attention_weights(queries, keys, mask, similarity)).astype(values.dtype)
    batch, kv_heads, slots, _ = values.shape
    return (weights.reshape(batch, kv_heads, -1, slots) @ values).reshape(queries.shape)


# `attend`, or an accelerator's kernel that computes the same.
Attend = Callable[[Array, Array, Array, Array, Dropout, Similarity], Array]


class Attention(nnx.Module):
    """Multi-head self-attention, with optional grouped queries, QK-norm and rotary positions."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        width, size = config.width, config.head_width
        self.head_size = size
        self.rope_theta = config.rope_theta if config.positions == "rotary" else None
        self.query = linear(width, config.heads * size, config, dtype, rngs)
        self.key = linear(width, config.key_heads * size, config, dtype, rngs)
        self.value = linear(width, config.key_heads * size, config, dtype, rngs)
        self.output = linear(config.heads * size, width, config, dtype, rngs)
        self.similarity = similarity(config)
        self.query_norm, self.key_norm = (
            Norm(size, config.norm_eps) if config.qk_norm else None for _ in range(2)
        )

    def __call__(
        self,
        x: Float[Array, "batch*time width"],
        positions: Int[Array, "#batch time"],
        mask: Bool[Array, "#batch time slots"],
        cache: KVCache | None = None,
        dropout: Dropout = NO_DROPOUT,
        attend: Attend = attend,
    ) -> tuple[Float[Array, "batch*time width"], KVCache]:
        time = positions.shape[1]

        def split_heads(y: Float[Array, "batch*time _"]) -> Float[Array, "batch _ time head_size"]:
            return y.reshape(len(x) // time, time, -1, self.head_size).swapaxes(1, 2)

        @jax.checkpoint  # The backward pass does this again, which is quicker than storing it.
        def norm_and_rotate(norm: Norm | None, y: Float[Array, "batch _ time head_size"]) -> Array:
            y = y if norm is None else norm(y)
            return y if self.rope_theta is None else rotate(y, positions, self.rope_theta)

        # As one unit, these two add their gradients for x inside the matmul, with no pass to sum.
        keys, values = jax.jit(lambda *layers: [layer(x) for layer in layers])(self.key, self.value)
        queries = norm_and_rotate(self.query_norm, split_heads(self.query(x)))
        keys, values = norm_and_rotate(self.key_norm, split_heads(keys)), split_heads(values)

        cache = KVCache(keys, values, time) if cache is None else cache.append(keys, values)
        mixed = attend(queries, cache.keys, cache.values, mask, dropout, self.similarity)
        return self.output(mixed.swapaxes(1, 2).reshape(len(x), -1)), cache
