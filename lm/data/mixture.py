"""Several datasets as one, in given proportions. Each goes through its own epochs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from lm.data.datasets import Dataset
from lm.errors import UserError, some
from lm.files import digest


@dataclass(frozen=True)
class Mixture:
    datasets: Sequence[Dataset]
    weights: Sequence[float]
    drawn_before: Sequence[int] = ()  # from each, by a branch's parent

    @property
    def fingerprint(self) -> str:
        return digest([[dataset.fingerprint for dataset in self.datasets], self._quotas])

    def locate(self, draw: int) -> tuple[int, int]:
        """The dataset that a draw is from, and how many of its examples were drawn before."""
        before, after = self.counts(draw), self.counts(draw + 1)
        return next((n, count) for n, count in enumerate(before) if after[n] > count)

    def counts(self, draws: int) -> list[int]:
        return count_draws(self._quotas, draws, self.drawn_before)

    @cached_property
    def _quotas(self) -> list[int]:
        return quotas(self.weights)


def quotas(weights: Sequence[float]) -> list[int]:
    """Whole numbers in the same proportions, since floats would drift in a long run."""
    exact = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in exact))
    return [int(fraction * scale) for fraction in exact]


def shares(weights: Sequence[float]) -> list[float]:
    """The same proportions, adding up to 1. The weights' own sum may be too large for a float."""
    whole = quotas(weights)
    return [quota / (sum(whole) or 1) for quota in whole]


def count_draws(quotas: Sequence[int], draws: int, before: Sequence[int] = ()) -> list[int]:
    """How many of the first draws each dataset gets.

    The first takes its share, rounded, the second its share of the rest, and so on. Nothing is
    random, so every batch has the proportions, and step n needs no count of the steps before it.
    """
    counts = []
    left = sum(quotas)
    for quota, earlier in zip(quotas, before or [0] * len(quotas), strict=True):
        taken = (draws * quota + left // 2) // left if quota else 0
        counts.append(earlier + taken)
        draws -= taken
        left -= quota
    return counts


def check_weights(weights: Sequence[float], names: Sequence[str]) -> None:
    if weights and len(weights) != len(names):
        raise UserError(
            f"data.weights has {some(len(weights), 'number')} for {some(len(names), 'source')} "
            f"({', '.join(names):.300}). Give one for each, in that order."
        )
