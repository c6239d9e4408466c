"""A run's checkpoints as a series: their order, and which results are worth comparing."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from lm.evaluation.results import Result


class CurvePlace(NamedTuple):
    """Where a checkpoint lies on its run's curve."""

    run: str
    step: int


def place_of(result: Result) -> CurvePlace | None:
    if checkpoint := result.get("checkpoint"):
        return CurvePlace(checkpoint["run"], checkpoint["step"])
    return None


def series_of(results: Sequence[Result]) -> list[list[Result]]:
    """Each run's results in order of step, and each other model's, as they are first named."""
    groups: dict[tuple[bool, str], list[tuple[int, Result]]] = {}
    for result in results:
        place = place_of(result)
        name, step = place or (result["model"], 0)
        groups.setdefault((place is None, name), []).append((step, result))
    return [[r for _, r in sorted(group, key=lambda pair: pair[0])] for group in groups.values()]


def in_order(results: Sequence[Result]) -> list[Result]:
    return [result for series in series_of(results) for result in series]


def last_of_each(results: Sequence[Result]) -> list[Result]:
    """Of one task's results: each run's last checkpoint, and every other model."""
    return [series[-1] for series in series_of(results)]


def comparisons(results: Sequence[Result]) -> dict[str, list[str]]:
    """For one task: whom each model is compared with.

    All pairs of 30 checkpoints would be 435, and some 20 of those would differ by chance alone.
    So a checkpoint meets the one before it, and only a run's last meets its first and the others.
    """
    chosen: dict[str, list[str]] = {}
    finals: list[str] = []
    for series in series_of([result for result in results if "not_run" not in result]):
        names = [result["model"] for result in series]
        chosen[names[0]] = []
        for before, name in pairwise(names):
            chosen[name] = [before]
        if len(names) > 2:
            chosen[names[-1]].append(names[0])
        chosen[names[-1]] += finals
        finals.append(names[-1])
    return chosen
