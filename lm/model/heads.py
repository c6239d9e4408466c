"""The model's output: from the last block's vectors to logits, of tokens or of labels."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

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

# The parameters that have a row for each token id. A model with a tied head has only the first.
VOCABULARY_TABLES = ("tokens.embedding", "head.embedding")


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
        table = self.output_embedding.astype(self.dtype)
        return self.biased(jnp.einsum("tw,vw->tv", x, table, preferred_element_type=jnp.float32))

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
        return x[:, : self.output_embedding.shape[1]].astype(self.dtype)

    @property
    def output_embedding(self) -> Float[Array, "vocab embedding_width"]:
        return (self.tokens if self.head is None else self.head).embedding[...]

    def biased(self, logits: Float[Array, "tokens vocab"]) -> Float[Array, "tokens vocab"]:
        return logits if self.head_bias is None else logits + self.head_bias[...]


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
