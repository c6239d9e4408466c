"""From predictions to the entries of `results.json`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lm.evaluation.cache import code_fingerprint
from lm.evaluation.core.published import departures, published_figures
from lm.evaluation.intervals import NO_INTERVAL, Interval, listed
from lm.evaluation.measures import paired_interval
from lm.evaluation.overlap import Overlap
from lm.evaluation.results import (
    FORMAT_VERSION,
    CheckpointEntry,
    OverlapEntry,
    Result,
    ScoreSet,
    is_of_core,
    made_portable,
)
from lm.evaluation.task import Benchmark, Measures, Prediction
from lm.inference.engine import Engine
from lm.model.parameters import count_parameters

_PER_TOKEN = ("token_perplexity", "last_token_acc")  # not comparable between tokenizers


class ModelInfo(NamedTuple):
    """The model that a result is about."""

    name: str
    parameters: int
    vocab_size: int
    protocol: dict[str, Any]
    checkpoint: CheckpointEntry | None


def describe_model(
    name: str, source: str, engine: Engine, checkpoint: CheckpointEntry | None
) -> ModelInfo:
    protocol = {
        "model_source": source,
        "model_fingerprint": engine.fingerprint[:16],
        "tokenizer_fingerprint": engine.tokenizer.fingerprint[:16],
        "code_fingerprint": code_fingerprint(),
        "context": engine.context,
        "precision": str(engine.decoder.dtype),
    }
    return ModelInfo(name, count_parameters(engine.config), engine.vocab_size, protocol, checkpoint)


class Outcome(NamedTuple):
    """What it takes to compare a model with another on the same rows."""

    tokenizer: str
    examples: int
    measures: Measures


def not_run(model: ModelInfo, benchmark: Benchmark, reason: str) -> Result:
    result = _entry(model, benchmark, _scores({}, 0))
    result["not_run"] = reason
    return made_portable(result)


def summarise(
    model: ModelInfo,
    benchmark: Benchmark,
    measures: Measures,
    predictions: Sequence[Prediction],
    overlap: Overlap | None,
) -> Result:
    result = _entry(model, benchmark, _scores(measures, len(predictions)))
    result["shortened"] = dict(Counter(change for p in predictions for change in p["shortened"]))

    baselines = benchmark.task.baselines(predictions) if benchmark.options.baselines else {}
    result["baselines"] = {name: _scores(m, len(predictions)) for name, m in baselines.items()}

    by_source = defaultdict(list)
    for n, prediction in enumerate(predictions):
        if "source" in prediction:
            by_source[str(prediction["source"])].append(n)
    result["by_source"] = {name: _subset(measures, by_source[name]) for name in sorted(by_source)}

    if is_of_core(result):
        result["published"] = published_figures(result["task"])
        result["not_comparable"] = departures(result, model.vocab_size)

    result["versus"] = {}
    if overlap is not None:
        clean = [n for n, p in enumerate(predictions) if p["row"] not in overlap.rows]
        result["overlap"] = OverlapEntry(
            sources=list(overlap.sources),
            ngrams=overlap.ngrams,
            percent_found=100 * overlap.found / overlap.ngrams if overlap.ngrams else None,
            rows=sorted(overlap.rows),
            without=_subset(measures, clean),
        )
    return made_portable(result)


def difference(ours: Outcome, theirs: Outcome) -> ScoreSet:
    values, intervals = {}, {}
    for name, measure in ours.measures.items():
        if name in _PER_TOKEN and ours.tokenizer != theirs.tokenizer:
            continue
        values[name] = measure.value - theirs.measures[name].value
        if ours.examples > 1:
            intervals[name] = paired_interval(measure, theirs.measures[name])
    return _storable(ours.examples, values, intervals)


def _entry(model: ModelInfo, benchmark: Benchmark, scores: ScoreSet) -> Result:
    task = benchmark.task
    result: Result = {
        "format_version": FORMAT_VERSION,
        "model": model.name,
        "parameters": model.parameters,
        "task": task.name,
        "examples": scores["examples"],
        "metrics": scores["metrics"],
        "intervals": scores["intervals"],
        "protocol": benchmark.protocol | model.protocol,
    }
    if model.checkpoint:
        result["checkpoint"] = model.checkpoint
    if task.description:
        result["description"] = task.description
    if task.plugin_code:
        result["task_words"] = {"title": task.title, "dataset": task.dataset, "about": task.about}
    return result


def _scores(measures: Measures, examples: int) -> ScoreSet:
    values = {name: measure.value for name, measure in measures.items()}
    # Resampling one row would claim that the score is certain.
    intervals = {n: m.interval() for n, m in measures.items() if examples > 1 or m.is_percentage}
    return _storable(examples, values, intervals)


def _subset(measures: Measures, rows: Sequence[int]) -> ScoreSet:
    chosen = {name: m.take(rows) for name, m in measures.items() if m.is_defined_on(rows)}
    return _scores(chosen, len(rows))


def _storable(
    examples: int, values: Mapping[str, float], intervals: Mapping[str, Interval]
) -> ScoreSet:
    """JSON has no infinity, which a perplexity can reach."""
    return {
        "examples": examples,
        "metrics": {name: x if math.isfinite(x) else None for name, x in values.items()},
        "intervals": {name: listed(intervals.get(name, NO_INTERVAL)) for name in values},
    }
