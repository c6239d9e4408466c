"""Causal language modelling, as in GPT: predict each token from those before it."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from lm.config.geometry import Geometry, MaskKind
from lm.config.schema import Config
from lm.data.batches import Batch, Seeds
from lm.data.datasets import DatasetRow
from lm.data.formats.answers import Answers
from lm.data.formats.base import ExampleFormat, Fitting
from lm.data.formats.choosing import asks_for_answers
from lm.data.formats.text import Text
from lm.data.store.manifest import Store
from lm.data.template import Template
from lm.data.token_records import ANSWER, START
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.objectives import added_tokens
from lm.objectives.base import Forward, Objective
from lm.objectives.cross_entropy import Loss
from lm.tokenizer.base import Tokenizer


class Causal(Objective):
    detects_examples = True

    @property
    def geometry(self) -> Geometry:
        length = self.config.sequence_length
        has_examples = not isinstance(self.example_format, Text)
        keeps_apart = has_examples or self.config.train.isolate_documents
        mask: MaskKind = "documents" if keeps_apart else "causal"
        return Geometry(length, length, length, mask, has_prompts=has_examples)

    def new_model(self, asked: Collection[str]) -> dict[str, Any]:
        """Other layouts start as their papers' did."""
        model, implied = self.config.model, super().new_model(asked)
        is_modern = model.positions == "rotary" and model.zero_init
        if model.neighbour_init is None and is_modern and model.can_aim_heads:
            implied["model.neighbour_init"] = True
        return implied

    def batch_spec(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (rows, self.config.sequence_length)
        spec = {
            "inputs": jax.ShapeDtypeStruct(shape, np.int32),
            "targets": jax.ShapeDtypeStruct(shape, np.int32),
            "loss_mask": jax.ShapeDtypeStruct(shape, bool),
            "text_bytes": jax.ShapeDtypeStruct((rows,), np.int32),
        }
        if self.geometry.has_segments:
            spec["segment_ids"] = spec["positions"] = spec["inputs"]
        return spec

    def make_batch(
        self, examples: Sequence[DatasetRow], seeds: Seeds, tokenizer: Tokenizer
    ) -> Batch:
        batch = self.empty_batch(len(examples))
        starts = np.zeros_like(batch["loss_mask"])
        for row, example in enumerate(examples):
            # The targets are the inputs, shifted by one: "a b c d" asks a -> b, b -> c and c -> d.
            inputs, targets = example["tokens"][:-1], example["tokens"][1:]
            scored, opens = np.ones(len(targets), bool), inputs == tokenizer.end_of_text
            if (marks := example.get("marks")) is not None:
                # Only answers are scored, and one example's end does not predict the next's start.
                own = marks[1:] != START
                inputs, targets = inputs[own], targets[own]
                scored, opens = marks[1:][own] == ANSWER, marks[:-1][own] == START
            batch["inputs"][row, : len(inputs)] = inputs
            batch["targets"][row, : len(targets)] = targets
            batch["loss_mask"][row, : len(targets)] = scored
            batch["text_bytes"][row] = tokenizer.byte_lengths[targets[scored]].sum()
            starts[row, : len(opens)] = opens
        return batch | segments(starts) if self.geometry.has_segments else batch

    def summed_loss(self, model: Forward, batch: Batch, dropout: Dropout) -> Loss:
        # Under the causal mask no token sees its own target, so one pass trains every position.
        mask = Mask(causal=True, segment_ids=batch.get("segment_ids"))
        hidden = model.hidden_states(batch["inputs"], mask, dropout, batch.get("positions"))
        return model.cross_entropy(hidden, batch["targets"], batch["loss_mask"])

    @property
    def example_format(self) -> ExampleFormat:
        data = self.config.data
        return Answers(data) if asks_for_answers(data) else Text(data)

    def readings_to_try(self, tuned_with: Template | None, may_chat: bool) -> list[dict[str, Any]]:
        readings = super().readings_to_try(tuned_with, may_chat)
        return [*readings, {"data.answers_only": True}] if may_chat else readings

    @property
    def fitted_settings(self) -> tuple[str, ...]:
        return (*super().fitted_settings, added_tokens.setting_for(self.config))

    def fit(self, store: Store, fitting: Fitting) -> Config:
        config = added_tokens.taught(self.config, store, fitting)
        return self.example_format.fit(config, store, fitting)


def segments(starts: Bool[np.ndarray, "rows time"]) -> Batch:
    """Numbers the documents or examples in each row, and counts positions from each one's start."""
    places = np.arange(starts.shape[1], dtype=np.int32)
    positions = places - np.maximum.accumulate(places * starts, axis=1)
    return {"segment_ids": starts.cumsum(axis=1, dtype=np.int32), "positions": positions}
