"""Classification: read a text, or a pair of them, and predict its label."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lm.config import kinds
from lm.config.geometry import Geometry
from lm.config.model import ModelConfig
from lm.data.batches import Batch, Seeds
from lm.data.datasets import DatasetRow
from lm.data.formats.base import ExampleFormat
from lm.data.formats.labels import Labels
from lm.errors import UserError
from lm.model.heads import is_classifier
from lm.model.layers import Dropout
from lm.model.lookups import pick_entries
from lm.model.masks import Mask
from lm.objectives.base import Forward, Objective
from lm.objectives.choice import SHORTEST_ROW
from lm.objectives.cross_entropy import Loss
from lm.tokenizer.base import Tokenizer

BLOCKS, HEAD = 0, 1  # dropout's streams
_IDS = ("inputs", "token_types", "segment_ids", "positions")


class Classify(Objective):
    """A row has several texts, end to end. `places` has the token at which each is read."""

    kind = kinds.CLASSIFIER
    unit = "example"
    applies_loss_settings = True
    memorising_epochs = 10
    example_start = "google-bert/bert-base-uncased"

    @property
    def geometry(self) -> Geometry:
        length, texts = self.config.sequence_length, self.config.train.row_examples or 1
        classes = max(2, len(self.config.model.labels))  # They are unknown until the table is read.
        return Geometry(length, length, texts, "documents", classes)

    def batch_spec(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        return self.spec_with_places(rows, *_IDS)

    def make_batch(
        self, examples: Sequence[DatasetRow], seeds: Seeds, tokenizer: Tokenizer
    ) -> Batch:
        batch = self.empty_batch(len(examples))
        for row, example in enumerate(examples):
            sizes = example["sizes"]
            starts, filled, count = sizes.cumsum() - sizes, sizes.sum(), len(sizes)
            batch["inputs"][row, :filled] = example["tokens"]
            batch["token_types"][row, :filled] = example["token_types"]
            batch["segment_ids"][row, :filled] = np.repeat(np.arange(1, count + 1), sizes)
            batch["positions"][row, :filled] = np.arange(filled) - np.repeat(starts, sizes)
            batch["places"][row, :count] = starts + example["read_at"]
            batch["targets"][row, :count], batch["loss_mask"][row, :count] = example["labels"], True
        return batch

    def summed_loss(self, model: Forward, batch: Batch, dropout: Dropout) -> Loss:
        inputs, types, segment_ids, positions = (batch[name] for name in _IDS)
        # The model keeps the mask that it was pretrained with.
        mask, train = Mask(self.config.model.is_causal, segment_ids), self.config.train
        hidden = model.hidden_states(
            inputs,
            mask,
            dropout.fold_in(BLOCKS),
            positions,
            token_types=types,
            output_positions=batch["places"],
        )
        logits = model.label_logits(hidden, dropout.fold_in(HEAD))
        log_z = jax.nn.logsumexp(logits, axis=-1)
        losses = log_z - pick_entries(logits, batch["targets"])
        total = losses + train.label_smoothing * (log_z - logits.mean(axis=-1) - losses)
        total += train.z_loss * log_z**2
        return Loss(*(jnp.where(batch["loss_mask"], each, 0).sum() for each in (total, losses)))

    def trains(self, parameter: str) -> bool:
        return is_classifier(parameter) or super().trains(parameter)

    @property
    def example_format(self) -> ExampleFormat:
        return Labels(self.config.data, self.config.model.labels)

    def new_model(self, asked: Collection[str]) -> dict[str, Any]:
        self._refuse_an_encoder()
        return {}  # Any family can classify.

    def going_on_from(self, start: ModelConfig) -> ModelConfig:
        if start.encoder_layers:
            init = self.config.train.init
            raise UserError(f"{init} is an encoder-decoder. Classify with a GPT, BERT or XLNet.")
        return start

    @property
    def can_score_its_start(self) -> bool:
        return False  # A new head knows nothing.

    def _check_task(self) -> None:
        data = self.config.data
        needs = {"--column, for the texts": data.column, "--label, for the labels": data.label}
        if missing := [option for option, name in needs.items() if not name]:
            raise UserError(f"A classifier needs a column's name as {', and '.join(missing)}.")
        self.require_length(SHORTEST_ROW + 1 if data.second_column else SHORTEST_ROW)
