"""Scores with their uncertainty.

A `Measure` keeps a few numbers for each data row, and knows how to turn any set of rows into a
score. Intervals, paired comparisons and subsets then work alike for every metric.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Float, Int

from lm.evaluation import intervals
from lm.evaluation.intervals import (
    MOST_NATS,
    NO_INTERVAL,
    Influence,
    Interval,
    Scores,
    Statistic,
    Statistics,
    Totals,
)

FEWEST_FOR_STUDENT = 20
FEWEST_SUREST = 10
_ELLIPSE_POINTS = 120
MOST_TIED = 0.25  # With more of the rows on one score, a few others may decide the mean.


@dataclass(frozen=True)
class Measure(ABC):
    statistics: Statistics
    is_percentage: ClassVar[bool] = True

    @property
    @abstractmethod
    def value(self) -> float: ...

    @abstractmethod
    def interval(self) -> Interval:
        """`NO_INTERVAL` if the rows are too few for one that covers."""

    @abstractmethod
    def interval_over(self, other: Self) -> Interval:
        """Of this score minus another of the same rows."""

    def is_defined_on(self, rows: Sequence[int]) -> bool:
        return len(rows) > 0

    def take(self, rows: Sequence[int] | Int[np.ndarray, " chosen"]) -> Self:
        return replace(self, statistics=self.statistics[np.asarray(rows, int)])


@dataclass(frozen=True)
class Percentage(Measure):
    """From 0 to 100, and a function of the rows' sums. Here, that is a ratio of two."""

    fewest_rows: ClassVar[int] = 1
    may_be_normal: ClassVar[bool] = True

    def score(self, totals: Totals) -> Scores:
        return np.asarray(100 * totals[..., 0] / totals[..., 1])

    def sizes(self) -> Float[np.ndarray, " rows"]:
        return self.statistics[:, 1]

    def extremes(self) -> Float[np.ndarray, "2 numbers"]:
        """A row that scores 0, and one that scores 100."""
        return np.asarray(np.array([[0, 1], [1, 1]]) * self.typical_row()[1])

    def typical_row(self) -> Float[np.ndarray, " numbers"]:
        """Long rows count for more in a score, and so they do here."""
        return np.asarray(np.average(self.statistics, axis=0, weights=self.sizes() + 1))

    @property
    def value(self) -> float:
        return float(self.score(self.statistics.sum(axis=0)))

    def interval(self) -> Interval:
        low, high = self._around(self.value, self.statistics, self.extremes(), self.score)
        return (low, high) if math.isnan(low) else (max(0.0, low), min(100.0, high))

    def interval_over(self, other: Self) -> Interval:
        width = self.statistics.shape[1]

        def gap(totals: Totals) -> Scores:
            return np.asarray(self.score(totals[..., :width]) - other.score(totals[..., width:]))

        rows = np.hstack([self.statistics, other.statistics])
        extremes = np.hstack([self.extremes(), other.extremes()[::-1]])
        low, high = self._around(self.value - other.value, rows, extremes, gap)
        return (low, high) if math.isnan(low) else (max(-100.0, low), min(100.0, high))

    def _around(
        self, value: float, rows: Statistics, extremes: Statistics, score: Statistic
    ) -> Interval:
        if len(rows) < self.fewest_rows:
            return NO_INTERVAL
        count = intervals.effective_count(self.sizes())
        is_enough = len(rows) >= FEWEST_FOR_STUDENT and count >= intervals.FEWEST_EFFECTIVE
        if self.may_be_normal and is_enough and _are_varied(score(rows)):
            influence = intervals.jackknife(score(rows.sum(axis=0) - rows))
            below, above = intervals.student_margins([influence], [count])
            return value - below, value + above
        distinct, repeats = np.unique(rows, axis=0, return_counts=True)
        low, high = intervals.bounded_bootstrap(distinct, repeats, extremes, score)
        return min(low, value), max(high, value)


@dataclass(frozen=True)
class Accuracy(Percentage):
    may_be_normal = False

    def interval(self) -> Interval:
        return intervals.clopper_pearson(self.statistics[:, 0].sum(), len(self.statistics))


