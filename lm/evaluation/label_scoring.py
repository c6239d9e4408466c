"""`lm.score` for a classifier: which labelled texts it reads, and what it gives back."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lm.config.base import Precision
from lm.config.data import DataConfig
from lm.config.portable import portable_names
from lm.config.schema import Config
from lm.data.formats.label_encoder import labelled_record
from lm.data.formats.label_rows import class_numbers
from lm.data.formats.labels import Labels
from lm.data.inputs import Inputs
from lm.data.names import label
from lm.data.template import Template
from lm.data.token_records import Records, TokenRecord
from lm.errors import UserError, log
from lm.evaluation import classification, seen
from lm.inference.classifying import Labeller, probabilities_of
from lm.inference.engine import Engine
from lm.inference.handle import ModelHandle
from lm.ingest.sources.unused import check_exclude
from lm.ingest.summary import Tally
from lm.runs.folder import RunFolder
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity
from lm.tokenizer.base import Ids
from lm.training.setup.lineage import tokens_of

Item = tuple[list[Ids], int]  # the texts' ids, and the number of their label in the model


def score_labels(
    name: str,
    found: ModelHandle,
    template: Template | None,
    run: RunFolder | None,
    settings: Mapping[str, Any],
    limit: int | None,
    batch_size: int | None,
    precision: Precision,
    devices: int | None,
) -> dict[str, Any]:
    given = {key: value for key, value in settings.items() if value and key.startswith("data.")}
    if given.keys() & {"data.sources", "data.pairs"}:
        config = _with_columns(name, template, given)
        Labeller(found).check_sides(len(Labels(config).text_columns), "--second-column")
        sources, what = _of_tables(config, found, limit), "each row's likeliest label"
    elif given:
        raise UserError("The reading options need a SOURCE to read.")
    else:
        sources, what = _of_run(name, found, run, limit), "the validation set's likeliest labels"
    trained = seen.trained_on(run, is_own_validation=not given)

    def records(item: Item) -> list[TokenRecord]:
        return [labelled_record(item[0], 0, found.tokenizer)]  # A text is seen under any label.

    with TemporaryDirectory() as scratch:
        parts = seen.divide_examples(
            sources, records, found.tokenizer, trained, Path(scratch), "labels"
        )
    engine, labels = found.start_engine(precision, local_devices(devices)), found.config.labels
    protocol = {"scoring": what, "f1": classification.describe_f1(labels), "limit": limit}
    protocol |= {"context": engine.config.longest_text, "precision": str(engine.decoder.dtype)}
    protocol["training_text"] = trained.protocol
    unseen, rest = (_scores(engine, part, batch_size) for part in parts)
    return seen.result_of(name, unseen, rest, protocol)


def _scores(
    engine: Engine, sources: Mapping[str, list[Item]], batch_size: int | None
) -> dict[str, Any] | None:
    if not sources:
        return None
    labels = engine.config.labels
    texts, truth = zip(*(item for items in sources.values() for item in items), strict=True)
    probabilities, true = probabilities_of(engine, texts, batch_size), np.array(truth)
    scores = classification.summarise(probabilities, true, labels)
    ends = np.cumsum([len(items) for items in sources.values()])[:-1]
    parts = zip(sources, np.split(probabilities, ends), np.split(true, ends), strict=True)
    short = portable_names(sources)
    each = [
        {"name": short[source]} | (classification.summarise(p, t, labels) if ends.size else scores)
        for source, p, t in parts
    ]
    return scores | {"sources": each}


def _with_columns(name: str, template: Template | None, given: dict[str, Any]) -> DataConfig:
    """A run reads tables as it did in training, unless the options say otherwise."""
    if template:
        columns = dict(zip(("data.column", "data.second_column"), template.texts, strict=False))
        given = columns | {"data.label": template.label} | given
    if not given.keys() >= {"data.column", "data.label"}:
        raise UserError(f"{name} is a classifier. Name the table's --column and --label.")
    return Config().changed(given, "the options").data


def _of_tables(config: DataConfig, found: ModelHandle, limit: int | None) -> dict[str, list[Item]]:
    tally, labels = Tally(config.skip_broken), found.config.labels
    wanted = Labels(config, labels)
    inputs = {name: Inputs([name], wanted, tally) for name in config.sources}
    check_exclude(config, [text for each in inputs.values() for text in each.text], tally.summary)

    def items(name: str) -> Iterator[Item]:
        for source in inputs[name].sources:
            for _, [record] in wanted.read_records(source, tally, found.tokenizer):
                texts, number = record.labelled(is_pair=bool(config.second_column))
                yield list[Ids](texts), number

    sources = {}
    with Activity("reading the examples"):
        for name in config.sources:
            sources[label(name)] = list(islice(items(name), limit))
            if not sources[label(name)]:
                alone = Labels(config.model_copy(update={"sources": [name]}))
                raise alone.nothing_in(tally.summary.notes())
    tally.check_little_is_lost()
    for note in tally.summary.notes():
        log.info("%s", note)
    return sources


def _of_run(
    name: str, found: ModelHandle, run: RunFolder | None, limit: int | None
) -> dict[str, list[Item]]:
    if run is None:
        raise UserError(f"{name} is no run folder, so it has no validation set. Name a SOURCE.")
    store, sources = tokens_of(run), {}
    is_pair = bool(store.template and store.template.texts[1:])
    numbers = class_numbers(store.labels, found.config.labels)
    for source in store.by_source():
        if source.validation:
            records = Records(source.validation, source.validation_marks)
            read = (records.record(n).labelled(is_pair) for n in range(len(records.counts))[:limit])
            sources[source.name] = [(list[Ids](texts), numbers[n]) for texts, n in read]
    return sources
