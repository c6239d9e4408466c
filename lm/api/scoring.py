"""`lm.score`: how well a model predicts some text, or answers some prompts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lm.api.model import AnyModel, handle_of
from lm.config.base import Precision
from lm.config.data import DataConfig, Sources, listed
from lm.config.kinds import check_use
from lm.config.portable import portable_names
from lm.config.schema import Config
from lm.data.formats.choosing import format_for
from lm.data.formats.records import RecordFormat
from lm.data.store.manifest import is_store, open_store
from lm.data.template import Template
from lm.errors import UserError, log, suggest
from lm.evaluation import answers, likelihood, seen
from lm.evaluation import scoring_inputs as inputs
from lm.evaluation.label_scoring import score_labels
from lm.files import full_path
from lm.inference.engine import Engine
from lm.inference.handle import ModelHandle
from lm.inference.requests import GenerationRequest
from lm.runs.folder import RunFolder
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer

READING = (
    *("column", "template", "extract", "encoding", "split_on", "exclude", "skip_broken"),
    *("prompt", "answer", "pairs", "answers_only", "ignore_columns", "second_column", "label"),
)


def score(
    model: AnyModel,
    sources: Sources | None = None,
    *,
    generate: bool = False,
    beams: int | None = None,
    max_tokens: int | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    precision: Precision = "auto",
    devices: int | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """The loss, perplexity and bits a byte on any SOURCEs, or with none, on a run's validation set.

    `reading` takes the options of `lm prepare`, such as `column`, or `prompt` and `answer`. With
    `generate`, the model's own answers are scored too. `limit` keeps the first documents or prompts
    of each source. The result is what `lm score --json` prints. Its figures are of what a run was
    not trained on, and those of the rest are under `seen`.

    A classifier gets its accuracy, F1 and Matthews' correlation, on a table's `column` and `label`.
    """
    counts = {"limit": limit, "batch-size": batch_size, "beams": beams, "max-tokens": max_tokens}
    for name, value in counts.items():
        if value is not None and value < 1:
            raise UserError(f"--{name} must be at least 1, not {value}.")
    if (beams or max_tokens) and not generate:
        raise UserError("--beams and --max-tokens need --generate.")
    GenerationRequest((0,), 1, beams=beams or 1)  # which refuses too many
    for name in reading.keys() - READING:
        raise TypeError(f"There is no option {name}. {suggest(name, READING)}")
    settings = {f"data.{name}": value for name, value in reading.items()}
    settings["data.sources"] = listed(sources or ())
    settings["data.pairs"] = listed(reading.get("pairs") or ()) or None
    found = handle_of(model)
    name, template, run = found.name, found.template, found.run
    if found.config.labels and not generate:
        return score_labels(
            name, found, template, run, settings, limit, batch_size, precision, devices
        )
    if reading.get("label") and not generate:
        check_use(name, found.config, "classify")
    purpose = "" if generate else "give a whole text a probability, which a perplexity needs"
    check_use(name, found.config, "continue text", purpose)
    if template and reading.get("answer") and not (reading.get("prompt") or reading.get("pairs")):
        settings["data.prompt"] = template.prompt
    config = Config().changed(settings, "the options").data
    scored = _read(config, template, name, found, run, limit)
    if generate and not scored.has_examples:
        raise UserError(
            "--generate needs examples. Give --prompt and --answer, --pairs or --answers-only."
        )

    trained = seen.trained_on(run, is_own_validation=not config.names)
    with TemporaryDirectory() as scratch:
        parts = _divide(scored, found.tokenizer, trained, Path(scratch))
        engine = found.start_engine(precision, local_devices(devices))
        with Activity("scoring", 0 if limit and not scored.examples else scored.bytes) as activity:
            measured = [_measure(engine, part, batch_size, activity) for part in parts]
    for note in scored.notes():
        log.info("%s", note)
    names = [*scored.windows, *scored.examples]
    if empty := [source for source in names if not any(source in each for each in measured)]:
        nothing = "There are no examples in" if scored.has_examples else "There is no text in"
        hint = " An encoder-decoder needs a table, or --pairs SOURCES TARGETS."
        raise UserError(
            f"{nothing} {', '.join(empty)}.{hint if found.config.encoder_layers else ''}"
        )

    protocol = {"scoring": scored.protocol, "context": engine.context, "limit": limit}
    protocol |= {"precision": str(engine.decoder.dtype), "documents_are": scored.unit}
    protocol["training_text"] = trained.protocol
    weights = dict(zip(names, scored.weights, strict=False))
    results = [_summarise(each, weights) for each in measured]
    for result, part in zip(results, parts, strict=True):
        groups = [group for each in part.examples.values() for group in each]
        if result and scored.has_examples:
            result["examples"] = sum(map(len, groups))
        if result and generate:
            with Activity("generating", len(groups)) as activity:
                how = beams or 1, max_tokens, batch_size, activity.advance
                judged = answers.generate_and_judge(engine, groups, *how)
            result["intervals"] |= judged.pop("intervals")
            protocol.setdefault("decoding", judged.pop("decoding"))
            protocol.setdefault("signatures", judged["signatures"])
            result |= judged
    return seen.result_of(name, results[0], results[1], protocol)


def _divide(
    scored: inputs.Scored, tokenizer: Tokenizer, trained: seen.Trained, scratch: Path
) -> list[inputs.Scored]:
    """What the model has not seen, and the rest."""
    if scored.has_examples:
        groups = seen.divide_examples(scored.examples, list, tokenizer, trained, scratch)
        return [replace(scored, examples=each) for each in groups]
    are_documents = scored.unit == "document"
    windows = seen.divide_windows(scored.windows, tokenizer, trained, scratch, are_documents)
    return [replace(scored, windows=each) for each in windows]


def _measure(
    engine: Engine, scored: inputs.Scored, batch_size: int | None, activity: Activity
) -> dict[str, likelihood.Likelihood]:
    """Of each source that has anything."""
    sources = dict(scored.windows)
    for name, groups in scored.examples.items():
        sources[name] = answers.answer_windows(groups, engine.tokenizer)
    measured = {
        name: likelihood.measure(engine, windows, batch_size, activity.advance)
        for name, windows in sources.items()
    }
    return {name: each for name, each in measured.items() if each.windows.count}


def _summarise(
    measured: Mapping[str, likelihood.Likelihood], weights: Mapping[str, float]
) -> dict[str, Any] | None:
    if not measured:
        return None
    own = [weights[name] for name in measured] if weights else []
    short = portable_names(measured)
    each = [
        {"name": short[name]} | likelihood.summarise([found]) for name, found in measured.items()
    ]
    return likelihood.summarise(list(measured.values()), own if any(own) else ()) | {
        "sources": each
    }


def _read(
    config: DataConfig,
    template: Template | None,
    name: str,
    found: ModelHandle,
    own: RunFolder | None,
    limit: int | None,
) -> inputs.Scored:
    how = found.tokenizer, found.config, limit
    if not config.names:
        if config != DataConfig():
            raise UserError("The reading options need a SOURCE to read.")
        if own is None:
            raise UserError(f"{name} is no run folder, so it has no validation set. Name a SOURCE.")
        return inputs.of_run(own, *how)
    for path in map(full_path, config.sources):  # These stand for what they hold out.
        store = open_store(path, verify=False) if is_store(path) else None
        if config.names[1:] and (RunFolder(path).exists() or (store and store.template)):
            raise UserError(f"{path} stands for its validation set, and must be the only source.")
        if RunFolder(path).exists():
            return inputs.of_run(RunFolder(path), *how)
        if store and store.template:
            return inputs.of_validation(open_store(path), Config(model=found.config), *how)
    if own and template:
        config = inputs.with_own_columns(config, own.config().data)
    seq2seq = found.config.encoder_layers > 0
    config = inputs.with_template(config, template, seq2seq) if template else config
    example_format = inputs.with_chats_as_turns(format_for(config, seq2seq), found.tokenizer)
    if isinstance(example_format, RecordFormat):
        return inputs.of_examples(example_format, *how)
    return inputs.of_text(example_format, *how)
