"""The loss on held-out text: of each source, and their mean."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from lm.data.batches import Batch, Batches, Seeds
from lm.data.corpus import ValidationSet, share_budget
from lm.data.datasets import DatasetRow
from lm.data.read_ahead import ReadAhead
from lm.data.store.manifest import Store
from lm.errors import log
from lm.runs.outcome import RunOutcome, SourceLosses, sketches_of
from lm.runtime import hosts
from lm.runtime.progress import Activity
from lm.training.parallel.base import Parallel

LossTotals = Float[np.ndarray, " 3"]  # the summed loss, the scored tokens, and their bytes
BlockTotals = Float[np.ndarray, "sets blocks 3"]
PlacedBatch = tuple[tuple[int, int], Batch]  # with the numbers of its set and its block


@dataclass(frozen=True)
class Validation:
    sets: Sequence[ValidationSet]
    make_batch: Callable[[Sequence[DatasetRow], Seeds], Batch]
    store: Store

    @property
    def tokens(self) -> int:
        """Those that a whole validation scores for the run's own loss."""
        return sum(each.tokens for each in self.sets if not each.is_aside)

    def run(
        self,
        parallel: Parallel,
        evaluate: Callable[[Batch], Sequence[Array]],
        max_tokens: int,
        blocks: int = 1,
    ) -> BlockTotals:
        """All hosts must call it. Each block costs a batch that is only partly filled."""
        totals = np.zeros((len(self.sets), blocks, 3))
        budgets, batch_size = share_budget(self.sets, max_tokens), parallel.config.batch_rows

        def all_batches() -> Iterator[PlacedBatch]:
            for n, (each, budget) in enumerate(zip(self.sets, budgets, strict=True)):
                examples = math.ceil(budget / each.tokens_a_row)
                batches = Batches(each.dataset, self.make_batch, batch_size)
                for block in range(blocks):
                    for batch in batches.in_order(examples, parallel.rows, block, blocks):
                        yield (n, block), batch

        with Activity("validating", sum(budgets)) as activity, ReadAhead(all_batches()) as ahead:
            while (found := _next_on_all_hosts(ahead)) is not None:
                place, batch = found
                totals[place] += [float(x) for x in evaluate(parallel.split(batch))]
                activity.done = totals[..., 1].sum()
        return totals

    def outcome(self, step: int, flops: float, totals: BlockTotals, max_tokens: int) -> RunOutcome:
        if not np.isfinite(totals).all():
            return RunOutcome(step=step, diverged="its validation loss is not finite")
        sources = [
            SourceLosses(weight=each.weight, tokens=each.tokens, blocks=blocks.tolist())
            for each, blocks in zip(self.sets, totals, strict=True)
            if not each.is_aside
        ]
        sketch, prompt_sketch = sketches_of(self.store)
        return RunOutcome(
            step=step,
            flops=flops,
            sources=sources,
            max_tokens=max_tokens,
            sketch=sketch,
            prompt_sketch=prompt_sketch,
        )

    def scores(self, by_block: BlockTotals) -> dict[str, float]:
        totals = by_block.sum(axis=1)
        is_counted = [not each.is_aside for each in self.sets]
        counted = {"val_tokens": int(totals[is_counted, 1].sum())}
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

    def log_asides(self, scores: Mapping[str, Any]) -> None:
        for each in self.sets:
            if each.is_aside and (loss := scores.get(f"val_loss/{each.name}")) is not None:
                log.info("On the held-out text of %s, the loss is %.4f.", each.name, loss)


def _next_on_all_hosts(batches: Iterator[PlacedBatch]) -> PlacedBatch | None:
    with hosts.together():  # Its tokens may have vanished from one host's disk.
        return next(batches, None)


def _losses(totals: LossTotals) -> dict[str, float]:
    loss, tokens, text_bytes = totals.tolist()
    return {
        "val_loss": loss / (tokens or math.nan),
        "val_bits_per_byte": loss / (text_bytes or math.nan) / math.log(2),
    }
