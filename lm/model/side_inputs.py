"""What a block's layers need besides the residual stream. It passes through a block unchanged."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm.model.layers import NO_DROPOUT, Dropout
from lm.model.lookups import OneHotLookup
from lm.model.masks import Mask

Hidden = Float[Array, "batch*time width"]  # a vector for each token, as in the residual stream
Positions = Int[Array, "#batch time"]
TokenTypes = Int[Array, "batch time"] | None  # 0, or 1 in the second text of a pair
TokenValues = Float[Array, "batch*time kv_heads*head_size"] | None  # under `value_embeddings`


class Encoded(NamedTuple):
    """A text as the encoder leaves it."""

    states: Hidden
    positions: Positions
    segment_ids: Int[Array, "batch time"] | None = None  # A target sees the source of its own id.


class Attended(NamedTuple):
    """The tokens of which attention makes its keys and values."""

    states: Hidden
    positions: Positions
    token_types: TokenTypes = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Auxiliary:
    """What a layer may return beside its result. Every array has one number for each sequence.

    That is what keeps them from depending on how a batch is divided among devices and
    micro-batches. The step weighs each sequence by its scored tokens, so padding rows do not count.
    """

    loss: Float[Array, " batch"] | None = None
    """It is summed over the layers and minimised, but it is no part of the loss that is logged."""
    statistics: Mapping[str, Float[Array, " batch"]] = field(default_factory=dict)
    """Each is averaged over the layers, and logged."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OutputSize:
    """How large a layer's result is in each sequence, for `log.layers`."""

    layer: str = field(metadata={"static": True})
    mean_square: Float[Array, " batch"]

    @staticmethod
    def of(layer: str, output: Hidden, sequences: int) -> "OutputSize":
        values = jax.lax.stop_gradient(output).astype(jnp.float32)
        by_token = jnp.square(values).mean(axis=1)
        return OutputSize(layer, by_token.reshape(sequences, -1).mean(axis=1))


Collected = Auxiliary | OutputSize


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SideInputs:
    positions: Positions
    mask: Mask
    dropout: Dropout = NO_DROPOUT
    source: Encoded | None = None  # for cross-attention
    token_types: TokenTypes = None
    token_values: TokenValues = None  # of all the tokens that are attended to
    # Where the stream has only some tokens, attention reads these in its place: all the tokens for
    # the keys and values, and the stream's own for the queries. Both are past any norm.
    attended: Attended | None = None
    attending: Hidden | None = None
    # What computes attention, in place of `attention.attend`.
    kernel: Callable[..., Array] | None = field(default=None, metadata={"static": True})
    # What looks up tokens by their places, where the gradient must not be a scatter.
    lookup: OneHotLookup | None = field(default=None, metadata={"static": True})
    # Training collects what the layers return beside their results. Inference has no use for it.
    collect: Callable[[Collected], None] | None = field(default=None, metadata={"static": True})
    # If that is to include their results' sizes, this goes before the layers' names.
    measured_as: str | None = field(default=None, metadata={"static": True})

    def measured(self, layer: str, output: Hidden) -> Hidden:
        """Returns a layer's result as it is. Under `log.layers`, its size is collected."""
        if self.collect and self.measured_as:
            sequences = len(output) // self.positions.shape[1]
            self.collect(OutputSize.of(self.measured_as + layer, output, sequences))
        return output

    def at_depth(self, depth: int | Int[Array, ""]) -> "SideInputs":
        """Each block has dropout of its own. They are counted from 1."""
        return replace(self, dropout=self.dropout.fold_in(depth))
