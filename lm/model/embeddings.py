"""The model's input: a vector for each token, which says what it is and where it stands."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from lm.config.model import ModelConfig
from lm.model.layers import Norm, embedding, norm
from lm.model.lookups import OneHotEmbed, OneHotLookup
from lm.model.positions import sinusoids
from lm.model.roles import GPT2_STD, Shape, Values, normal, small
from lm.model.side_inputs import Hidden, Positions, TokenTypes, TokenValues
from lm.model.streams import QUERY


class InputLayers(nnx.Module):
    """The part of a `Decoder` before its blocks."""

    def __init__(self, config: ModelConfig):
        if config.vocab_size is None:
            raise ValueError("A decoder needs model.vocab_size.")
        self.config = config
        width, token_width = config.width, config.token_width
        self.tokens = embedding(config.vocab_size, token_width, _token_vectors)
        self.embedding_norm = Norm(token_width, config.norm_eps) if config.embedding_norm else None
        is_learned = config.positions == "learned"
        self.positions = embedding(config.context, width, _input_vectors) if is_learned else None
        self.values: nnx.Embed | None = nnx.data(None)
        if config.value_embeddings:
            value_width = config.key_heads * config.head_width
            self.values = embedding(config.vocab_size, value_width, _input_vectors)

        # BERT marks the two texts of a pair, and XLNet has a vector for a token that is hidden.
        self.types = embedding(config.token_types, width, small) if config.token_types else None
        self.input_norm = norm(config) if config.input_norm else None
        has_blank = config.family == "permutation"
        self.blank = embedding(1, token_width, _token_vectors) if has_blank else None

    def look_up_by(self, lookup: OneHotLookup) -> None:
        """For training, on a decoder that was assembled for one step."""
        for name in ("tokens", "values", "positions", "types"):
            if (table := getattr(self, name)) is not None:
                setattr(self, name, OneHotEmbed(table, lookup))

    def embed(
        self, ids: Int[Array, "batch time"], positions: Positions, token_types: TokenTypes = None
    ) -> Hidden:
        """Attention is blind to order, so a token's vector is also told its position."""
        config = self.config
        x = self.tokens(ids)
        if self.blank is not None:
            x = jnp.where((ids == QUERY)[..., None], self.blank.embedding[0], x)
        if self.embedding_norm is not None:
            x = self.embedding_norm.formula(x)
        if config.scale_embeddings:
            x = x * config.token_width**0.5

        # Rotary and relative positions are not here, since they act in attention.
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
        return x if self.input_norm is None else self.input_norm(x)

    def token_values(self, ids: Int[Array, "batch time"]) -> TokenValues:
        """With these, attention passes on what a token is, whatever its stream has become.

        They cost a lookup and no matmul. One table serves all layers, since a table for each
        learned hardly faster, and would soon outweigh the rest of the model.
        """
        return None if self.values is None else self.values(ids.ravel())


def _input_vectors(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    """A table that also makes the logits must start small. Others match the sinusoids' size."""
    is_large = config.zero_init or config.positions.startswith("sinusoidal")
    return normal(random, shape, 1 if is_large and not config.tied_head else GPT2_STD)


def _token_vectors(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    if config.scale_embeddings:
        return normal(random, shape, 1 / math.sqrt(shape[-1]))
    return _input_vectors(random, shape, config)
