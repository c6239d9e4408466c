"""The model's output: from the last block's vectors to logits, of tokens or of labels."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig
from lm.model.layers import ACTIVATIONS, NO_DROPOUT, Dropout, embedding, linear, norm
from lm.model.products import einsum_float32
from lm.model.roles import (
    BIAS,
    GPT2_STD,
    Role,
    Shape,
    Values,
    inner_matrix,
    normal,
    parameter,
    small,
)

# The parameters that have a row for each token id. Every model has the first.
VOCABULARY_TABLES = ("tokens.embedding", "head.embedding", "values.embedding")


class OutputLayers(nnx.Module):
    """The part of a `Decoder` after its blocks."""

    tokens: nnx.Embed  # of its `InputLayers`

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        self.dtype = dtype
        self.final_norm = norm(config) if config.norm_position == "pre" else None
        self.classifier = Classifier(config, dtype) if config.labels else None
        self.head: nnx.Embed | None = nnx.data(None)
        self.head_bias: nnx.Param[Array] | None = nnx.data(None)
        self.head_transform: Transform | None = nnx.data(None)
        if not config.predicts_tokens:
            return
        ids = self.tokens.num_embeddings
        # Weight tying: the matrix that turns ids into vectors can also turn vectors into logits.
        if not config.tied_head:
            self.head = embedding(ids, config.width, _untied_head, "others")
        if config.head_bias:
            self.head_bias = parameter((ids,), BIAS)
        if config.head_transform:
            self.head_transform = Transform(config, dtype)

    def unembed(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens vocab"]:
        """A token's logit is its embedding's dot product with x; a softmax gives probabilities."""
        x = self.final_hidden(x)
        table: nnx.Embed | CentredTable = self.output_table
        if isinstance(table, nnx.Embed) and self.dtype == jnp.bfloat16:
            table = CentredTable(self.output_embedding, Bfloat16Matrix.of)
        if isinstance(table, CentredTable):
            return self.biased(table.logits(x))
        return self.biased(_times(x, self.output_embedding))

    def final_hidden(
        self, x: Float[Array, "tokens width"]
    ) -> Float[Array, "tokens embedding_width"]:
        """The vectors that meet the output embedding, or the classifier."""
        if self.final_norm is not None:
            x = self.final_norm(x)
        if self.classifier is not None:
            return x.astype(self.dtype)
        if self.head_transform is not None:
            x = self.head_transform(x)
        # A tied embedding has no columns for concatenated positions.
        return x[:, : self.output_table.features].astype(self.dtype)

    @property
    def output_table(self) -> nnx.Embed:
        """For inference, a `CentredTable` may stand in for it."""
        return self.tokens if self.head is None else self.head

    @property
    def output_embedding(self) -> Float[Array, "vocab embedding_width"]:
        return self.output_table.embedding[...]

    def biased(self, logits: Float[Array, "tokens vocab"]) -> Float[Array, "tokens vocab"]:
        return logits if self.head_bias is None else logits + self.head_bias[...]


class RoundedMatrix(Protocol):
    """A matrix in fewer bits. What it gives is float32."""

    def rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids width"]: ...
    def times(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens rows"]: ...


class Bfloat16Matrix(NamedTuple):
    values: Float[Array, "rows width"]

    @staticmethod
    def of(matrix: Float[Array, "rows width"]) -> "Bfloat16Matrix":
        return Bfloat16Matrix(matrix.astype(jnp.bfloat16))

    def rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids width"]:
        return self.values[ids].astype(jnp.float32)

    def times(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens rows"]:
        return _times(x, self.values)


class CentredTable(nnx.Module):
    """Stands in for an `nnx.Embed`: its mean row in float32, and the rest rounded.

    GPT-2's logits share about -100, which comes from that row. Rounded with the rest, it would
    blur their differences. A softmax ignores it, but the repetition penalty reads a logit's sign.
    """

    def __init__(
        self, table: Float[Array, "vocab width"], rounding: Callable[[Array], RoundedMatrix]
    ):
        self.num_embeddings, self.features = table.shape
        mean = table.mean(axis=0)
        self.mean = nnx.data(mean)
        self.centred = nnx.data(rounding(table - mean))

    def __call__(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids width"]:
        return self.centred.rows(ids) + self.mean

    def logits(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens vocab"]:
        return self.centred.times(x) + (x * self.mean).sum(axis=1, keepdims=True)


def _times(
    x: Float[Array, "tokens width"], table: Float[Array, "vocab width"]
) -> Float[Array, "tokens vocab"]:
    return jnp.einsum("tw,vw->tv", x, table, preferred_element_type=jnp.float32)


def _untied_head(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    if config.head_std is not None:
        return normal(random, shape, config.head_std)
    return normal(random, shape, 0 if config.zero_init else GPT2_STD)


class Transform(nnx.Module):
    """BERT's one more layer, so that the last block's vectors need not look like embeddings."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        role = Role(inner_matrix, "matrices")
        self.dense = linear(config.width, config.width, role, dtype, bias=config.bias)
        self.activation = ACTIVATIONS[config.activation]
        self.norm = norm(config)

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        return self.norm(self.activation(self.dense(x)))


class Classifier(nnx.Module):
    """A logit for each label, from the vector of one token that has seen the whole text.

    GPT's is a single matrix. BERT's and XLNet's have a tanh layer, the pooler, before it.
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        width, count = config.width, len(config.labels)
        self.labels = embedding(count, width, small, "others")
        self.pooler: nnx.Linear | None = nnx.data(None)
        self.bias: nnx.Param[Array] | None = nnx.data(None)
        if not config.is_causal:
            self.pooler = linear(width, width, Role(small, "matrices"), dtype, bias=True)
            self.bias = parameter((count,), BIAS)

    def __call__(
        self, x: Float[Array, "texts width"], dropout: Dropout = NO_DROPOUT
    ) -> Float[Array, "texts labels"]:
        if self.pooler is not None:
            x = dropout(jnp.tanh(self.pooler(x)))
        table = self.labels.embedding[...].astype(x.dtype)
        logits = einsum_float32("tw,lw->tl", x, table)
        return logits if self.bias is None else logits + self.bias[...]


def is_classifier(name: str) -> bool:
    """Whether a parameter belongs to the classifier."""
    return name.startswith("classifier.")
