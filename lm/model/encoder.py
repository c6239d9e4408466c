"""The 2017 Transformer: an encoder reads the source, and the decoder attends to what it found.

The encoder is a stack of the decoder's own blocks. With no causal mask, each token sees them all.
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from lm.config.model import ModelConfig
from lm.model.arrangements import CrossBlock, block_for
from lm.model.decoder import Decoder, RunBlocks, run_blocks
from lm.model.layers import EMBEDDINGS, NO_DROPOUT, Dropout, norm
from lm.model.masks import Mask
from lm.model.side_inputs import Encoded, Hidden, Positions, SideInputs


class Encoder(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        block = block_for(config)
        self.blocks = nnx.List([block(config, dtype) for _ in range(config.encoder_layers)])
        self.final_norm = norm(config) if config.norm_position == "pre" else None

    def final_hidden(self, x: Hidden) -> Hidden:
        return x if self.final_norm is None else self.final_norm(x)


class EncoderDecoder(Decoder):
    """One embedding serves both sides, and the logits: `model(ids, source=model.encode(...))`."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        super().__init__(config, dtype, CrossBlock)
        self.encoder = Encoder(config, dtype)

    def encode(
        self,
        ids: Int[Array, "batch slots"],
        segment_ids: Int[Array, "batch slots"] | None = None,
        dropout: Dropout = NO_DROPOUT,
        positions: Positions | None = None,
        run: RunBlocks = run_blocks,
    ) -> Encoded:
        """`segment_ids` keep the sources in one row apart, and padding away from them."""
        if positions is None:
            positions = jnp.arange(ids.shape[1])[None]
        x = dropout.fold_in(EMBEDDINGS)(self.embed(ids, positions)).astype(self.dtype)
        side = SideInputs(positions, Mask(segment_ids=segment_ids), dropout)
        x = run(self.encoder.blocks, x, side)
        return Encoded(self.encoder.final_hidden(x), positions, segment_ids)


def encoder_of(model: Decoder) -> Encoder | None:
    return model.encoder if isinstance(model, EncoderDecoder) else None
