"""The decoder: embed the tokens, pass them through a stack of blocks, and read off the logits.

The 2017 Transformer's decoder, GPT-2 and Llama are settings of this one stack, and so, under other
masks, are BERT and XLNet. Its two ends are in `embeddings.py` and `heads.py`.

Between blocks, the residual stream x is a matrix with a row for each token of the batch. XLA
multiplies matrices faster than stacks of them, and only attention cares which sequence a token is
in.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig
from lm.model.attention import Attention
from lm.model.embeddings import InputLayers
from lm.model.feed_forward import FEED_FORWARD_LAYERS
from lm.model.heads import OutputLayers
from lm.model.layers import EMBEDDINGS, NO_DROPOUT, Dropout, norm
from lm.model.masks import CAUSAL, Mask
from lm.model.side_inputs import Encoded, Hidden, Positions, SideInputs, TokenTypes


class Block(nnx.Module):
    """Tokens exchange information (attention), then each is transformed alone (feed-forward).

    Both layers add their result to x, the residual stream. A block then has only a correction to
    learn, and gradients have a straight path down through any depth (He et al. 2015). Each layer
    reads a normalised copy of x, as from GPT-2 on. `arrangements.py` has the other ways to do it.
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        self.attention_norm = norm(config)
        self.attention = Attention(config, dtype)
        self.feed_forward_norm = norm(config)
        self.feed_forward = FEED_FORWARD_LAYERS[config.feed_forward](config, dtype)

    def __call__(self, x: Hidden, side: SideInputs) -> Hidden:
        """`side` has what the layers need besides x, such as the positions and the mask."""
        x = x + self.attention(self.attention_norm(x), side)
        return x + self.feed_forward(self.feed_forward_norm(x), side)


def run_blocks(blocks: Sequence[Block], x: Hidden, side: SideInputs) -> Hidden:
    for depth, block in enumerate(blocks, start=1):
        x = block(x, side.at_depth(depth))
    return x


# `run_blocks`, or the runner in `stack.py`, which gets the same result with less time and memory.
RunBlocks = Callable[[Sequence[Block], Hidden, SideInputs], Hidden]


class Decoder(InputLayers, OutputLayers):
    """Token ids in, next-token logits out. Parameters are float32; matmuls use `dtype`.

    It inherits two methods. `embed` looks up each token's vector, and tells it its position.
    `unembed` applies a last norm, and multiplies by a table that has a row for each token.
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, block: type[Block] = Block):
        InputLayers.__init__(self, config)
        self.blocks = nnx.List([block(config, dtype) for _ in range(config.layers)])
        OutputLayers.__init__(self, config, dtype)

    def __call__(
        self,
        ids: Int[Array, "batch time"],
        mask: Mask = CAUSAL,
        dropout: Dropout = NO_DROPOUT,
        source: Encoded | None = None,
    ) -> Float[Array, "batch time vocab"]:
        x = self.transform(ids, mask, dropout, source=source)
        return self.unembed(x).reshape(*ids.shape, -1)

    def transform(
        self,
        ids: Int[Array, "batch time"],
        mask: Mask = CAUSAL,
        dropout: Dropout = NO_DROPOUT,
        positions: Positions | None = None,
        source: Encoded | None = None,
        token_types: TokenTypes = None,
        run: RunBlocks = run_blocks,
    ) -> Hidden:
        """Embeds the tokens, and then runs every block.

        A GPT needs only `ids`. `source` is what an encoder made of the text to translate, and
        `token_types` tells BERT which text of a pair each token is in.
        """
        if positions is None:
            positions = jnp.arange(ids.shape[1])[None]
        x = self.embed(ids, positions, token_types)
        x = dropout.fold_in(EMBEDDINGS)(x).astype(self.dtype)
        side = SideInputs(positions, mask, dropout, source, token_types, self.token_values(ids))
        return run(self.blocks, x, side)
