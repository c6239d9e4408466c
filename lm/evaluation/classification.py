"""A classifier's scores, beside those of always answering the commonest label."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from lm.evaluation import intervals
from lm.evaluation.figures import Figures
from lm.evaluation.intervals import NO_INTERVAL, Interval, Scores, Statistic, Totals

LabelIds = Int[np.ndarray, " examples"]
_LEAST_PROBABILITY = 1e-45  # float32's, so that a loss stays finite
FEWEST_FOR_MATTHEWS = 10
FEWEST_OF_EACH_LABEL = 10  # for a mean over labels, in which the rarest counts like any other


def summarise(
    probabilities: Float[np.ndarray, "examples labels"], true: LabelIds, labels: Sequence[str]
) -> Figures:
    said = probabilities.argmax(axis=1)
    count = len(labels)
    scores = _scores(true, said, count)
    commonest = int(np.bincount(true).argmax())
    of_true = probabilities[range(len(true)), true].clip(_LEAST_PROBABILITY)
    return Figures(
        examples=len(true),
        accuracy=scores["accuracy"],
        f1=scores["f1"],
        matthews=scores["matthews"],
        loss=float(-np.log(of_true).mean()),
        intervals={name: intervals.listed(i) for name, i in _intervals(true, said, count).items()},
        commonest={
            "label": labels[commonest],
            **_scores(true, np.full_like(true, commonest), count),
        },
    )


def describe_f1(labels: Sequence[str]) -> str:
    if len(labels) > 2:
        return "the mean over the labels that any row has or is given"
    return f"of the label {labels[1]}"


def f1(totals: Totals) -> Scores:
    """Of two labels, the second's, as GLUE has it. Of more, the mean over those that occur."""
    hits, true, said = np.split(totals, 3, axis=-1)
    occurs = true + said > 0
    each = 200 * hits / np.where(occurs, true + said, 1)
    return np.asarray(each[..., 1] if each.shape[-1] == 2 else each.sum(-1) / occurs.sum(-1))


def matthews(totals: Totals) -> Scores:
    """The correlation of what is said with what is true (Gorodkin 2004). A constant has none."""
    hits, true, said = np.split(totals, 3, axis=-1)
    total = true.sum(-1)
    spread = (total**2 - (true**2).sum(-1)) * (said.sum(-1) ** 2 - (said**2).sum(-1))
    covariance = hits.sum(-1) * total - (true * said).sum(-1)
    return np.asarray(100 * covariance / np.sqrt(np.where(spread > 0, spread, np.inf)))


def _tallies(true: LabelIds, said: LabelIds, count: int) -> Any:
    """A sparse row an example: for each label, whether it is a hit, is true, and is said."""
    values = np.column_stack([true == said, np.ones((len(true), 2))])
    columns = np.column_stack([true, count + true, 2 * count + said])
    starts = 3 * np.arange(len(true) + 1)
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(true), 3 * count))


def _scores(true: LabelIds, said: LabelIds, count: int) -> dict[str, float]:
    sides = (true[true == said], true, said)
    totals = np.concatenate([np.bincount(side, minlength=count) for side in sides]).astype(float)
    return {
        "accuracy": 100 * float((true == said).mean()),
        "f1": float(f1(totals)),
        "matthews": float(matthews(totals)),
    }


def _intervals(true: LabelIds, said: LabelIds, count: int) -> dict[str, Interval]:
    cells, repeats = np.unique(true.astype(int) * count + said, return_counts=True)
    rows = _tallies(cells // count, cells % count, count)
    of_each = np.bincount(true, minlength=count)
    # One more row moves a score most if its labels are the rarest, or one is the commonest.
    order = np.argsort(of_each + np.bincount(said, minlength=count))
    pairs = np.array(list(product({*order[:2], order[-1]}, repeat=2)))
    extremes = _tallies(pairs[:, 0], pairs[:, 1], count).toarray()

    scores = _scores(true, said, count)

    def around(score: Statistic, value: float, least: float) -> Interval:
        low, high = intervals.bounded_bootstrap(rows, repeats, extremes, score)
        return max(least, min(low, value)), min(100.0, max(high, value))

    has_f1 = count == 2 or of_each.min() >= FEWEST_OF_EACH_LABEL
    has_matthews = len(true) >= FEWEST_FOR_MATTHEWS and of_each.max() < len(true)
    return {
        "accuracy": intervals.clopper_pearson(int((true == said).sum()), len(true)),
        "f1": around(f1, scores["f1"], 0.0) if has_f1 else NO_INTERVAL,
        "matthews": around(matthews, scores["matthews"], -100.0) if has_matthews else NO_INTERVAL,
    }
