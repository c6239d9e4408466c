"""What BERT's and XLNet's objectives share: they predict only some of a row's tokens."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from lm.data.batches import Seeds
from lm.data.formats.choosing import asks_for_answers
from lm.data.shuffling import mix
from lm.errors import UserError
from lm.objectives.base import Objective
from lm.tokenizer.base import Tokenizer

# The purposes of a row's random numbers. Exact resuming depends on these values.
ROUNDING, ORDER, FATE, REPLACEMENT = range(4)
SHORTEST_ROW = 4  # room for a token to hide, and one to tell it by


class Choice(NamedTuple):
    places: Int[np.ndarray, "rows predictions"]  # in a random order
    is_used: Bool[np.ndarray, "rows predictions"]  # The used ones come first.


def uniform(seeds: Seeds, purpose: int, count: int) -> Float[np.ndarray, "rows count"]:
    """Numbers from 0 up to 1, which depend on a row's seed and their purpose alone."""
    bits = mix(mix(seeds + np.uint64(purpose))[:, None] + np.arange(count, dtype=np.uint64))
    return np.asarray((bits >> np.uint64(11)) / 2**53)


class PredictsSome(Objective):
    memorising_epochs = 40  # Each epoch hides other tokens.

    def most_predictions(self, window: int) -> int:
        """In a row. It is rounded up to a multiple of 4, so that the loss's chunks divide it."""
        return 4 * math.ceil(self.config.train.predicted_share * window / 4)

    def choose(
        self,
        ids: Int[np.ndarray, "rows time"],
        is_text: Bool[np.ndarray, "rows time"],
        seeds: Seeds,
        tokenizer: Tokenizer,
    ) -> Choice:
        """`train.predicted_share` of each row's ordinary tokens, and at least one."""
        eligible = is_text & ~np.isin(ids, list(tokenizer.special_ids))
        available, most = eligible.sum(axis=1), self.geometry.predictions
        # Rounding up or down at random keeps the share exact on average.
        wanted = self.config.train.predicted_share * available
        count = np.floor(wanted + uniform(seeds, ROUNDING, 1)[:, 0])
        draws = np.where(eligible, uniform(seeds, ORDER, ids.shape[1]), 1)
        order = draws.argsort(axis=1, kind="stable")
        is_used = np.arange(most) < np.minimum(np.maximum(count, 1), available)[:, None]
        places = np.pad(order, ((0, 0), (0, most)))[:, :most]
        return Choice((places * is_used).astype(np.int32), is_used)

    def new_model(self, asked: Collection[str]) -> dict[str, Any]:
        model, implied = self.config.model, super().new_model(asked)
        if model.neighbour_init is None and model.can_aim_heads:
            implied["model.neighbour_init"] = True
        return implied

    def check(self) -> None:
        name = self.config.train.objective
        if asks_for_answers(self.config.data):
            raise UserError(
                f"A {name} model writes no answers. Give it plain text, or teach it labels with "
                "`lm train classify --init MODEL`."
            )
        super().check()
        if self.config.train.isolate_documents:
            raise UserError(f"train.objective={name} takes no train.isolate_documents.")
        self.require_length(SHORTEST_ROW)
