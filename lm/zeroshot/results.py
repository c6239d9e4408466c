"""From predictions to the entries of `results.json`."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lm.zeroshot.datasets import Benchmark
from lm.zeroshot.measures import Interval, paired_interval
from lm.zeroshot.overlap import Overlap
from lm.zeroshot.task import Measures, Prediction

FORMAT_VERSION = 1
Result = dict[str, Any]

_PER_TOKEN = ("token_perplexity", "last_token_acc")  # not comparable between tokenizers


@dataclass(frozen=True)
class Subject:
    """The model that a result is about."""

    name: str
    source: str
    parameters: int
    context: int
    precision: str
    fingerprint: str
    tokenizer: str


@dataclass(frozen=True)
class Outcome:
    subject: Subject
    benchmark: Benchmark
    measures: Measures


def not_run(subject: Subject, benchmark: Benchmark, reason: str) -> Result:
    return _entry(subject, benchmark, _scores({}, 0)) | {"not_run": reason}


def summarise(
    outcome: Outcome,
    predictions: Sequence[Prediction],
    earlier: Sequence[Outcome],
    overlap: Overlap | None,
) -> Result:
    """`earlier` holds other models' outcomes on the same rows, to compare with."""
    benchmark, measures = outcome.benchmark, outcome.measures
    result = _entry(outcome.subject, benchmark, _scores(measures, len(predictions)))
    result["shortened"] = dict(Counter(change for p in predictions for change in p["shortened"]))

    baselines = benchmark.task.baselines(predictions) if benchmark.options.baselines else {}
    result["baselines"] = {name: _scores(m, len(predictions)) for name, m in baselines.items()}

    by_source = defaultdict(list)
    for n, prediction in enumerate(predictions):
        if "source" in prediction:
            by_source[prediction["source"]].append(n)
    result["by_source"] = {name: _subset(measures, by_source[name]) for name in sorted(by_source)}

    result["versus"] = {other.subject.name: _difference(outcome, other) for other in earlier}
    if overlap is not None:
        clean = [n for n, p in enumerate(predictions) if p["row"] not in overlap.rows]
        result["overlap"] = {
            "sources": list(overlap.sources),
            "ngrams": overlap.ngrams,
            "percent_found": 100 * overlap.found / overlap.ngrams if overlap.ngrams else None,
            "rows": sorted(overlap.rows),
            "without": _subset(measures, clean),
        }
    return result


def _entry(subject: Subject, benchmark: Benchmark, scores: Mapping[str, Any]) -> Result:
    about_model = {
        "model_source": subject.source,
        "model_fingerprint": subject.fingerprint[:16],
        "context": subject.context,
        "precision": subject.precision,
    }
    return {
        "format_version": FORMAT_VERSION,
        "model": subject.name,
        "parameters": subject.parameters,
        "task": benchmark.task.name,
        **scores,
        "protocol": benchmark.protocol | about_model,
    }


def _scores(measures: Measures, examples: int) -> dict[str, Any]:
    return {
        "examples": examples,
        "metrics": {name: _number(measure.value) for name, measure in measures.items()},
        "intervals": {
            # Resampling one row would claim that the score is certain.
            name: _pair(measure.interval()) if examples > 1 or measure.is_percentage else None
            for name, measure in measures.items()
        },
    }


def _subset(measures: Measures, rows: Collection[int]) -> dict[str, Any]:
    chosen = {name: measure.take(list(rows)) for name, measure in measures.items()} if rows else {}
    return _scores(chosen, len(rows))


def _difference(ours: Outcome, theirs: Outcome) -> dict[str, Any]:
    same_tokens = ours.subject.tokenizer == theirs.subject.tokenizer
    examples = len(ours.benchmark.cases)
    pairs = {
        name: (measure, theirs.measures[name])
        for name, measure in ours.measures.items()
        if same_tokens or name not in _PER_TOKEN
    }
    return {
        "examples": examples,
        "metrics": {name: _number(a.value - b.value) for name, (a, b) in pairs.items()},
        "intervals": {
            name: _pair(paired_interval(*pair)) if examples > 1 else None
            for name, pair in pairs.items()
        },
    }


def _number(value: float) -> float | None:
    """JSON has no infinity, which a perplexity can reach."""
    return value if math.isfinite(value) else None


def _pair(interval: Interval) -> list[float] | None:
    return list(interval) if all(map(math.isfinite, interval)) else None
