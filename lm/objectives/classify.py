"""Classification: read a text, or a pair of them, and predict its label."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lm.data.batches import Batch, Seeds
from lm.data.datasets import DatasetRow
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.objectives.base import Forward, Objective
from lm.objectives.cross_entropy import Loss
from lm.tokenizer.base import Tokenizer

_IDS = ("inputs", "token_types", "segment_ids", "positions")


class Classify(Objective):
    """A row has several texts, end to end. `places` has the token at which each is read."""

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
            inputs, mask, dropout.fold_in(0), positions, token_types=types, at=batch["places"]
        )
        logits = model.label_logits(hidden, dropout.fold_in(1))
        log_z = jax.nn.logsumexp(logits, axis=-1)
        losses = log_z - jnp.take_along_axis(logits, batch["targets"][..., None], axis=-1)[..., 0]
        total = losses + train.label_smoothing * (log_z - logits.mean(axis=-1) - losses)
        total += train.z_loss * log_z**2
        return Loss(*(jnp.where(batch["loss_mask"], each, 0).sum() for each in (total, losses)))
