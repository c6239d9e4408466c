"""`lm.score`: how well a model predicts some text, or answers some prompts."""

import os
from typing import Any

from lm.api import scoring_inputs as inputs
from lm.api.job import Sources, listed
from lm.api.label_scoring import score_labels
from lm.api.model import Model, find, start_engine, template_of
from lm.config.base import Precision
from lm.config.schema import Config, DataConfig
from lm.config.uses import check_use
from lm.data.readers.templates import Template
from lm.data.store.manifest import is_store, open_store
from lm.errors import UserError, log, suggest
from lm.files import full_path
from lm.inference.engine import Engine
from lm.inference.requests import GenerationRequest
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity
from lm.storage.models import StoredModel
from lm.storage.run import RunFolder
from lm.zeroshot import answers, likelihood

READING = (
    *("column", "template", "extract", "encoding", "split_on", "exclude", "skip_broken"),
    *("prompt", "answer", "pairs", "answers_only", "second_column", "label"),
)


def score(
    model: Model | str | os.PathLike[str],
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
    of each source. The result is what `lm score --json` prints.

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
    name, found = find(model)
    template = template_of(model, found)
    if found.config.labels and not generate:
        return score_labels(name, found, template, settings, limit, batch_size, precision, devices)
    if reading.get("label") and not generate:
        check_use(name, found.config, "classify")
    purpose = "" if generate else "give a whole text a probability, which a perplexity needs"
    check_use(name, found.config, "continue text", purpose)
    # An encoder reads pairs in its own way.
    settings["model.encoder_layers"] = found.config.encoder_layers
    if template and reading.get("answer") and not (reading.get("prompt") or reading.get("pairs")):
        settings["data.prompt"] = template.prompt
    scored = _read(Config().changed(settings, "the options").data, template, name, found, limit)
    if generate and not scored.has_examples:
        raise UserError("--generate needs examples. Give --prompt and --answer, or --pairs.")

    engine, measured = start_engine(found, precision, local_devices(devices)), {}
    with Activity("scoring", 0 if limit and not scored.examples else scored.bytes) as activity:
        for source, windows in scored.windows.items():
            measured[source] = likelihood.measure(engine, windows, batch_size, activity.advance)
    for note in scored.notes():
        log.info("%s", note)
    if empty := [source for source, each in measured.items() if not each.windows.count]:
        nothing = "There are no examples in" if scored.has_examples else "There is no text in"
        hint = " An encoder-decoder needs a table, or --pairs SOURCES TARGETS."
        hint *= bool(engine.config.encoder_layers)
        raise UserError(f"{nothing} {', '.join(empty)}.{hint}")
    protocol = {"scoring": scored.protocol, "context": engine.context, "limit": limit}
    result = {
        "model": name,
        **likelihood.summarise(list(measured.values()), scored.weights),
        "sources": [{"name": s} | likelihood.summarise([each]) for s, each in measured.items()],
        "protocol": protocol | {"precision": str(engine.decoder.dtype)},
    }
    result["protocol"]["documents_are"] = scored.unit
    if scored.has_examples:
        result["examples"] = sum(map(len, scored.examples))
    if generate:
        with Activity("generating", len(scored.examples)) as activity:
            how = beams or 1, max_tokens, batch_size, activity.advance
            judged = answers.generate_and_judge(engine, scored.examples, *how)
        result["intervals"] |= judged.pop("intervals")
        result["protocol"]["decoding"] = judged.pop("decoding")
        result |= judged
    return result


def _read(
    config: DataConfig,
    template: Template | None,
    name: str,
    found: StoredModel | Engine,
    limit: int | None,
) -> inputs.Scored:
    own = found.run if isinstance(found, StoredModel) else None
    how = found.tokenizer, found.config, limit
    if not config.names:
        if config != DataConfig(for_encoder=config.for_encoder):
            raise UserError("The reading options need a SOURCE to read.")
        if own is None:
            raise UserError(f"{name} is no run folder, so it has no validation set. Name a SOURCE.")
        return inputs.of_run(own, *how)
    for path in map(full_path, config.sources):  # These stand for what they hold out.
        store = open_store(path, verify=False) if is_store(path) else None
        if config.names[1:] and (RunFolder(path).exists() or (store and store.marks)):
            raise UserError(f"{path} stands for its validation set, and must be the only source.")
        if RunFolder(path).exists():
            return inputs.of_run(RunFolder(path), *how)
        if store and store.marks:
            return inputs.of_validation(open_store(path), Config(model=found.config), *how)
    config = inputs.with_template(config, template) if template else config
    if not config.has_examples:
        return inputs.of_text(config, *how)
    scored = inputs.of_examples(config, *how)
    if own and (seen := inputs.count_trained_on(own, scored.examples)):
        log.warning(
            "Warning: the run was trained on %s of these %s prompts. With no source, it is scored "
            "on those that it held out.",
            *(f"{count:,}" for count in (seen, len(scored.examples))),
        )
    return scored
