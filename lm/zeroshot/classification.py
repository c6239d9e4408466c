"""A classifier's scores, beside those of always answering the commonest label."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from lm.zeroshot.measures import Measure, Statistics, accuracy

Counts = Int[np.ndarray, " labels"]


def summarise(
    probabilities: Float[np.ndarray, "examples labels"],
    true: Int[np.ndarray, " examples"],
    labels: Sequence[str],
) -> dict[str, Any]:
    measures = _measures(true, probabilities.argmax(axis=1), len(labels))
    commonest = int(np.bincount(true).argmax())
    baseline = _measures(true, np.full_like(true, commonest), len(labels))
    return {
        "examples": len(true),
        **{name: measure.value for name, measure in measures.items()},
        "loss": float(-np.log(probabilities[range(len(true)), true].clip(1e-45)).mean()),
        "intervals": {name: list(measure.interval()) for name, measure in measures.items()},
        "commonest": {"label": labels[commonest]} | {n: m.value for n, m in baseline.items()},
    }


def describe_f1(labels: Sequence[str]) -> str:
    if labels[2:]:
        return "the mean over the labels that any row has or is given"
    return f"of the label {labels[1]}"


def f1(hits: Counts, true: Counts, said: Counts) -> float:
    """Of two labels, the second's, as GLUE has it. Of more, the mean over those that occur."""
    each = 2 * hits / np.maximum(1, true + said)
    return 100 * float(each[1] if len(each) == 2 else each[true + said > 0].mean())


def matthews(hits: Counts, true: Counts, said: Counts) -> float:
    """The correlation of what is said with what is true (Gorodkin 2004). A constant has none."""
    total = float(true.sum())
    spread = (total**2 - said @ said) * (total**2 - true @ true)
    return 100 * float((hits.sum() * total - true @ said) / np.sqrt(spread)) if spread else 0.0


def _measures(
    true: Int[np.ndarray, " examples"], said: Int[np.ndarray, " examples"], count: int
) -> dict[str, Measure]:
    def of(score: Callable[[Counts, Counts, Counts], float]) -> Measure:
        def reduce(rows: Statistics) -> float:
            first, second = rows.T
            sides = (first[first == second], first, second)
            return score(*(np.bincount(side, minlength=count) for side in sides))

        return Measure(np.column_stack([true, said]), reduce, is_percentage=score is f1)

    return {"accuracy": accuracy((true == said).tolist()), "f1": of(f1), "matthews": of(matthews)}
