"""Cross-attention, by which a decoder reads its encoder: a target's queries, the source's keys."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig
from lm.model.attention import Attend, Attention, Positions
from lm.model.cache import KVCache
from lm.model.layers import Dropout, norm, normalise
from lm.model.masks import Mask


class Encoded(NamedTuple):
    """A text as the encoder leaves it."""

    states: Float[Array, "batch*slots width"] | None
    positions: Positions | None
    segment_ids: Int[Array, "batch slots"] | None = None  # A target sees the source of its own id.


CACHED = Encoded(None, None)  # Its keys and values lie in the KV cache, beside the target's own.


class CrossAttention(nnx.Module):
    """A block's third layer, between the other two. Like them, it adds its result to x."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        self.norm_first = config.norm_position == "pre"
        self.norm = norm(config)
        self.attention = Attention(config, dtype, rngs)

    def __call__(
        self,
        x: Float[Array, "batch*time width"],
        positions: Positions,
        mask: Mask,
        cache: KVCache,
        dropout: Dropout,
        attend: Attend,
        source: Encoded | None,
    ) -> Float[Array, "batch*time width"]:
        """`mask` and `cache` are those of the block's self-attention."""
        if source is None:
            raise ValueError("A decoder that has an encoder needs a source.")
        states, places, segment_ids = source
        kv = cache if states is None or places is None else (states, places)
        whole_source = Mask(segment_ids=mask.segment_ids, key_segment_ids=segment_ids)
        query = normalise(self.norm, x) if self.norm_first else x
        mixed, _ = self.attention(
            query, positions, whole_source, None, dropout.fold_in(3), attend, kv
        )
        x = x + dropout.fold_in(4)(mixed)
        return x if self.norm_first else normalise(self.norm, x)
