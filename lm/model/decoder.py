"""The one decoder stack. GPT-2 and the modern layout are settings of it.

Between blocks, activations are a float32 matrix with a row for each token of the batch: XLA
multiplies matrices faster than it does stacks of them, and only attention cares about sequences.
"""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from lm.config import ModelConfig
from lm.model.attention import Attend, Attention, attend, causal_mask
from lm.model.cache import KVCache
from lm.model.layers import GPT2_STD, NO_DROPOUT, Dropout, FeedForward, norm


class Block(nnx.Module):
    """Tokens exchange information (attention), then each is transformed alone (feed-forward)."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        self.attention_norm = norm(config, rngs)
        self.attention = Attention(config, dtype, rngs)
        self.feed_forward_norm = norm(config, rngs)
        self.feed_forward = FeedForward(config, dtype, rngs)

    def __call__(
        self,
        x: Float[Array, "batch*time width"],
        positions: Int[Array, "#batch time"],
        mask: Bool[Array, "#batch time slots"],
        cache: KVCache | None = None,
        dropout: Dropout = NO_DROPOUT,
        attend: Attend = attend,
    ) -> tuple[Float[Array, "batch*time width"], KVCache]:
        normed = self.attention_norm(x)
        mixed, cache = self.attention(normed, positions, mask, cache, dropout.at(0), attend)
        x = x + dropout.at(1)(mixed)
        x = x + dropout.at(2)(self.feed_forward(self.feed_forward_norm(x)))
        return x, cache


class Decoder(nnx.Module):
    """Token ids in, next-token logits out. Parameters are float32; products use `dtype`."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        if config.vocab_size is None:
            raise ValueError("A decoder needs model.vocab_size.")
        self.config, self.dtype = config, dtype

        def table(rows: int, std: float) -> nnx.Embed:
            init = nnx.initializers.normal(std)
            return nnx.Embed(rows, config.width, embedding_init=init, rngs=rngs)

        # A table that also makes the logits must start small; one that does not, need not.
        std = 1.0 if config.zero_init and not config.tied_head else GPT2_STD
        self.tokens = table(config.vocab_size, std)
        self.positions = table(config.context, std) if config.positions == "learned" else None
        self.blocks = nnx.List([Block(config, dtype, rngs) for _ in range(config.layers)])
        self.final_norm = norm(config, rngs)
        head_std = 0.0 if config.zero_init else GPT2_STD
        self.head = None if config.tied_head else table(config.vocab_size, head_std)

    def embed(
        self, ids: Int[Array, "batch time"], positions: Int[Array, "#batch time"]
    ) -> Float[Array, "batch*time width"]:
        x = self.tokens(ids)
        if self.positions is not None:
            x = x + self.positions(positions)
        return x.reshape(ids.size, -1)

    def transform(
        self,
        ids: Int[Array, "batch time"],
        dropout: Dropout = NO_DROPOUT,
        run_block: Callable[..., tuple[Array, KVCache]] = Block.__call__,
    ) -> Float[Array, "batch*time width"]:
        """Embeds, then runs every block. Training wraps `run_block` to save time and memory."""
        time = ids.shape[1]
        positions, mask = jnp.arange(time)[None], causal_mask(time)
        x = dropout.at(0)(self.embed(ids, positions))
        for depth, block in enumerate(self.blocks, start=1):
            x, _ = run_block(block, x, positions, mask, dropout=dropout.at(depth))
        return x

    @property
    def output_table(self) -> Float[Array, "vocab width"]:
        return (self.tokens if self.head is None else self.head).embedding[...].astype(self.dtype)

    def unembed(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens vocab"]:
        x = self.final_norm(x).astype(self.dtype)
        return jnp.einsum("tw,vw->tv", x, self.output_table, preferred_element_type=jnp.float32)

    def __call__(
        self, ids: Int[Array, "batch time"], dropout: Dropout = NO_DROPOUT
    ) -> Float[Array, "batch time vocab"]:
        return self.unembed(self.transform(ids, dropout)).reshape(*ids.shape, -1)
