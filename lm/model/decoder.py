"""The decoder: embed the tokens, pass them through a stack of blocks, and read off the logits.

The 2017 Transformer's decoder, GPT-2 and Llama are settings of this one stack, and so, under other
masks, are BERT and XLNet. Between blocks, the residual stream is a matrix with a row for each token
of the batch: XLA multiplies matrices faster than stacks of them, and only attention cares which
sequence a token is in.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig
from lm.model.attention import Attend, Attention, Places, Positions, TokenTypes, attend
from lm.model.cache import KVCache
from lm.model.cross_attention import CrossAttention, Encoded
from lm.model.heads import Classifier, Transform
from lm.model.layers import NO_DROPOUT, Dropout, FeedForward, Norm, embedding, norm, normalise, pick
from lm.model.masks import CAUSAL, Mask
from lm.model.positions import sinusoids
from lm.model.streams import QUERY


class Block(nnx.Module):
    """Tokens exchange information (attention), then each is transformed alone (feed-forward).

    Both layers add their result to x, the residual stream. A block then has only a correction to
    learn, and gradients have a straight path down through any depth (He et al. 2015).
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs, cross: bool = False):
        self.norm_first = config.norm_position == "pre"
        self.attention_norm = norm(config)
        self.attention = Attention(config, dtype, rngs)
        self.cross = CrossAttention(config, dtype, rngs) if cross else None  # to an encoder
        self.feed_forward_norm = norm(config)
        self.feed_forward = FeedForward(config, dtype, rngs)

    def __call__(
        self,
        x: Float[Array, "batch*time width"],
        positions: Positions,
        mask: Mask,
        cache: KVCache | None = None,
        dropout: Dropout = NO_DROPOUT,
        attend: Attend = attend,
        source: Encoded | None = None,
        token_types: TokenTypes = None,
        at: Places = None,
    ) -> tuple[Float[Array, "batch*time width"], KVCache]:
        attention = partial(self.attention, attend=attend, token_types=token_types, at=at)
        if self.norm_first:  # Pre-norm, from GPT-2 on: the stream itself is never normalised.
            normed = normalise(self.attention_norm, x)
            mixed, cache = attention(normed, positions, mask, cache, dropout.fold_in(0))
            x = pick(x, at) + dropout.fold_in(1)(mixed)
            x = self.cross(x, positions, mask, cache, dropout, attend, source) if self.cross else x
            x = x + dropout.fold_in(2)(self.feed_forward(normalise(self.feed_forward_norm, x)))
        else:  # Post-norm, the 2017 paper's "Add & Norm", which needs a warm-up to train.
            mixed, cache = attention(x, positions, mask, cache, dropout.fold_in(0))
            x = normalise(self.attention_norm, pick(x, at) + dropout.fold_in(1)(mixed))
            x = self.cross(x, positions, mask, cache, dropout, attend, source) if self.cross else x
            x = normalise(self.feed_forward_norm, x + dropout.fold_in(2)(self.feed_forward(x)))
        return x, cache


RunBlock = Callable[..., tuple[Array, KVCache]]  # Training wraps a block, to save time and memory.


def run_blocks(
    blocks: Sequence[Block],
    x: Float[Array, "batch*time width"],
    positions: Positions,
    mask: Mask,
    dropout: Dropout,
    run_block: RunBlock,
    scan: bool,
    at: Places = None,
) -> Float[Array, "batch*time width"]:
    """With `scan`, one block holds all layers' weights (`stacking.py`), and runs in a loop.

    With `at`, the last block needs no more of the other tokens than their keys and values.
    """

    def layer(
        x: Array, numbered: tuple[int | Array, Block], at: Places = None
    ) -> tuple[Array, None]:
        depth, block = numbered
        return run_block(block, x, positions, mask, dropout=dropout.fold_in(depth), at=at)[0], None

    if scan:
        layers = 1 + jnp.arange(len(blocks[0].attention_norm.scale)), blocks[0]
        if at is None:
            return jax.lax.scan(layer, x, layers)[0]
        x, _ = jax.lax.scan(layer, x, jax.tree.map(lambda each: each[:-1], layers))
        return layer(x, jax.tree.map(lambda each: each[-1], layers), at)[0]
    for depth, block in enumerate(blocks, start=1):
        x, _ = layer(x, (depth, block), at if depth == len(blocks) else None)
    return x


