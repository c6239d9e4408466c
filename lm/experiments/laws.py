"""Loss against compute: a power law for each recipe, and how much more compute one needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.interpolate import PchipInterpolator
from scipy.optimize import minimize_scalar, nnls

from lm.evaluation.intervals import TAIL, Interval
from lm.experiments.margins import GroupLosses, PerGroup, margin_of_sum, slopes_of, student

FEWEST_SIZES = 3
FEWEST_FOR_A_FLOOR = 4
EXPONENTS = (0.001, 2.0)  # that a fit may have
SAME_SIZE = 1.2  # Runs whose FLOPs are within this factor compete for one place on a ladder.

Flops = Float[np.ndarray, " sizes"]


class Rung(NamedTuple):
    flops: float
    losses: GroupLosses


class PowerLaw(NamedTuple):
    """loss = floor + scale / FLOPs^exponent"""

    floor: float
    scale: float
    exponent: float

    def __call__(self, flops: Flops) -> Float[np.ndarray, " sizes"]:
        return np.asarray(self.floor + self.scale * flops**-self.exponent)


def fit_law(flops: Flops, losses: PerGroup) -> PowerLaw:
    """By least squares. Three sizes would fit any floor exactly, so theirs is 0."""
    unit, has_floor = flops.min(), len(flops) >= FEWEST_FOR_A_FLOOR

    def with_exponent(exponent: float) -> tuple[PowerLaw, float]:
        terms = np.column_stack([np.full(len(flops), has_floor), (flops / unit) ** -exponent])
        (floor, scale), error = nnls(terms, losses)
        return PowerLaw(float(floor), float(scale * unit**exponent), float(exponent)), error**2

    search = minimize_scalar(
        lambda exponent: with_exponent(exponent)[1], bounds=EXPONENTS, options={"xatol": 1e-10}
    )
    return with_exponent(search.x)[0]


def frontier(rungs: Sequence[Rung]) -> list[Rung]:
    """The cheapest first, without those that another beats at about the same cost or less."""
    kept: list[Rung] = []
    for rung in sorted(rungs, key=lambda rung: rung.losses.mean):
        if not kept or rung.flops * SAME_SIZE < kept[-1].flops:
            kept.append(rung)
    return kept[::-1]


@dataclass(frozen=True)
class Ladder:
    """One recipe at one or more sizes, as `frontier` gives them."""

    rungs: Sequence[Rung]

    @property
    def groups(self) -> list[GroupLosses]:
        return [rung.losses for rung in self.rungs]

    @property
    def flops(self) -> Flops:
        return np.array([rung.flops for rung in self.rungs])

    @property
    def means(self) -> PerGroup:
        return np.array([group.mean for group in self.groups])

    @cached_property
    def law(self) -> PowerLaw | None:
        return fit_law(self.flops, self.means) if len(self.rungs) >= FEWEST_SIZES else None

    def exponent_interval(self) -> Interval | None:
        assert self.law is not None
        slopes = self._slopes_of_the_fit()[-1]
        if (margin := margin_of_sum(self.groups, slopes)) is None:
            return None
        half = math.hypot(max(margin.seeds, self._misfit(slopes)), margin.text)
        return max(0.0, self.law.exponent - half), self.law.exponent + half

    def band(self, flops: Flops) -> Float[np.ndarray, " sizes"] | None:
        """Half of the width of the fitted curve's interval, on this very text."""
        halves = []
        for slopes in self._derivatives(flops) @ self._slopes_of_the_fit():
            if (margin := margin_of_sum(self.groups, slopes)) is None:
                return None
            halves.append(max(margin.seeds, self._misfit(slopes)))
        return np.array(halves)

    def _derivatives(self, flops: Flops) -> Float[np.ndarray, "sizes parameters"]:
        """Of the fitted loss, by the floor, the scale's logarithm and the exponent."""
        assert self.law is not None
        above = self.law(flops) - self.law.floor
        columns = [np.ones_like(above), above, -above * np.log(flops / self.flops[0])]
        return np.column_stack(columns if len(self.rungs) >= FEWEST_FOR_A_FLOOR else columns[1:])

    def _slopes_of_the_fit(self) -> Float[np.ndarray, "parameters groups"]:
        return np.linalg.pinv(self._derivatives(self.flops))

    def _misfit(self, slopes: PerGroup) -> float:
        """The margin by the sizes' scatter about the curve, since no such law is exactly true."""
        assert self.law is not None
        errors = self.means - self.law(self.flops)
        freedom = len(errors) - len(self._slopes_of_the_fit())
        return student(freedom) * math.sqrt(errors @ errors / freedom * (slopes @ slopes))


class Multiplier(NamedTuple):
    value: float
    interval: Interval | None
    losses: Interval  # the range in which it was measured


def compute_multiplier(ours: Ladder, reference: Ladder, tail: float = TAIL) -> Multiplier | None:
    """How many times the reference's compute our recipe needs for the same loss.

    Each size of one is set against the other's curve at that loss, and the ratios are averaged.
    The curves pass through the measured losses, and are never extended beyond them.
    """
    our_sizes, their_sizes = _within(ours, reference), _within(reference, ours)
    if not (our_sizes.any() or their_sizes.any()):
        return None

    def logarithm(means: PerGroup) -> float:
        our_means, their_means = np.split(means, [len(ours.rungs)])
        more = _excess(ours.flops[our_sizes], our_means[our_sizes], reference.flops, their_means)
        less = _excess(
            reference.flops[their_sizes], their_means[their_sizes], ours.flops, our_means
        )
        return float(np.mean([*more, *-less]))

    groups = [*ours.groups, *reference.groups]
    value = logarithm(np.array([group.mean for group in groups]))
    interval = None
    if margin := margin_of_sum(groups, slopes_of(logarithm, groups), tail):
        half = min(margin.total, 100)  # More could overflow, and says as little.
        interval = math.exp(value - half), math.exp(value + half)
    shared = [*ours.means[our_sizes], *reference.means[their_sizes]]
    return Multiplier(math.exp(value), interval, (float(min(shared)), float(max(shared))))


def _within(ladder: Ladder, curve: Ladder) -> np.ndarray:
    """Which of its sizes have a loss that the other's curve reaches."""
    is_reached = (curve.means.min() <= ladder.means) & (ladder.means <= curve.means.max())
    return np.asarray(is_reached & (len(curve.rungs) >= FEWEST_SIZES))


def _excess(
    flops: Flops, losses: PerGroup, curve_flops: Flops, curve_losses: PerGroup
) -> Float[np.ndarray, " sizes"]:
    """The logarithm of each size's compute over the curve's at the same loss."""
    if not len(flops):
        return flops
    order = np.argsort(curve_losses)
    needed = PchipInterpolator(curve_losses[order], np.log(curve_flops[order]))
    return np.asarray(np.log(flops) - needed(losses))
