"""What an objective is: how examples become a batch, and how a batch becomes a loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from lm.config.schema import Config
from lm.data.batches import Batch, Seeds
from lm.data.datasets import DatasetRow
from lm.model.cross_attention import Encoded
from lm.model.heads import is_classifier
from lm.model.layers import Dropout
from lm.model.lora import is_adapter
from lm.model.masks import Mask
from lm.objectives.cross_entropy import Loss
from lm.tokenizer.base import Tokenizer

RowIds = Int[Array, "rows time"]


class Forward(Protocol):
    """The model as the step runs it: in its precision, with its kernels and its sharding."""

    def hidden_states(
        self,
        ids: RowIds,
        mask: Mask,
        dropout: Dropout,
        positions: RowIds | None = None,
        source: Encoded | None = None,
        token_types: RowIds | None = None,
        at: Int[Array, "rows chosen"] | None = None,
    ) -> Float[Array, "rows time width"]:
        """With `at`, it gives only those places of each row, and computes only what they need."""

    def label_logits(
        self, hidden: Float[Array, "rows texts width"], dropout: Dropout
    ) -> Float[Array, "rows texts labels"]: ...

    def encode(
        self, ids: RowIds, segment_ids: RowIds, dropout: Dropout, positions: RowIds
    ) -> Encoded: ...

    def logits(self, hidden: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]: ...

    def cross_entropy(self, hidden: Array, targets: Array, loss_mask: Array) -> Loss: ...


@dataclass(frozen=True)
class Objective(ABC):
    config: Config

    @abstractmethod
    def batch_spec(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        """A batch's arrays, each with its rows first. A row of zeros must be valid padding.

        `loss_mask` has each prediction's weight, as a boolean or a float. `text_bytes`, if there
        is one, has the length of each row's scored text, for logging bits per byte.
        """

    @abstractmethod
    def make_batch(
        self, examples: Sequence[DatasetRow], seeds: Seeds, tokenizer: Tokenizer
    ) -> Batch:
        """Runs on the host. Whatever is random in a row must come from that row's seed."""

    @abstractmethod
    def summed_loss(self, model: Forward, batch: Batch, dropout: Dropout) -> Loss:
        """A sum, not a mean: the step divides by `loss_mask`'s sum over all devices."""

    def trains(self, parameter: str) -> bool:
        """The others are frozen: they get no gradient, and no state in the optimizer."""
        return is_adapter(parameter) or is_classifier(parameter) or not self.config.lora.rank

    def spec_with_places(self, rows: int, *per_token: str) -> dict[str, jax.ShapeDtypeStruct]:
        """For an objective that predicts `targets` at only some `places` of a row."""
        tokens, chosen = (rows, self.config.sequence_length), (rows, self.config.predictions)
        return {
            **dict.fromkeys(per_token, jax.ShapeDtypeStruct(tokens, np.int32)),
            **dict.fromkeys(("places", "targets"), jax.ShapeDtypeStruct(chosen, np.int32)),
            "loss_mask": jax.ShapeDtypeStruct(chosen, bool),
        }

    def empty_batch(self, rows: int) -> Batch:
        return {name: np.zeros(x.shape, x.dtype) for name, x in self.batch_spec(rows).items()}
