"""Attention (Vaswani et al. 2017), the only place where tokens learn of each other.

Each token makes a query (what it looks for), a key (what it can be found by) and a value (what it
passes on). It gets back the mean of the values, weighted by how well their keys match its query.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from lm.config.model import ModelConfig
from lm.model.cache import KVCache
from lm.model.layers import NO_DROPOUT, Dropout, Norm, linear, pick
from lm.model.masks import Mask
from lm.model.positions import rotate
from lm.model.relative import Relative
from lm.model.similarity import Similarity, scaled_dot, similarity

MASKED = -1e30  # Its softmax is 0. Minus infinity would make a row that sees nothing NaN.

Heads = Float[Array, "batch heads time head_size"]
KVHeads = Float[Array, "batch kv_heads slots head_size"]  # a slot for each token that can be seen
Positions = Int[Array, "#batch time"]
TokenTypes = Int[Array, "batch time"] | None  # 0, or 1 in the second text of a pair
Places = Int[Array, "batch chosen"] | None  # the only tokens whose results are wanted, or all


def masked_scores(
    q: Heads, k: KVHeads, visible: Bool[Array, "#batch time slots"], similarity: Similarity
) -> Float[Array, "batch heads time slots"]:
    # Grouped-query attention: heads that share a key head are stacked, so the keys need no copies.
    grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
    scores = similarity(grouped, k).reshape(*q.shape[:3], -1)
    return jnp.where(visible[:, None], scores, MASKED)


def attention_weights(
    q: Heads, k: KVHeads, mask: Mask, similarity: Similarity = scaled_dot
) -> Float[Array, "batch heads time slots"]:
    """softmax(similarity(Q, K)). Each row sums to 1, over the keys that the mask lets it see."""
    visible = mask.matrix(q.shape[2], k.shape[2])
    return jax.nn.softmax(masked_scores(q, k, visible, similarity), axis=-1)


def attend(
    q: Heads,
    k: KVHeads,
    v: KVHeads,
    mask: Mask,
    dropout: Dropout = NO_DROPOUT,
    similarity: Similarity = scaled_dot,
) -> Heads:
    """The weights times V. By default, that is softmax(Q K' / sqrt(head_size)) V."""
    weights = dropout(attention_weights(q, k, mask, similarity)).astype(v.dtype)
    batch, kv_heads, slots, _ = v.shape
    return (weights.reshape(batch, kv_heads, -1, slots) @ v).reshape(q.shape)


# `attend`, or one of `kernels/` that computes the same.
Attend = Callable[[Heads, KVHeads, KVHeads, Mask, Dropout, Similarity], Heads]


class Attention(nnx.Module):
    """Multi-head attention: several small attentions side by side, each free to seek its own thing.

    QK-norm (Henry et al. 2020) bounds the scores, so that high learning rates are safe.
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        width, size = config.width, config.head_width
        self.config, self.head_size = config, size
        self.query = linear(width, config.heads * size, config.has_qkv_bias, dtype, rngs)
        self.key = linear(width, config.key_heads * size, config.has_qkv_bias, dtype, rngs)
        self.value = linear(width, config.key_heads * size, config.has_qkv_bias, dtype, rngs)
        self.output = linear(config.heads * size, width, config.has_output_bias, dtype, rngs)
        self.similarity = similarity(config)
        self.relative = Relative(config, dtype, rngs) if config.positions == "relative" else None
        self.query_norm, self.key_norm = (
            Norm(size, config.norm_eps) if config.qk_norm else None for _ in range(2)
        )

    def __call__(
        self,
        x: Float[Array, "batch*time width"],
        positions: Positions,
        mask: Mask,
        cache: KVCache | None = None,
        dropout: Dropout = NO_DROPOUT,
        attend: Attend = attend,
        kv: tuple[Float[Array, "batch*slots width"], Positions] | KVCache | None = None,
        token_types: TokenTypes = None,
        at: Places = None,
    ) -> tuple[Float[Array, "batch*time width"], KVCache]:
        """Self-attention, or with `kv`, cross-attention: to those tokens, or to cached keys."""
        if not isinstance(kv, KVCache):
            kv = self.keys_and_values(*kv or (x, positions), cache)
        scores = self.relative.similarity(positions, token_types, at) if self.relative else None
        if at is not None:
            x, mask = pick(x, at), mask.of_queries(at, positions.shape[1])
            positions = jnp.take_along_axis(positions, at, axis=1)
        q = self._split_heads(self.query(x), positions)
        q = self._norm_and_rotate(self.query_norm, q, positions)
        dropout = dropout.with_rate(self.config.attention_dropout)
        heads = attend(q, kv.keys, kv.values, mask, dropout, scores or self.similarity)
        # Concatenate the heads, and project them back into the residual stream.
        return self.output(heads.swapaxes(1, 2).reshape(len(x), -1)), kv

    def keys_and_values(
        self, x: Float[Array, "batch*slots width"], positions: Positions, cache: KVCache | None
    ) -> KVCache:
        # K = x Wk and V = x Wv. Under one jit, their gradients are summed inside the matmul.
        k, v = jax.jit(lambda key, value: (key(x), value(x)))(self.key, self.value)
        k, v = self._split_heads(k, positions), self._split_heads(v, positions)
        k = self._norm_and_rotate(self.key_norm, k, positions)
        return KVCache(k, v) if cache is None else cache.append(k, v)

    def _split_heads(self, y: Float[Array, "batch*time _"], positions: Positions) -> Heads:
        time = positions.shape[1]
        return y.reshape(len(y) // time, time, -1, self.head_size).swapaxes(1, 2)

    def _norm_and_rotate(self, norm: Norm | None, y: Heads, positions: Positions) -> Heads:
        @jax.checkpoint  # The backward pass does this again, which is quicker than storing it.
        def both(norm: Norm | None, y: Heads, at: Positions) -> Heads:
            y = y if norm is None else norm(y)
            return rotate(y, at, self.config) if self.config.positions == "rotary" else y

        return both(norm, y, positions)  # type: ignore[no-any-return]
