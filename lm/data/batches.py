"""Which examples make each batch, by arithmetic alone.

The batch at a step depends on the dataset, the seed and the step. There is no table and no cursor,
so a run resumes at once, on any number of devices or hosts.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int, UInt64

from lm.data.datasets import Dataset, DatasetRow
from lm.data.mixture import Mixture
from lm.data.read_ahead import read_all
from lm.data.shuffling import mix, shuffled

Batch = dict[str, Any]  # An objective's arrays, and `example_index`: each row's place in the batch.
Seeds = UInt64[np.ndarray, " rows"]
RowRead = Callable[[], DatasetRow]


@dataclass(frozen=True)
class Batches:
    """`rows` are those of each batch that one host needs: by default, all."""

    dataset: Dataset | Mixture
    make_batch: Callable[[Sequence[DatasetRow], Seeds], Batch]
    batch_size: int
    seed: int = 0
    offset: int = 0  # added to the count of examples drawn, for a branch with other batches

    def for_step(self, step: int, rows: Sequence[int] | None = None) -> Batch:
        """The batch of a step, counted from 1. Each example comes once an epoch."""
        chosen = np.array(range(self.batch_size) if rows is None else rows, np.int64)
        draws = self.offset + (step - 1) * self.batch_size + chosen
        if not isinstance(self.dataset, Mixture):
            return self._batch(_draw(self.dataset, draws, self.seed), draws, chosen)
        mixture = self.dataset
        located = np.array([mixture.locate(draw) for draw in draws.tolist()], np.int64)
        sources, own_draws = located.reshape(-1, 2).T
        reads = {  # Each source has an order of its own.
            n: iter(_draw(mixture.datasets[n], own_draws[sources == n], self.seed + (n << 32)))
            for n in set(sources.tolist())
        }
        return self._batch([next(reads[n]) for n in sources.tolist()], draws, chosen)

    def in_order(
        self, limit: int, rows: Sequence[int] | None = None, block: int = 0, blocks: int = 1
    ) -> Iterator[Batch]:
        """Each example once, or if there are more than `limit`, evenly spaced ones.

        They are cut into `blocks` consecutive blocks, whatever the batch size, and one is given.
        """
        assert not isinstance(self.dataset, Mixture), "Its sources are validated one by one."
        count = min(len(self.dataset), limit)
        first, end = block * count // blocks, (block + 1) * count // blocks
        for start in range(first, end, self.batch_size):
            chosen = np.array(range(self.batch_size) if rows is None else rows, np.int64)
            chosen = chosen[start + chosen < end]
            indices = (start + chosen) * len(self.dataset) // count
            yield self._batch(_reads(self.dataset, indices), indices, chosen)

    def _batch(self, reads: Sequence[RowRead], draws: np.ndarray, rows: np.ndarray) -> Batch:
        seeds = mix(mix(draws.astype(np.uint64)) + np.uint64(self.seed))
        return self.make_batch(read_all(reads), seeds) | {"example_index": rows.astype(np.int32)}


def _draw(dataset: Dataset, draws: Int[np.ndarray, " rows"], seed: int) -> list[RowRead]:
    epochs, places = np.divmod(draws, len(dataset))
    return _reads(dataset, shuffled(places, len(dataset), seed, epochs))


def _reads(dataset: Dataset, indices: Int[np.ndarray, " rows"]) -> list[RowRead]:
    return [partial(dataset.__getitem__, index) for index in indices.tolist()]
