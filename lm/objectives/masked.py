"""Masked language modelling, as in BERT: hide some tokens, and predict them from both sides."""

from collections.abc import Sequence

import jax
import numpy as np

from lm.config import kinds
from lm.config.geometry import Geometry
from lm.data.batches import Batch, Seeds
from lm.data.datasets import DatasetRow
from lm.errors import UserError
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.objectives.base import Forward
from lm.objectives.choice import FATE, REPLACEMENT, PredictsSome, uniform
from lm.objectives.cross_entropy import Loss
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.framing import frame_for

MASKED, REPLACED = 0.8, 0.1  # of the chosen tokens. The rest stay as they are.


class Masked(PredictsSome):
    kind = kinds.MASKED

    @property
    def geometry(self) -> Geometry:
        length = self.config.sequence_length
        window = length - 2  # [CLS] and [SEP] go around it.
        return Geometry(window, length, self.most_predictions(window), "padding")

    def batch_spec(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        return self.spec_with_places(rows, "inputs", "segment_ids")

    def make_batch(
        self, examples: Sequence[DatasetRow], seeds: Seeds, tokenizer: Tokenizer
    ) -> Batch:
        batch, frame = self.empty_batch(len(examples)), frame_for("masked", tokenizer)
        inputs, segment_ids = batch["inputs"], batch["segment_ids"]
        for row, example in enumerate(examples):  # A window's first token ended the one before.
            ids = np.concatenate([frame.before, example["tokens"][1:], frame.after])
            inputs[row, : len(ids)], segment_ids[row, : len(ids)] = ids, 1
        places, is_used = self.choose(inputs, segment_ids > 0, seeds, tokenizer)
        targets = np.take_along_axis(inputs, places, axis=1)

        # No [MASK] is in the texts that the model will be fine-tuned on. So some chosen tokens
        # look ordinary, and it must stay wary of them all.
        ordinary = np.ones(min(tokenizer.vocab_size, self.config.model.vocab_size or 0), bool)
        ordinary[[i for i in tokenizer.special_ids if i < len(ordinary)]] = False
        fate = uniform(seeds, FATE, places.shape[1])
        pick = uniform(seeds, REPLACEMENT, places.shape[1])
        random = np.flatnonzero(ordinary)[(pick * ordinary.sum()).astype(int)]
        shown = np.select(
            [fate < MASKED, fate < MASKED + REPLACED], [tokenizer.mask_id, random], targets
        )
        inputs[is_used.nonzero()[0], places[is_used]] = shown[is_used]
        return batch | {"places": places, "targets": targets, "loss_mask": is_used}

    def summed_loss(self, model: Forward, batch: Batch, dropout: Dropout) -> Loss:
        # With no causal mask, each token sees the whole row. Only padding is kept apart.
        mask = Mask(segment_ids=batch["segment_ids"], only_padding=True)
        hidden = model.hidden_states(
            batch["inputs"], mask, dropout, output_positions=batch["places"]
        )
        return model.cross_entropy(hidden, batch["targets"], batch["loss_mask"])

    def extra_tokens(self, has_mask: bool) -> int:
        return 0 if has_mask else 1

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        if tokenizer.mask_id >= (self.config.model.vocab_size or 0):
            init = self.config.train.init
            raise UserError(f"{init} has no embedding for [MASK], so it cannot be masked.")
