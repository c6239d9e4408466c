"""The loss on held-out text: of each source, and their mean."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float

from lm.data.batches import Batch, Batches, Seeds
from lm.data.corpus import ValidationSet, share_budget
from lm.data.datasets import DatasetRow
from lm.data.read_ahead import ReadAhead
from lm.runtime import hosts
from lm.runtime.progress import Activity
from lm.training.parallel.base import Parallel

LossTotals = Float[np.ndarray, " 3"]  # the summed loss, the scored tokens, and their bytes


@dataclass(frozen=True)
class Validation:
    sets: Sequence[ValidationSet]
    make_batch: Callable[[Sequence[DatasetRow], Seeds], Batch]

    @property
    def tokens(self) -> int:
        """Those that a whole validation scores."""
        return sum(each.tokens for each in self.sets)

    def run(
        self, parallel: Parallel, evaluate: Callable[[Batch], Sequence[Array]], max_tokens: int
    ) -> dict[str, float]:
        """All hosts must call it."""
        totals = np.zeros((len(self.sets), 3))
        budgets, batch_size = share_budget(self.sets, max_tokens), parallel.config.batch_rows
        with Activity("validating", sum(budgets)) as activity:
            for each, budget, total in zip(self.sets, budgets, totals, strict=True):
                examples = math.ceil(budget / each.tokens_a_row)
                in_order = Batches(each.dataset, self.make_batch, batch_size).in_order
                with ReadAhead(in_order(examples, parallel.rows)) as batches:
                    while (batch := _next_on_all_hosts(batches)) is not None:
                        total += [float(x) for x in evaluate(parallel.split(batch))]
                        activity.done = totals[:, 1].sum()
        return self._scores(totals)

    def _scores(self, totals: Float[np.ndarray, "sets 3"]) -> dict[str, float]:
        counted = {"val_tokens": int(totals[:, 1].sum())}
        if len(self.sets) == 1:
            return _losses(totals[0]) | counted
        pairs = list(zip(self.sets, totals, strict=True))
        weighted = np.zeros(3)
        for each, total in pairs:
            _, tokens, _ = total
            if each.weight and tokens:  # Each counts by its weight, whatever its size.
                weighted += each.weight * total / tokens
        scores = _losses(weighted) | counted
        for each, total in pairs:
            scores |= {f"{name}/{each.name}": value for name, value in _losses(total).items()}
        return scores


def _next_on_all_hosts(batches: Iterator[Batch]) -> Batch | None:
    with hosts.together():  # Its tokens may have vanished from one host's disk.
        return next(batches, None)


def _losses(totals: LossTotals) -> dict[str, float]:
    loss, tokens, text_bytes = totals.tolist()
    return {
        "val_loss": loss / (tokens or math.nan),
        "val_bits_per_byte": loss / (text_bytes or math.nan) / math.log(2),
    }
