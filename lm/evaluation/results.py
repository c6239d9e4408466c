"""From predictions to the entries of `results.json`."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, TypedDict

from lm.config.portable import portable, portable_names
from lm.evaluation.cache import code_fingerprint
from lm.evaluation.datasets import Benchmark
from lm.evaluation.intervals import Interval
from lm.evaluation.measures import paired_interval
from lm.evaluation.overlap import Overlap
from lm.evaluation.task import Measures, Prediction
from lm.inference.engine import Engine
from lm.model.parameters import count_parameters

FORMAT_VERSION = 1
Result = dict[str, Any]
SUPERVISED = "supervised"  # the setting of a model that was trained on the task

_PER_TOKEN = ("token_perplexity", "last_token_acc")  # not comparable between tokenizers


class Checkpoint(TypedDict):
    run: str  # its name in the results
    step: int
    run_id: str | None


class ModelInfo(NamedTuple):
    """The model that a result is about."""

    name: str
    parameters: int
    protocol: dict[str, Any]
    checkpoint: Checkpoint | None


def describe_model(
    name: str, source: str, engine: Engine, checkpoint: Checkpoint | None
) -> ModelInfo:
    protocol = {
        "model_source": source,
        "model_fingerprint": engine.fingerprint[:16],
        "tokenizer_fingerprint": engine.tokenizer.fingerprint[:16],
        "code_fingerprint": code_fingerprint(),
        "context": engine.context,
        "precision": str(engine.decoder.dtype),
    }
    return ModelInfo(name, count_parameters(engine.config), protocol, checkpoint)


class Outcome(NamedTuple):
    """What it takes to compare a model with another on the same rows."""

    tokenizer: str
    examples: int
    measures: Measures


def shown(results: Sequence[Result]) -> list[Result]:
    """Those that can stand side by side in a table or a figure."""
    return [result for result in results if "set_aside" not in result]


def is_supervised(result: Result) -> bool:
    return bool(result["protocol"]["setting"] == SUPERVISED)


def not_run(model_info: ModelInfo, benchmark: Benchmark, reason: str) -> Result:
    return made_portable(_entry(model_info, benchmark, _scores({}, 0))) | {"not_run": reason}


def summarise(
    model_info: ModelInfo,
    benchmark: Benchmark,
    measures: Measures,
    predictions: Sequence[Prediction],
    overlap: Overlap | None,
) -> Result:
    result = _entry(model_info, benchmark, _scores(measures, len(predictions)))
    result["shortened"] = dict(Counter(change for p in predictions for change in p["shortened"]))

    baselines = benchmark.task.baselines(predictions) if benchmark.options.baselines else {}
    result["baselines"] = {name: _scores(m, len(predictions)) for name, m in baselines.items()}

    by_source = defaultdict(list)
    for n, prediction in enumerate(predictions):
        if "source" in prediction:
            by_source[prediction["source"]].append(n)
    result["by_source"] = {name: _subset(measures, by_source[name]) for name in sorted(by_source)}

    result["versus"] = {}
    if overlap is not None:
        clean = [n for n, p in enumerate(predictions) if p["row"] not in overlap.rows]
        result["overlap"] = {
            "sources": list(overlap.sources),
            "ngrams": overlap.ngrams,
            "percent_found": 100 * overlap.found / overlap.ngrams if overlap.ngrams else None,
            "rows": sorted(overlap.rows),
            "without": _subset(measures, clean),
        }
    return made_portable(result)


def made_portable(result: Result) -> Result:
    """Results get passed on. Fingerprints identify their model and data, so paths can go."""
    protocol = dict(result["protocol"])
    in_tasks_folder = PurePath(protocol["data"]).parent.name == result["task"]
    protocol["data"] = portable(protocol["data"], folders=1 if in_tasks_folder else 0)
    if isinstance(source := protocol.get("model_source"), str):
        protocol["model_source"] = portable(source)
    if not (overlap := result.get("overlap")):
        return result | {"protocol": protocol}
    sources = list(portable_names(map(str, overlap.get("sources", ()))).values())
    return result | {"protocol": protocol, "overlap": overlap | {"sources": sources}}


def _entry(model_info: ModelInfo, benchmark: Benchmark, scores: Mapping[str, Any]) -> Result:
    return {
        "format_version": FORMAT_VERSION,
        "model": model_info.name,
        "parameters": model_info.parameters,
        **({"checkpoint": model_info.checkpoint} if model_info.checkpoint else {}),
        "task": benchmark.task.name,
        **({"description": benchmark.task.description} if benchmark.task.description else {}),
        **scores,
        "protocol": benchmark.protocol | model_info.protocol,
    }


def _scores(measures: Measures, examples: int) -> dict[str, Any]:
    values = {name: measure.value for name, measure in measures.items()}
    # Resampling one row would claim that the score is certain.
    intervals = {n: m.interval() for n, m in measures.items() if examples > 1 or m.is_percentage}
    return _storable(examples, values, intervals)


def _subset(measures: Measures, rows: Collection[int]) -> dict[str, Any]:
    chosen = {name: measure.take(list(rows)) for name, measure in measures.items()} if rows else {}
    return _scores(chosen, len(rows))


def difference(ours: Outcome, theirs: Outcome) -> dict[str, Any]:
    same_tokens, examples = ours.tokenizer == theirs.tokenizer, ours.examples
    pairs = {
        name: (measure, theirs.measures[name])
        for name, measure in ours.measures.items()
        if same_tokens or name not in _PER_TOKEN
    }
    values = {name: a.value - b.value for name, (a, b) in pairs.items()}
    intervals = {name: paired_interval(*pair) for name, pair in pairs.items() if examples > 1}
    return _storable(examples, values, intervals)


def _storable(
    examples: int, values: Mapping[str, float], intervals: Mapping[str, Interval]
) -> dict[str, Any]:
    """JSON has no infinity, which a perplexity can reach."""
    finite = {name: list(pair) for name, pair in intervals.items() if all(map(math.isfinite, pair))}
    return {
        "examples": examples,
        "metrics": {name: x if math.isfinite(x) else None for name, x in values.items()},
        "intervals": {name: finite.get(name) for name in values},
    }
