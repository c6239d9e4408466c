"""The 2017 Transformer: an encoder reads the source, and the decoder attends to what it found.

The encoder is a stack of the decoder's own blocks. With no causal mask, each token sees them all.
"""

import operator

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig
from lm.model.attention import Positions
from lm.model.cross_attention import Encoded
from lm.model.decoder import Block, Decoder, RunBlock, run_blocks
from lm.model.layers import NO_DROPOUT, Dropout, norm, normalise
from lm.model.masks import Mask


class Encoder(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        self.blocks = nnx.List([Block(config, dtype, rngs) for _ in range(config.encoder_layers)])
        self.final_norm = norm(config) if config.norm_position == "pre" else None

    def final_hidden(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        return x if self.final_norm is None else normalise(self.final_norm, x)


class EncoderDecoder(Decoder):
    """One embedding serves both sides, and the logits: `model(ids, source=model.encode(...))`."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        super().__init__(config, dtype, rngs)
        self.encoder = Encoder(config, dtype, rngs)

    def encode(
        self,
        ids: Int[Array, "batch slots"],
        segment_ids: Int[Array, "batch slots"] | None = None,
        dropout: Dropout = NO_DROPOUT,
        run_block: RunBlock = operator.call,
        scan: bool = False,
        positions: Positions | None = None,
    ) -> Encoded:
        """`segment_ids` keep the sources in one row apart, and padding away from them."""
        positions = jnp.arange(ids.shape[1])[None] if positions is None else positions
        x = dropout.fold_in(0)(self.embed(ids, positions)).astype(self.dtype)
        mask = Mask(segment_ids=segment_ids)
        x = run_blocks(self.encoder.blocks, x, positions, mask, dropout, run_block, scan)
        return Encoded(self.encoder.final_hidden(x), positions, segment_ids)
