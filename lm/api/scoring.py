"""`lm.score`: how well a model predicts some text."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np

from lm.api.job import Sources, listed
from lm.api.model import Model, find, start_engine
from lm.config.schema import Config, DataConfig, Precision
from lm.data.corpus import ValidationSet, datasets_of
from lm.data.prepare import prepare_corpus
from lm.data.sources.inputs import Inputs
from lm.data.store.summary import Tally
from lm.data.texts import all_text
from lm.errors import UserError, log, suggest
from lm.inference.requests import ScoreRequest
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity
from lm.storage.run import RunFolder
from lm.tokenizer.base import Tokenizer
from lm.training.setup import resume
from lm.zeroshot import likelihood
from lm.zeroshot.likelihood import Window

READING = ("column", "template", "extract", "encoding", "split_on", "exclude", "skip_broken")


@dataclass(frozen=True)
class _Scored:
    windows: Mapping[str, Iterator[Window]]  # by source
    protocol: str
    bytes: float  # roughly, for the progress bar
    weights: Sequence[float] = ()
    notes: Callable[[], list[str]] = list


def score(
    model: Model | str | os.PathLike[str],
    sources: Sources | None = None,
    *,
    limit: int | None = None,
    batch_size: int | None = None,
    precision: Precision = "auto",
    devices: int | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """The loss, perplexity and bits a byte on any SOURCEs, or with none, on a run's validation set.

    `reading` takes the options of `lm prepare`, such as `column` and `split_on`. `limit` keeps the
    first documents of each source. The result is what `lm score --json` prints.
    """
    for name, value in (("limit", limit), ("batch-size", batch_size)):
        if value is not None and value < 1:
            raise UserError(f"--{name} must be at least 1, not {value}.")
    for name in reading.keys() - READING:
        raise TypeError(f"There is no option {name}. {suggest(name, READING)}")
    settings = {f"data.{name}": value for name, value in reading.items()}
    config = (
        Config().changed(settings | {"data.sources": listed(sources or ())}, "the options").data
    )
    name, found = find(model)
    if config.sources:
        scored = _of_text(config, found.tokenizer, found.config.context, limit)
    elif config != DataConfig():
        raise UserError("The reading options need a SOURCE to read.")
    elif run := getattr(found, "run", None):
        scored = _of_validation(run, limit)
    else:
        raise UserError(f"{name} is no run folder, so it has no validation set. Name some text.")

    engine, measured = start_engine(found, precision, local_devices(devices)), {}
    with Activity("scoring", 0 if limit else scored.bytes) as activity:
        for source, windows in scored.windows.items():
            measured[source] = likelihood.measure(engine, windows, batch_size, activity.advance)
    for note in scored.notes():
        log.info("%s", note)
    if empty := [source for source, each in measured.items() if not each.windows.count]:
        raise UserError(f"There is no text in {', '.join(empty)}.")
    protocol = {"scoring": scored.protocol, "context": engine.context, "limit": limit}
    return {
        "model": name,
        **likelihood.summarise(list(measured.values()), scored.weights),
        "sources": [{"name": s} | likelihood.summarise([each]) for s, each in measured.items()],
        "protocol": protocol | {"precision": str(engine.decoder.dtype)},
    }


def _of_text(config: DataConfig, tokenizer: Tokenizer, context: int, limit: int | None) -> _Scored:
    tally = Tally(config.skip_broken)
    inputs = {name: Inputs([name], config, tally) for name in config.sources}

    def windows(source: Inputs) -> Iterator[Window]:
        for pieces in islice(all_text(source, config, tally, tokenizer), limit):
            yield from likelihood.document_windows(pieces, tokenizer, context)

    def notes() -> list[str]:
        tally.summary.warnings = tally.summary.unused_options(config)
        return tally.summary.notes()

    return _Scored(
        {name: windows(source) for name, source in inputs.items()},
        "each document from end-of-text, and each token once, in windows of the context",
        sum(source.text_bytes for source in inputs.values()),
        notes=notes,
    )


def _of_validation(run: RunFolder, limit: int | None) -> _Scored:
    config, record, tokenizer = run.config(), run.record(), run.tokenizer()
    if (store := resume.stored_corpus(record.corpus)) is None:
        try:
            store = prepare_corpus(config.data, tokenizer=tokenizer)
            if not store.is_known_as(record.corpus.get("fingerprint")):
                raise UserError(f"{', '.join(config.data.sources)} has changed.")
        except UserError as error:
            raise UserError(
                f"The tokens of {run.path} are gone, and cannot be made again: {error} Name some "
                "text to score."
            ) from None
    sets = datasets_of(resume.with_known_names(store, record.corpus), config).validation

    def windows(each: ValidationSet) -> Iterator[Window]:
        for n in range(min(len(each.dataset), limit or len(each.dataset))):
            tokens = each.dataset[n]["tokens"]
            opens = (tokens[1:-1] == tokenizer.end_of_text) & config.train.isolate_documents
            cuts = [0, *(np.flatnonzero(opens) + 1).tolist(), len(tokens) - 1]
            for start, end in pairwise(cuts):
                request = ScoreRequest(tuple(tokens[start : end + 1].tolist()), end - start)
                size = int(tokenizer.byte_lengths[tokens[start + 1 : end + 1]].sum())
                yield Window(request, size, ends_document=end == cuts[-1])

    return _Scored(
        {each.name: windows(each) for each in sets},
        "the run's validation set, in its training windows, each of which counts as a document"
        + "; sources weighted by data.weights" * bool(config.data.weights),
        sum(each.tokens for each in sets) * float(tokenizer.byte_lengths.mean()),
        [each.weight for each in sets],
    )
