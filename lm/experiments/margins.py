"""95% intervals for what follows from groups of runs, counting the seeds and the held-out text.

docs/uncertainty.md explains the method, and says how often it holds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from lm.evaluation.intervals import TAIL, effective_count, jackknife

FEWEST_BLOCKS = 4
MOST_CORRELATION = 0.8  # At this, 16 blocks count as about two.
_NUDGE = 1e-4  # by which a loss is moved, to see how a figure depends on it

PerGroup = Float[np.ndarray, " groups"]
BlockSums = Float[np.ndarray, "blocks 2"]  # each one's loss, and its size in tokens or bytes


@dataclass(frozen=True)
class GroupLosses:
    """Of runs that differ only by seed, on blocks of the same held-out text."""

    by_seed: Mapping[int, float]
    # How each block moves the mean over the seeds. It is None if the blocks are unknown or few.
    influence: Float[np.ndarray, " blocks"] | None = None
    blocks: float = 0  # how many count, if some are much longer than others

    @classmethod
    def of_blocks(cls, runs: Mapping[int, BlockSums]) -> Self:
        by_seed = {seed: float(np.divide(*sums.sum(axis=0))) for seed, sums in runs.items()}
        mean = np.mean(list(runs.values()), axis=0)
        if (count := effective_count(mean[:, 1])) < FEWEST_BLOCKS:
            return cls(by_seed)
        others = mean.sum(axis=0) - mean
        return cls(by_seed, jackknife(others[:, 0] / others[:, 1]), count)

    @property
    def losses(self) -> Float[np.ndarray, " seeds"]:
        return np.array([self.by_seed[seed] for seed in sorted(self.by_seed)])

    @property
    def mean(self) -> float:
        return float(self.losses.mean())

    @property
    def shows_its_spread(self) -> bool:
        return len(self.by_seed) > 1 and self.influence is not None


class Margin(NamedTuple):
    """Half of an interval's width, by where the doubt comes from."""

    seeds: float
    text: float

    @property
    def total(self) -> float:
        """Each part has its own Student's factor (Banerjee 1961). One for both, by Welch's degrees
        of freedom, covers too seldom with two or three seeds."""
        return math.hypot(self.seeds, self.text)


def student(freedom: float, tail: float = TAIL) -> float:
    return float(stdtrit(freedom, 1 - tail))


def tail_among(rivals: int) -> float:
    """For a pair that was picked from so many by its results (Bonferroni)."""
    return TAIL / max(1, math.comb(rivals, 2))


def margin_of_sum(
    groups: Sequence[GroupLosses], weights: Sequence[float] | PerGroup, tail: float = TAIL
) -> Margin | None:
    """Of a weighted sum of the groups' means, such as a difference."""
    if not all(group.shows_its_spread for group in groups):
        return None
    weights, counts = np.asarray(weights), np.array([len(group.by_seed) for group in groups])
    if _share_seeds(groups):  # A seed's luck is much the same in each group, and cancels.
        variance = np.var(weights @ [group.losses for group in groups], ddof=1) / counts[0]
    else:
        variance = weights**2 @ ([np.var(group.losses, ddof=1) for group in groups] / counts)
    influence = weights @ np.array([group.influence for group in groups])
    blocks = min(group.blocks for group in groups)
    return Margin(
        student(counts.min() - 1, tail) * math.sqrt(variance),
        _margin_over_blocks(influence, blocks, tail),
    )


def slopes_of(figure: Callable[[PerGroup], float], groups: Sequence[GroupLosses]) -> PerGroup:
    """The weights of the sum that stands in for a smooth figure of the means (the delta method)."""
    means = np.array([group.mean for group in groups])
    nudges = _NUDGE * np.eye(len(groups))
    return np.array([(figure(means + d) - figure(means - d)) / (2 * _NUDGE) for d in nudges])


def margins_from_best(ranked: Sequence[GroupLosses]) -> list[Margin | None]:
    """Of each other group's mean minus the first's, which is the lowest.

    The best of many looks better than it is. So a margin is the pair's own, or else the one that
    holds for all pairs of rivals at once, whichever is wider. A group that is clearly worse stops
    being a rival, and its noise no longer counts against the others.
    """
    best, rivals = ranked[0], list(ranked)
    margins: list[Margin | None] = []
    for group in reversed(ranked[1:]):
        own = margin_of_sum([group, best], [1, -1])
        if own is None:
            margins.append(None)
            continue
        shared = _margin_among(rivals, group, best)
        margins.append(max(own, shared, key=lambda margin: margin.total))
        if group.mean - best.mean > shared.total:
            rivals = [rival for rival in rivals if rival is not group]
    return margins[::-1]


def _margin_among(rivals: Sequence[GroupLosses], first: GroupLosses, second: GroupLosses) -> Margin:
    """From the noise of all the rivals, pooled as in an analysis of variance."""
    pooled = [group for group in rivals if group.shows_its_spread]
    tail, others = tail_among(len(pooled)), len(pooled) - 1
    deviations = [group.losses - group.mean for group in pooled]
    if _share_seeds(pooled):
        deviations = list(deviations - np.mean(deviations, axis=0))
        freedom = others * (len(first.by_seed) - 1)
    else:
        freedom = sum(len(each) - 1 for each in deviations)
    of_a_run = sum(each @ each for each in deviations) / freedom
    of_seeds = of_a_run * (1 / len(first.by_seed) + 1 / len(second.by_seed))

    influences = np.array([group.influence for group in pooled])
    of_a_pair = (influences - influences.mean(axis=0)) * math.sqrt(2 / others)
    blocks = min(group.blocks for group in pooled)
    return Margin(
        student(freedom, tail) * math.sqrt(of_seeds),
        _margin_over_blocks(of_a_pair, blocks, tail, others),
    )


def _margin_over_blocks(
    influence: Float[np.ndarray, "*groups blocks"], blocks: float, tail: float, contrasts: int = 1
) -> float:
    """Neighbouring blocks may come from one book, and then tell less than two others would."""
    if not (variance := float(np.square(influence).sum())):
        return 0.0
    found = float((influence[..., 1:] * influence[..., :-1]).sum()) / variance
    unbiased = found + (1 + 3 * found) / influence.shape[-1]  # Kendall 1954
    correlation = min(max(unbiased, 0), MOST_CORRELATION)
    inflation = (1 + correlation) / (1 - correlation)
    freedom = contrasts * (max(blocks / inflation, FEWEST_BLOCKS) - 1)
    return student(freedom, tail) * math.sqrt(variance * inflation)


def _share_seeds(groups: Sequence[GroupLosses]) -> bool:
    return all(group.by_seed.keys() == groups[0].by_seed.keys() for group in groups)
