"""Permutation language modelling, as in XLNet: predict tokens one by one, in a random order.

Only the last few of the order are predicted, since the first have too little to go on. The text is
never changed: the order lies in the mask alone.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lm.config import kinds
from lm.config.geometry import Geometry
from lm.data.batches import Batch, Seeds
from lm.data.datasets import DatasetRow
from lm.model.layers import Dropout
from lm.model.streams import UNSEEN, two_streams
from lm.objectives.base import Forward
from lm.objectives.choice import PredictsSome
from lm.objectives.cross_entropy import Loss
from lm.tokenizer.base import Tokenizer


class Permutation(PredictsSome):
    kind = kinds.PERMUTATION

    @property
    def geometry(self) -> Geometry:
        length = self.config.sequence_length
        queries = self.most_predictions(length)  # Their stream follows the tokens.
        return Geometry(length, length + queries, queries, "dense")

    def batch_spec(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        return self.spec_with_places(rows, "inputs", "ranks")

    def make_batch(
        self, examples: Sequence[DatasetRow], seeds: Seeds, tokenizer: Tokenizer
    ) -> Batch:
        batch = self.empty_batch(len(examples))
        inputs, ranks = batch["inputs"], batch["ranks"]
        for row, example in enumerate(examples):
            ids = example["tokens"][: inputs.shape[1]]
            inputs[row, : len(ids)], ranks[row, len(ids) :] = ids, UNSEEN
        places, is_used = self.choose(inputs, ranks == 0, seeds, tokenizer)
        # A query that saw nothing would attend to everything, so one token is always given.
        is_used &= np.arange(1, places.shape[1] + 1) < (ranks == 0).sum(axis=1, keepdims=True)
        rows, turns = is_used.nonzero()
        ranks[rows, places[is_used]] = turns + 1
        targets = np.take_along_axis(inputs, places, axis=1)
        return batch | {"places": places, "targets": targets, "loss_mask": is_used}

    def summed_loss(self, model: Forward, batch: Batch, dropout: Dropout) -> Loss:
        ids, positions, mask = two_streams(batch["inputs"], batch["ranks"], batch["places"])
        queries = jnp.tile(jnp.arange(batch["inputs"].shape[1], ids.shape[1]), (len(ids), 1))
        hidden = model.hidden_states(ids, mask, dropout, positions, output_positions=queries)
        return model.cross_entropy(hidden, batch["targets"], batch["loss_mask"])
