"""`layers.jsonl`: the sizes that `log.layers` records, in a row for each step.

It is a file of its own, so that the many readers of the metrics need not parse it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int

from lm.errors import log, some
from lm.runs.metrics import read_metrics

T = TypeVar("T")
FIGURES = ("activation", "gradient", "update")
# By figure, and then by the kind of layer in the order of the forward pass: a size for each depth.
StepSizes = Mapping[str, Mapping[str, Sequence[float]]]


class LayerHistory(NamedTuple):
    """What was not finite is NaN."""

    layers: list[str]
    steps: Int[np.ndarray, " steps"]
    loss: Float[np.ndarray, " steps"]
    sizes: Float[np.ndarray, "steps figures layers"]


def layer_row(step: int, loss: float, sizes: StepSizes) -> dict[str, Any]:
    """Three digits show any spike, in a third of the room."""

    def rounded(size: float) -> float | None:
        return float(f"{size:.3g}") if math.isfinite(size) else None

    return {"step": step, "loss": loss} | {
        figure: {kind: list(map(rounded, each)) for kind, each in sizes[figure].items()}
        for figure in FIGURES
    }


def by_layer(by_kind: Mapping[str, Sequence[T]]) -> Iterator[tuple[str, T]]:
    """In the order of the forward pass, with names such as "blocks.3.attention"."""
    for _, group in groupby(by_kind, lambda kind: kind.partition("*")[0]):
        kinds = list(group)
        for depth, values in enumerate(zip(*(by_kind[kind] for kind in kinds), strict=True)):
            for kind, value in zip(kinds, values, strict=True):
                yield kind.replace("*", str(depth)), value


def read_layer_history(path: Path) -> LayerHistory | None:
    """Also of a run that is still going. It is None if no step was logged."""
    layers: list[str] = []
    rows: dict[int, tuple[float | None, np.ndarray]] = {}
    bad = 0
    for row in read_metrics(path):
        try:
            if not rows:
                layers, kinds, order = _arrangement(row[FIGURES[0]])
            flat = [list(chain(*(row[figure][kind] for kind in kinds))) for figure in FIGURES]
            sizes = np.array(flat, np.float32).reshape(len(FIGURES), len(layers))
            rows[row["step"]] = row["loss"], sizes[:, order]
        except (KeyError, TypeError, ValueError):
            bad += 1
    if bad:
        log.warning("Warning: %s has %s with no sizes that fit, left out.", path, some(bad, "row"))
    if not rows:
        return None
    steps = sorted(rows)
    loss = np.array([rows[step][0] for step in steps], float)
    return LayerHistory(layers, np.array(steps), loss, np.stack([rows[step][1] for step in steps]))


def _arrangement(by_kind: Mapping[str, Sequence[Any]]) -> tuple[list[str], list[str], list[int]]:
    """The layers, their kinds, and each layer's place when the kinds' lists are put end to end."""
    places, start = {}, 0
    for kind in by_kind:
        places[kind] = range(start, start := start + len(by_kind[kind]))
    named = dict(by_layer(places))
    return list(named), list(by_kind), list(named.values())
