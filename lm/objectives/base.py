"""What an objective is: how examples become a batch, and how a batch becomes a loss.

It also owns what follows from those: the format of its data, the models that it can start from,
and the settings that it cannot honour.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from lm.config import kinds
from lm.config.geometry import Geometry
from lm.config.kinds import ModelKind
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.data.batches import Batch, Seeds
from lm.data.corpus import Datasets
from lm.data.datasets import DatasetRow
from lm.data.formats.base import ExampleFormat, Fitting
from lm.data.formats.text import Text
from lm.data.store.manifest import Store
from lm.data.template import Template
from lm.errors import UserError
from lm.model.layers import Dropout
from lm.model.lora import is_adapter
from lm.model.masks import Mask
from lm.model.side_inputs import Encoded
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
        output_positions: Int[Array, "rows chosen"] | None = None,
    ) -> Float[Array, "rows time width"]:
        """With `output_positions`, it gives only those places, and computes only what they need.

        The mask must be the model's own: causal or not, as the model is, with any `segment_ids`.
        """

    def label_logits(
        self, hidden: Float[Array, "rows texts width"], dropout: Dropout
    ) -> Float[Array, "rows texts labels"]: ...

    def encode(
        self, ids: RowIds, segment_ids: RowIds, dropout: Dropout, positions: RowIds
    ) -> Encoded: ...

    def logits(self, hidden: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]: ...

    def cross_entropy(self, hidden: Array, targets: Array, loss_mask: Array) -> Loss: ...

    def logprobs(
        self, hidden: Float[Array, "rows time width"], targets: RowIds
    ) -> Float[Array, "rows time"]:
        """Of each target, with no more of the logits held at once than the plan allows for."""

    def reference(self) -> "Forward":
        """The model as it was before step 1. The objective must set `needs_reference`."""


@dataclass(frozen=True)
class Objective(ABC):
    """A new one needs only `batch_spec`, `make_batch`, `summed_loss` and `geometry`."""

    config: Config

    kind: ClassVar[ModelKind] = kinds.CAUSAL  # of the model that it trains
    unit: ClassVar[str] = "token"  # What the loss is a mean over.
    # Repeated text is worth nearly as much as new text for about four (Muennighoff et al. 2023).
    memorising_epochs: ClassVar[int] = 4
    # Whether the loss calls `Forward.reference`, for which the run keeps its starting weights.
    needs_reference: ClassVar[bool] = False
    # Whether it applies train.z_loss and train.label_smoothing itself, as `cross_entropy` does.
    applies_loss_settings: ClassVar[bool] = False
    # Whether --init reads a table as examples, where the model was tuned on such.
    detects_examples: ClassVar[bool] = False
    tuning_preset: ClassVar[str | None] = None  # for --init, if not the usual one
    example_start: ClassVar[str] = "gpt2"  # a model to suggest for --init

    # From examples to a loss

    @property
    @abstractmethod
    def geometry(self) -> Geometry: ...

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

    @property
    def blind_loss(self) -> float:
        """That of a guess, above which a run has diverged."""
        return math.log(self.geometry.classes or self.config.model.vocab_size or 1)

    def trains(self, parameter: str) -> bool:
        """The others are frozen: they get no gradient, and no state in the optimizer."""
        return is_adapter(parameter) or not self.config.lora.rank

    def empty_batch(self, rows: int) -> Batch:
        return {name: np.zeros(x.shape, x.dtype) for name, x in self.batch_spec(rows).items()}

    def spec_with_places(self, rows: int, *per_token: str) -> dict[str, jax.ShapeDtypeStruct]:
        """For an objective that predicts `targets` at only some `places` of a row."""
        tokens, chosen = (rows, self.config.sequence_length), (rows, self.geometry.predictions)
        return {
            **dict.fromkeys(per_token, jax.ShapeDtypeStruct(tokens, np.int32)),
            **dict.fromkeys(("places", "targets"), jax.ShapeDtypeStruct(chosen, np.int32)),
            "loss_mask": jax.ShapeDtypeStruct(chosen, bool),
        }

    # Its data

    @property
    def example_format(self) -> ExampleFormat:
        return Text(self.config.data)

    def readings_to_try(self, tuned_with: Template | None, may_chat: bool) -> list[dict[str, Any]]:
        """If it `detects_examples`: settings that may read the data as the start was tuned."""
        if tuned_with is None or tuned_with.prompt is None:
            return []
        if tuned_with.is_bare or self.config.data.column:
            return []
        return [{"data.prompt": tuned_with.prompt, "data.answer": tuned_with.answer}]

    def datasets(self, store: Store) -> Datasets:
        return self.example_format.datasets(store, self.config, self.geometry.window)

    def extra_tokens(self, has_mask: bool) -> int:
        """How many ids it needs after the tokenizer's. `has_mask` says that [MASK] is in those."""
        return 0

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:  # noqa: B027
        """Refuses one that lacks what it needs."""

    @property
    def fitted_settings(self) -> tuple[str, ...]:
        """Those that `fit` may choose."""
        return self.example_format.fitted_settings

    def fit(self, store: Store, fitting: Fitting) -> Config:
        """The settings, with those that follow from the corpus."""
        return self.example_format.fit(self.config, store, fitting)

    # Its model

    def new_model(self, asked: Collection[str]) -> dict[str, Any]:
        """The settings that it implies for a model that starts from no other."""
        model, name = self.config.model, self.config.train.objective
        self._refuse_an_encoder()
        if model.family != self.kind.objective and "model.family" in asked:
            raise UserError(
                f"model.family follows the objective, which is {name}. Set "
                f"train.objective={model.family}."
            )
        return {"model.family": self.kind.objective}

    def _refuse_an_encoder(self) -> None:
        if self.config.model.encoder_layers:
            raise UserError(
                f"train.objective={self.config.train.objective} trains no encoder. Set "
                "train.objective=seq2seq, or model.encoder_layers=0."
            )

    def going_on_from(self, start: ModelConfig) -> ModelConfig:
        """The model that it makes of the one that --init names. It refuses one that it cannot."""
        init, name = self.config.train.init, self.config.train.objective
        if start.labels:
            raise UserError(
                f"{init} is a classifier, which only `lm train classify` can go on from."
            )
        if (theirs := kinds.pretrained_kind(start)) is not self.kind:
            raise UserError(
                f"{init} is {theirs.description}, so train.objective={name} cannot train it. To go "
                "on with its own objective, use the finetune preset, or for examples, instruct."
            )
        if not start.lm_head and self.config.lora.rank:
            raise UserError(f"{init} has no head to predict tokens with, and LoRA trains none.")
        return start.model_copy(update={"lm_head": True})  # One that has none gets a new one.

    @property
    def can_score_its_start(self) -> bool:
        """Whether the loss of the model that --init names means anything."""
        return True

    # Its settings

    def check(self) -> None:
        """Refuses settings that it cannot honour. It runs before any data is read."""
        config, model = self.config, self.config.model
        self._check_task()
        if model.is_causal and model.positions == "relative":
            raise UserError("model.positions=relative is for masked and permutation models.")
        if model.encoder_layers and not model.is_causal:
            raise UserError(f"A model of the {model.family} family takes no model.encoder_layers.")
        if self.kind.use != "continue text" and (config.log.sample_every or config.log.tasks):
            raise UserError("log.sample_every and log.tasks are for models that continue text.")
        if config.lora.tokens and "lora.tokens" not in self.fitted_settings:
            raise UserError(f"train.objective={config.train.objective} takes no lora.tokens.")
        self.example_format.check()

    def _check_task(self) -> None:
        model, train = self.config.model, self.config.train
        if self.config.data.label:
            raise UserError("--label trains a classifier: `lm train classify --init MODEL ...`.")
        if model.labels or train.row_examples or train.row_length or not model.lm_head:
            raise UserError(
                "model.labels, model.lm_head=false, train.row_examples and train.row_length are "
                "for train.objective=classify."
            )

    def require_length(self, tokens: int) -> None:
        if self.config.longest_input < tokens:
            name = self.config.train.objective
            raise UserError(f"train.objective={name} needs sequences of {tokens} or more.")
