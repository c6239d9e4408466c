"""Other ways than `Block`'s to connect the same layers."""

from dataclasses import replace

import jax.numpy as jnp
from flax import nnx

from lm.config.model import ModelConfig
from lm.model.attention import Attention
from lm.model.decoder import Block
from lm.model.layers import CROSS_OUTPUT, CROSS_WEIGHTS, norm
from lm.model.masks import Mask
from lm.model.side_inputs import Attended, Hidden, SideInputs


class PostNormBlock(Block):
    """The 2017 paper's "Add & Norm", which BERT kept. It needs a warm-up to train."""

    def __call__(self, x: Hidden, side: SideInputs) -> Hidden:
        x = self.attention_norm(x + self.attention(x, side))
        return self.feed_forward_norm(x + self.feed_forward(x, side))


class ParallelBlock(Block):
    """GPT-NeoX's, in which neither layer waits for the other."""

    def __call__(self, x: Hidden, side: SideInputs) -> Hidden:
        mixed = self.attention(self.attention_norm(x), side)
        return x + mixed + self.feed_forward(self.feed_forward_norm(x), side)


class CrossAttention(nnx.Module):
    """How a decoder reads its encoder: the target makes the queries, and the source the keys."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        self.norm = norm(config)
        self.attention = Attention(config, dtype)

    def __call__(self, x: Hidden, side: SideInputs) -> Hidden:
        if side.source is None:
            raise ValueError("A decoder that has an encoder needs a source.")
        if side.attended is not None:
            raise ValueError("A decoder that has an encoder takes no output_positions.")
        states, positions, segment_ids = side.source
        whole_source = Mask(segment_ids=side.mask.segment_ids, key_segment_ids=segment_ids)
        across = replace(side, mask=whole_source, dropout=side.dropout.fold_in(CROSS_WEIGHTS))
        mixed = self.attention.mix(x, Attended(states, positions), across)
        return side.dropout.fold_in(CROSS_OUTPUT)(side.measured("cross", mixed))


class CrossBlock(Block):
    """An encoder-decoder's decoder has a third layer in each block, between the other two."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        super().__init__(config, dtype)
        self.cross = CrossAttention(config, dtype)
        self.norm_first = config.norm_position == "pre"

    def __call__(self, x: Hidden, side: SideInputs) -> Hidden:
        for its_norm, layer in (
            (self.attention_norm, self.attention),
            (self.cross.norm, self.cross),
            (self.feed_forward_norm, self.feed_forward),
        ):
            x = x + layer(its_norm(x), side) if self.norm_first else its_norm(x + layer(x, side))
        return x


def block_for(config: ModelConfig) -> type[Block]:
    """The kind of block in a stack that attends only to itself."""
    if config.parallel_block:
        return ParallelBlock
    return Block if config.norm_position == "pre" else PostNormBlock