class Decoder(nnx.Module):
    """Token ids in, next-token logits out. Parameters are float32; matmuls use `dtype`."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        if config.vocab_size is None:
            raise ValueError("A decoder needs model.vocab_size.")
        self.config, self.dtype = config, dtype

        learned, cross = config.positions == "learned", config.encoder_layers > 0
        self.tokens = embedding(config.vocab_size, config.token_width, rngs)
        self.embedding_norm = (
            Norm(config.token_width, config.norm_eps) if config.embedding_norm else None
        )
        self.positions = embedding(config.context, config.width, rngs) if learned else None
        self.blocks = nnx.List([Block(config, dtype, rngs, cross) for _ in range(config.layers)])
        self.final_norm = norm(config) if config.norm_position == "pre" else None
        # Weight tying: the matrix that turns ids into vectors can also turn vectors into logits.
        predicts, ids, width = config.predicts_tokens, config.vocab_size, config.width
        self.head = embedding(ids, width, rngs) if predicts and not config.tied_head else None
        self.head_bias = nnx.Param(jnp.zeros(ids)) if predicts and config.head_bias else None

        # The rest is for BERT, XLNet and classifiers.
        self.types = embedding(config.token_types, width, rngs) if config.token_types else None
        self.input_norm = norm(config) if config.input_norm else None
        has_blank, transforms = config.family == "permutation", predicts and config.head_transform
        self.blank = embedding(1, config.token_width, rngs) if has_blank else None
        self.head_transform = Transform(config, dtype, rngs) if transforms else None
        self.classifier = Classifier(config, dtype, rngs) if config.labels else None

    def embed(
        self, ids: Int[Array, "batch time"], positions: Positions, token_types: TokenTypes = None
    ) -> Float[Array, "batch*time width"]:
        """Attention is blind to order, so a token's vector is also told its position."""
        config, x = self.config, self.tokens(ids)
        if self.blank is not None:
            x = jnp.where((ids == QUERY)[..., None], self.blank.embedding[0], x)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x)
        if config.scale_embeddings:
            x = x * config.token_width**0.5
        if self.positions is not None:
            x = x + self.positions(positions)
        elif config.positions == "sinusoidal":
            x = x + sinusoids(positions, config.width)
        elif config.positions == "sinusoidal_concat":
            places = jnp.broadcast_to(positions, ids.shape)
            x = jnp.concatenate([x, sinusoids(places, config.width - config.token_width)], axis=-1)
        if self.types is not None:
            x = x + (self.types.embedding[0] if token_types is None else self.types(token_types))
        x = x.reshape(ids.size, -1)
        return x if self.input_norm is None else normalise(self.input_norm, x)

    def transform(
        self,
        ids: Int[Array, "batch time"],
        mask: Mask = CAUSAL,
        dropout: Dropout = NO_DROPOUT,
        run_block: RunBlock = operator.call,
        scan: bool = False,
        positions: Positions | None = None,
        source: Encoded | None = None,
        token_types: TokenTypes = None,
        at: Places = None,
    ) -> Float[Array, "batch*time width"]:
        """Embeds, then runs every block."""
        positions = jnp.arange(ids.shape[1])[None] if positions is None else positions
        x = dropout.fold_in(0)(self.embed(ids, positions, token_types)).astype(self.dtype)
        run_block = partial(run_block, source=source, token_types=token_types)
        return run_blocks(self.blocks, x, positions, mask, dropout, run_block, scan, at)

    @property
    def output_embedding(self) -> Float[Array, "vocab embedding_width"]:
        return (self.tokens if self.head is None else self.head).embedding[...]

    def final_hidden(
        self, x: Float[Array, "tokens width"]
    ) -> Float[Array, "tokens embedding_width"]:
        """What meets the output embedding, which if tied, has no columns for concatenated waves."""
        x = x if self.final_norm is None else normalise(self.final_norm, x)
        if self.classifier is not None:
            return x.astype(self.dtype)
        x = x if self.head_transform is None else self.head_transform(x)
        return x[:, : self.output_embedding.shape[1]].astype(self.dtype)

    def unembed(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens vocab"]:
        """A token's logit is its embedding's dot product with x; a softmax gives probabilities."""
        x, table = self.final_hidden(x), self.output_embedding.astype(self.dtype)
        return self.biased(jnp.einsum("tw,vw->tv", x, table, preferred_element_type=jnp.float32))

    def biased(self, logits: Float[Array, "tokens vocab"]) -> Float[Array, "tokens vocab"]:
        return logits if self.head_bias is None else logits + self.head_bias[...]

    def __call__(
        self,
        ids: Int[Array, "batch time"],
        mask: Mask = CAUSAL,
        dropout: Dropout = NO_DROPOUT,
        source: Encoded | None = None,
    ) -> Float[Array, "batch time vocab"]:
        return self.unembed(self.transform(ids, mask, dropout, source=source)).reshape(
            *ids.shape, -1
        )
