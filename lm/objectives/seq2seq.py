"""Sequence to sequence, as in the 2017 Transformer: given a source, predict its target."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from lm.config import kinds
from lm.config.geometry import Geometry
from lm.data.batches import Batch, Seeds
from lm.data.datasets import DatasetRow
from lm.data.formats.base import ExampleFormat
from lm.data.formats.pairs import Pairs
from lm.data.token_records import ANSWER, START
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.objectives.base import Forward, Objective
from lm.objectives.cross_entropy import Loss
from lm.tokenizer.base import Tokenizer

ENCODER, DECODER = 0, 1  # dropout's streams
_IDS = ("source", "source_segment_ids", "source_positions", "inputs", "segment_ids", "positions")


class Seq2Seq(Objective):
    """A row has several pairs: their sources end to end, and beside those, their targets."""

    kind = kinds.ENCODER_DECODER
    memorising_epochs = 50  # Translators are trained for tens of epochs, under dropout.
    detects_examples = True

    @property
    def geometry(self) -> Geometry:
        length = self.config.sequence_length
        return Geometry(length, length, length, "documents", sides=2)

    def batch_spec(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (rows, self.config.sequence_length)
        return {
            **dict.fromkeys((*_IDS, "targets"), jax.ShapeDtypeStruct(shape, np.int32)),
            "loss_mask": jax.ShapeDtypeStruct(shape, bool),
            "text_bytes": jax.ShapeDtypeStruct((rows,), np.int32),
        }

    def make_batch(
        self, examples: Sequence[DatasetRow], seeds: Seeds, tokenizer: Tokenizer
    ) -> Batch:
        batch, end = self.empty_batch(len(examples)), tokenizer.eos
        start = self.config.model.first_input(end)
        for row, example in enumerate(examples):
            tokens, marks = example["tokens"], example["marks"]
            pair, is_target = np.cumsum(marks == START), marks == ANSWER
            # A pair is stored as its source, its target and the end token, which ends both.
            is_source = ~is_target | (np.diff(pair, append=0) != 0)
            sides = {"source_": pair[is_source], "": pair[is_target]}
            for side, ids in sides.items():
                places = np.arange(len(ids)) - np.searchsorted(ids, ids)
                batch[f"{side}segment_ids"][row, : len(ids)] = ids
                batch[f"{side}positions"][row, : len(ids)] = places
            source, targets = tokens[is_source], tokens[is_target]
            batch["source"][row, : len(source)] = source
            batch["targets"][row, : len(targets)] = targets
            batch["loss_mask"][row, : len(targets)] = True
            batch["text_bytes"][row] = tokenizer.byte_lengths[targets].sum()
        # Teacher forcing: the decoder is given the right target so far, and not its own guesses.
        batch["inputs"][:] = np.where(batch["positions"], np.roll(batch["targets"], 1, 1), start)
        # Padding joins the last target, which cannot see it, so that it too has a source to see.
        batch["segment_ids"] = np.maximum.accumulate(batch["segment_ids"], axis=1)
        return batch

    def summed_loss(self, model: Forward, batch: Batch, dropout: Dropout) -> Loss:
        source = model.encode(
            batch["source"],
            batch["source_segment_ids"],
            dropout.fold_in(ENCODER),
            batch["source_positions"],
        )
        mask = Mask(causal=True, segment_ids=batch["segment_ids"])
        inputs, positions = batch["inputs"], batch["positions"]
        hidden = model.hidden_states(inputs, mask, dropout.fold_in(DECODER), positions, source)
        return model.cross_entropy(hidden, batch["targets"], batch["loss_mask"])

    @property
    def example_format(self) -> ExampleFormat:
        return Pairs(self.config.data)

    def new_model(self, asked: Collection[str]) -> dict[str, Any]:
        model = self.config.model
        return {"model.encoder_layers": model.encoder_layers or model.layers}
