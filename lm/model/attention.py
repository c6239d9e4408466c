"""Attention (Vaswani et al. 2017), the only place where tokens learn of each other.

Each token makes a query (what it looks for), a key (what it can be found by) and a value (what it
passes on). It gets back the mean of the values, weighted by how well their keys match its query.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from lm.config.model import ModelConfig
from lm.model.layers import ATTENTION_OUTPUT, ATTENTION_WEIGHTS, NO_DROPOUT, Dropout, Norm, linear
from lm.model.masks import Mask, mask_rule_of
from lm.model.positions import rotate
from lm.model.relative import Relative
from lm.model.roles import FROM_STREAM, GAIN, TO_STREAM, parameter
from lm.model.side_inputs import Attended, Hidden, Positions, SideInputs
from lm.model.similarity import Similarity, scaled_dot, similarity

MASKED = -1e30  # Its softmax is 0. Minus infinity would make a row that sees nothing NaN.

Heads = Float[Array, "batch heads time head_size"]
KVHeads = Float[Array, "batch kv_heads slots head_size"]  # a slot for each token that can be seen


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

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        self.config = config
        width, size = config.width, config.head_width
        all_heads, key_heads = config.heads * size, config.key_heads * size
        self.query = linear(width, all_heads, FROM_STREAM, dtype, bias=config.has_qkv_bias)
        self.key = linear(width, key_heads, FROM_STREAM, dtype, bias=config.has_qkv_bias)
        self.value = linear(width, key_heads, FROM_STREAM, dtype, bias=config.has_qkv_bias)
        self.output = linear(all_heads, width, TO_STREAM, dtype, bias=config.has_output_bias)
        self.similarity = similarity(config)
        self.relative = Relative(config, dtype) if config.positions == "relative" else None
        self.query_norm = Norm(size, config.norm_eps) if config.qk_norm else None
        self.key_norm = Norm(size, config.norm_eps) if config.qk_norm else None
        self.value_gain = parameter((config.key_heads,), GAIN) if config.value_embeddings else None
        self.mask_rule = mask_rule_of(config)

    def __call__(self, x: Hidden, side: SideInputs) -> Hidden:
        """Self-attention, in which the tokens of a sequence look at one another."""
        attended = side.attended or Attended(x, side.positions, side.token_types)
        attending = x if side.attending is None else side.attending
        # The model's own rule is added here, so that no caller can leave it out.
        mask = side.mask.with_rule(self.mask_rule, side.positions, attended.positions)
        within = replace(side, mask=mask, dropout=side.dropout.fold_in(ATTENTION_WEIGHTS))
        mixed = side.measured("attention", self.mix(attending, attended, within))
        return side.dropout.fold_in(ATTENTION_OUTPUT)(mixed)

    def mix(self, x: Hidden, attended: Attended, side: SideInputs) -> Hidden:
        """Each token of x gets a mix of the attended tokens' values."""
        k, v = self.keys_and_values(attended.states, attended.positions)
        if self.value_gain is not None:  # Each head learns how much of the tokens' own to take.
            assert side.token_values is not None
            own = self._split_heads(side.token_values, attended.positions)
            v = v + (self.value_gain[...][:, None, None] * own).astype(v.dtype)
        q = self._split_heads(self.query(x), side.positions)
        q = self._norm_and_rotate(self.query_norm, q, side.positions)
        scoring = self.relative.similarity(side, attended) if self.relative else self.similarity
        dropout = side.dropout.with_rate(self.config.attention_dropout)
        kernel: Attend = side.kernel or attend
        heads = kernel(q, k, v, side.mask, dropout, scoring)
        # Concatenate the heads, and project them back into the residual stream.
        return self.output(heads.swapaxes(1, 2).reshape(len(x), -1))

    def keys_and_values(self, x: Hidden, positions: Positions) -> tuple[KVHeads, KVHeads]:
        # K = x Wk and V = x Wv. Under one jit, their gradients are summed inside the matmul.
        k, v = jax.jit(lambda key, value: (key(x), value(x)))(self.key, self.value)
        k, v = self._split_heads(k, positions), self._split_heads(v, positions)
        return self._norm_and_rotate(self.key_norm, k, positions), v

    def _split_heads(self, y: Float[Array, "batch*time _"], positions: Positions) -> Heads:
        time = positions.shape[1]
        return y.reshape(len(y) // time, time, -1, self.config.head_width).swapaxes(1, 2)

    def _norm_and_rotate(self, norm: Norm | None, y: Heads, positions: Positions) -> Heads:
        @jax.checkpoint  # The backward pass does this again, which is quicker than storing it.
        def both(norm: Norm | None, y: Heads, positions: Positions) -> Heads:
            y = y if norm is None else norm.formula(y)
            return rotate(y, positions, self.config) if self.config.positions == "rotary" else y

        return both(norm, y, positions)  # type: ignore[no-any-return]
