"""Scores with their uncertainty.

A `Measure` keeps a few numbers for each data row, and knows how to turn any set of rows into a
score. Intervals, paired comparisons and subsets are then the same code for every metric.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float, Int

RESAMPLES = 1000
Z_95 = 1.959964

Statistics = Float[np.ndarray, "rows numbers"]
Interval = tuple[float, float]


@dataclass(frozen=True)
class Measure:
    statistics: Statistics
    reduce: Callable[[Statistics], float]
    # For a share of successes: picks out the trials, so that the interval can be Wilson's. A
    # bootstrap would claim certainty when there are no successes.
    trials: Callable[[Statistics], Float[np.ndarray, " trials"]] | None = None
    is_percentage: bool = False

    @property
    def value(self) -> float:
        return self.reduce(self.statistics)

    def take(self, rows: Sequence[int] | Int[np.ndarray, " chosen"]) -> Self:
        return replace(self, statistics=self.statistics[np.asarray(rows, int)])

    def interval(self) -> Interval:
        if self.trials is not None:
            outcomes = self.trials(self.statistics)
            return wilson(float(outcomes.mean()), len(outcomes))
        count = len(self.statistics)
        low, high = _middle_95([self.take(rows).value for rows in _resamples(count)])
        if self.is_percentage and math.isclose(low, high):  # Rows that all agree are no certainty.
            return wilson(self.value / 100, count)
        return low, high


def paired_interval(first: Measure, second: Measure) -> Interval:
    """Of `first` minus `second`. Both get the same resampled rows, so what they share cancels."""
    count = len(first.statistics)
    low, high = _middle_95([first.take(r).value - second.take(r).value for r in _resamples(count)])
    if first.is_percentage and low == high:  # Allow for the rows that might yet disagree.
        margin = wilson(0, count)[1]
        return max(-100, low - margin), min(100, high + margin)
    return low, high


def wilson(share: float, trials: int) -> Interval:
    weight = Z_95**2 / trials
    centre = (share + weight / 2) / (1 + weight)
    spread = math.sqrt(weight * max(0, share * (1 - share)) + weight**2 / 4) / (1 + weight)
    return 100 * max(0.0, centre - spread), 100 * min(1.0, centre + spread)


def accuracy(hits: Sequence[float]) -> Measure:
    return replace(percentage(hits), trials=lambda rows: rows[:, 0])


def percentage(values: Sequence[float], counts: Sequence[float] | None = None) -> Measure:
    """The mean of values from 0 to 1. A row may hold the sum of `counts` of them."""
    measure = _ratio(values, counts or [1] * len(values), lambda mean: 100 * mean)
    return replace(measure, is_percentage=True)


def perplexity(logprobs: Sequence[float], counts: Sequence[float]) -> Measure:
    return _ratio(logprobs, counts, lambda mean: math.exp(-mean) if mean > -700 else math.inf)


def bits(logprobs: Sequence[float], counts: Sequence[float]) -> Measure:
    return _ratio(logprobs, counts, lambda mean: -mean / math.log(2))


def confident_accuracy(
    hits: Sequence[float], confidences: Sequence[float], share: float
) -> Measure:
    """Accuracy on the most confident `share` of the rows, rounded up."""

    def surest(rows: Statistics) -> Float[np.ndarray, " trials"]:
        order = np.argsort(-rows[:, 1], kind="stable")
        return rows[:, 0].take(order[: math.ceil(share * len(rows))])

    statistics = np.column_stack([hits, confidences]).astype(float)
    return Measure(statistics, lambda rows: 100 * float(surest(rows).mean()), surest, True)


def _ratio(
    sums: Sequence[float], counts: Sequence[float], finish: Callable[[float], float]
) -> Measure:
    statistics = np.column_stack([sums, counts]).astype(float)
    return Measure(statistics, lambda rows: finish(float(rows[:, 0].sum() / rows[:, 1].sum())))


def _resamples(rows: int) -> Iterator[Int[np.ndarray, " rows"]]:
    random = np.random.default_rng(0)
    return (random.integers(rows, size=rows) for _ in range(RESAMPLES))


def _middle_95(values: Sequence[float]) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5], method="nearest")
    return float(low), float(high)