@dataclass(frozen=True)
class ConfidentAccuracy(Measure):
    share: float

    def _surest(self) -> Accuracy:
        order = np.argsort(-self.statistics[:, 1], kind="stable")
        return accuracy(self.statistics[order[: math.ceil(self.share * len(order))], 0].tolist())

    @property
    def value(self) -> float:
        return self._surest().value

    def interval(self) -> Interval:
        is_enough = self.share * len(self.statistics) >= FEWEST_SUREST
        return self._surest().interval() if is_enough else NO_INTERVAL

    def interval_over(self, other: Self) -> Interval:
        # Each model is sure of rows of its own, so they are not paired.
        return intervals.mover((self.value, other.value), (self.interval(), other.interval()))


@dataclass(frozen=True)
class MeanLoss(Measure):
    """A rising function of nats a unit. Each row has its nats and its units."""

    finish: Callable[[float], float]
    is_percentage = False

    @property
    def value(self) -> float:
        return self.finish(self._nats())

    def interval(self) -> Interval:
        sizes = self.statistics[:, 1]
        if not intervals.is_enough_for_loss(sizes):
            return NO_INTERVAL
        margins = intervals.student_margins([self._influence()], [intervals.effective_count(sizes)])
        low, high = intervals.around_loss(self._nats(), margins, float(sizes.sum()))
        return self.finish(low), self.finish(high)

    def interval_over(self, other: Self) -> Interval:
        """The extremes of the difference on the confidence ellipse of the losses' mean and gap."""
        sizes = self.statistics[:, 1]
        if not intervals.is_enough_for_loss(sizes):
            return NO_INTERVAL
        counts = [intervals.effective_count(sizes)]
        ours, theirs = self._influence(), other._influence()
        of_mean, of_gap = (ours + theirs) / 2, ours - theirs
        mean, gap = (self._nats() + other._nats()) / 2, self._nats() - other._nats()
        unseen = intervals.UNSEEN_LOSS / sizes.sum()
        below, above = np.maximum(unseen, intervals.student_margins([of_gap], counts))
        low, high = intervals.around_loss(
            mean, intervals.student_margins([of_mean], counts), sizes.sum()
        )

        spread = math.sqrt((of_mean @ of_mean) * (of_gap @ of_gap))
        phase = math.acos(np.clip(of_mean @ of_gap / spread, -1, 1)) if spread else math.pi / 2
        angles = np.linspace(0, 2 * math.pi, _ELLIPSE_POINTS, endpoint=False)
        gaps = np.interp(np.cos(angles), [-1, 0, 1], [gap - below, gap, gap + above])
        means = np.interp(np.cos(angles + phase), [-1, 0, 1], [low, mean, high])
        found = [
            self.finish(m + g / 2) - self.finish(m - g / 2)
            for m, g in zip(means, gaps, strict=True)
        ]
        return float(np.min(found)), float(np.max(found))

    def _nats(self) -> float:
        return float(self.statistics[:, 0].sum() / self.statistics[:, 1].sum())

    def _influence(self) -> Influence:
        others = self.statistics.sum(axis=0) - self.statistics
        return intervals.jackknife(others[:, 0] / others[:, 1])


def paired_interval(first: Measure, second: Measure) -> Interval:
    """Of `first` minus `second`. They have the same rows, so what they share cancels."""
    return first.interval_over(second)


def accuracy(hits: Sequence[float]) -> Accuracy:
    return Accuracy(_columns(hits, [1] * len(hits)))


def percentage(values: Sequence[float], counts: Sequence[float] | None = None) -> Measure:
    """The mean of values from 0 to 1. A row may hold the sum of `counts` of them."""
    return Percentage(_columns(values, counts or [1] * len(values)))


def perplexity(logprobs: Sequence[float], counts: Sequence[float]) -> Measure:
    statistics = _columns(logprobs, counts) * [-1, 1]
    return MeanLoss(statistics, lambda nats: math.exp(nats) if nats < MOST_NATS else math.inf)


def bits(logprobs: Sequence[float], counts: Sequence[float]) -> Measure:
    return MeanLoss(_columns(logprobs, counts) * [-1, 1], lambda nats: nats / math.log(2))


def confident_accuracy(
    hits: Sequence[float], confidences: Sequence[float], share: float
) -> Measure:
    """Accuracy on the most confident `share` of the rows, rounded up."""
    return ConfidentAccuracy(_columns(hits, confidences), share)


def _columns(first: Sequence[float], second: Sequence[float]) -> Statistics:
    return np.column_stack([first, second]).astype(float)


def _are_varied(scores: Float[np.ndarray, " rows"]) -> bool:
    _, repeats = np.unique(scores.round(6), return_counts=True)
    return bool(repeats.max() <= MOST_TIED * len(scores))
