"""What may sit on top of the blocks: BERT's layer before the logits, and a classifier."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lm.config.model import ModelConfig
from lm.model.layers import ACTIVATIONS, NO_DROPOUT, Dropout, embedding, linear, norm, normalise
from lm.model.products import einsum_float32


class Transform(nnx.Module):
    """One more layer, so that the last block's vectors need not look like token embeddings."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        self.dense = linear(config.width, config.width, config.bias, dtype, rngs)
        self.activation = ACTIVATIONS[config.activation]
        self.norm = norm(config)

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        return normalise(self.norm, self.activation(self.dense(x)))


class Classifier(nnx.Module):
    """A logit for each label, from the vector of one token that has seen the whole text.

    GPT's is a single matrix. BERT's and XLNet's have a tanh layer, the pooler, before it.
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        width, count, is_bare = config.width, len(config.labels), config.is_causal
        self.pooler = None if is_bare else linear(width, width, True, dtype, rngs)
        self.labels = embedding(count, width, rngs)
        self.bias = None if is_bare else nnx.Param(jnp.zeros(count))

    def __call__(
        self, x: Float[Array, "texts width"], dropout: Dropout = NO_DROPOUT
    ) -> Float[Array, "texts labels"]:
        x = x if self.pooler is None else dropout(jnp.tanh(self.pooler(x)))
        table = self.labels.embedding[...].astype(x.dtype)
        logits = einsum_float32("tw,lw->tl", x, table)
        return logits if self.bias is None else logits + self.bias[...]


def is_classifier(parameter: str) -> bool:
    return parameter.startswith("classifier.")
