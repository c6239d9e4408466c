"""Causal language modelling, as in GPT: predict each token from those before it."""

from collections.abc import Sequence

import jax
import numpy as np

from lm.data.batches import Batch, Seeds
from lm.data.datasets import Example
from lm.model.layers import Dropout
from lm.model.masks import CAUSAL
from lm.objectives.base import Forward, Objective
from lm.objectives.cross_entropy import Loss
from lm.tokenizer.base import Tokenizer


class Causal(Objective):
    def batch_spec(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (rows, self.config.sequence_length)
        return {
            "inputs": jax.ShapeDtypeStruct(shape, np.int32),
            "targets": jax.ShapeDtypeStruct(shape, np.int32),
            "loss_mask": jax.ShapeDtypeStruct(shape, bool),
            "text_bytes": jax.ShapeDtypeStruct((rows,), np.int32),
        }

    def make_batch(self, examples: Sequence[Example], seeds: Seeds, tokenizer: Tokenizer) -> Batch:
        batch = self.empty_batch(len(examples))
        for row, example in enumerate(examples):
            # The targets are the inputs, shifted by one: "a b c d" asks a -> b, b -> c and c -> d.
            inputs, targets = example["tokens"][:-1], example["tokens"][1:]
            batch["inputs"][row, : len(inputs)] = inputs
            batch["targets"][row, : len(targets)] = targets
            batch["loss_mask"][row, : len(targets)] = True
            batch["text_bytes"][row] = tokenizer.byte_lengths[targets].sum()
        return batch

    def summed_loss(self, model: Forward, batch: Batch, dropout: Dropout) -> Loss:
        # Under the causal mask no token sees its own target, so one pass trains every position.
        hidden = model.hidden_states(batch["inputs"], CAUSAL, dropout)
        return model.cross_entropy(hidden, batch["targets"], batch["loss_mask"])
