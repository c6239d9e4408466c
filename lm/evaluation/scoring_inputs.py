"""What `lm.score` reads: text, examples, or a run's validation set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise

import numpy as np

from lm.config.data import DataConfig
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.data.corpus import ValidationSet
from lm.data.formats.answers import Answers
from lm.data.formats.base import ExampleFormat
from lm.data.formats.choosing import format_for, format_of_store
from lm.data.formats.records import RecordFormat
from lm.data.inputs import Inputs
from lm.data.names import label
from lm.data.packing import MOST_TOO_LONG, Packed
from lm.data.sniffing import holds_examples
from lm.data.store.manifest import Store
from lm.data.template import Template
from lm.data.texts import all_text
from lm.data.token_files import check_character_ids
from lm.data.token_records import TokenRecord
from lm.errors import UserError, log
from lm.evaluation import answers, likelihood
from lm.evaluation.likelihood import Window
from lm.inference.requests import ScoreRequest
from lm.ingest.readers.templates import FIELD
from lm.ingest.sources.base import documents
from lm.ingest.sources.unused import check_exclude
from lm.ingest.summary import Tally
from lm.runs.folder import RunFolder
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer
from lm.training.setup.lineage import tokens_of

_ANSWERS = "each answer and its end token, after its prompt"


Groups = Sequence[Sequence[TokenRecord]]  # of the examples that have one prompt


@dataclass(frozen=True)
class Scored:
    """It has either windows or examples, by source."""

    protocol: str
    bytes: float  # roughly, for the progress bar
    windows: Mapping[str, Iterator[Window]] = field(default_factory=dict)
    examples: Mapping[str, Groups] = field(default_factory=dict)
    weights: Sequence[float] = ()
    notes: Callable[[], list[str]] = list
    unit: str = "document"  # what the result's `documents` counts

    @property
    def has_examples(self) -> bool:
        return self.unit == "prompt"


def with_template(config: DataConfig, template: Template, seq2seq: bool) -> DataConfig:
    """A tuned run reads tables as it did in training, unless the options say otherwise."""
    if config.prompt or config.column or config.template or config.split_on:
        return config
    if config.pairs:
        if not (template.prompt and template.answer) or template.columns[1:]:
            raise UserError("This run's prompt is not one line of text, so --pairs needs --prompt.")
        prompt = FIELD.sub(lambda found: "{source}" if found[1] else found[0], template.prompt)
        answer = FIELD.sub(lambda found: "{target}" if found[1] else found[0], template.answer)
        return config.model_copy(update={"prompt": prompt, "answer": config.answer or answer})
    own = {"prompt": template.prompt, "answer": template.answer, "answers_only": True}
    tuned, tally = config.model_copy(update=own), Tally(skip_broken=True)
    try:
        wanted = format_for(tuned, seq2seq)
        found = documents(Inputs(config.sources, wanted, tally).text, wanted, tally)
        if next(found, None) or seq2seq:
            return tuned
    except UserError as error:
        if seq2seq:
            raise
        raise UserError(f"{error} To score a table as plain text, name its --column.") from None
    log.info("Note: there is no table here, so the run's template is not used.")
    return config


def with_own_columns(config: DataConfig, trained: DataConfig) -> DataConfig:
    """A tuned run passes over the fields that it did, and takes its chats from the same column."""
    config = config.model_copy(
        update={"ignore_columns": (*config.ignore_columns, *trained.ignore_columns)}
    )
    if not trained.column or config.column or config.prompt or config.template or config.pairs:
        return config
    chats = config.model_copy(update={"column": trained.column, "answers_only": True})
    return chats if holds_examples(Answers(chats)) else config


def with_chats_as_turns(asked: ExampleFormat, tokenizer: Tokenizer) -> ExampleFormat:
    """A model with a chat template gets conversations through it, as when it is sampled."""
    data = asked.data
    if isinstance(asked, RecordFormat) or data.template or data.split_on:
        return asked
    chats = Answers(data.model_copy(update={"answers_only": True}))
    return chats if tokenizer.chat_template and holds_examples(chats) else asked


def of_examples(
    example_format: RecordFormat, tokenizer: Tokenizer, model: ModelConfig, limit: int | None
) -> Scored:
    config = example_format.data
    tally, context = Tally(config.skip_broken), model.context
    tokenizer = example_format.tokenizer_for(tokenizer)

    def fitting(inputs: Inputs) -> Iterator[TokenRecord]:
        total = too_long = 0
        for source in inputs.sources:
            for example, records in example_format.read_records(source, tally, tokenizer):
                for record in records:
                    total += 1
                    if example_format.places(record.sizes) <= context:
                        yield record
                    else:
                        too_long += 1
                        tally.skipped(f"examples beyond the context of {context:,}", example.place)
        if too_long > MOST_TOO_LONG * total and not config.skip_broken:
            raise UserError(
                f"{too_long:,} of {total:,} examples are longer than the model's context of "
                f"{context:,}, so a score would be of the short ones alone. To take that, add "
                "--skip-broken."
            )

    sources = {label(name): Inputs([name], example_format, tally) for name in config.training}
    check_exclude(config, [text for each in sources.values() for text in each.text], tally.summary)
    with Activity("reading the examples"):
        groups = {name: answers.by_prompt(fitting(each), limit) for name, each in sources.items()}
    tally.check_little_is_lost()
    return _examples(groups, tokenizer, _ANSWERS, (), tally.summary.notes)


def _examples(
    groups: Mapping[str, Groups],
    tokenizer: Tokenizer,
    protocol: str,
    weights: Sequence[float],
    notes: Callable[[], list[str]],
) -> Scored:
    everything = [group for each in groups.values() for group in each]
    size = sum(window.bytes for window in answers.answer_windows(everything, tokenizer))
    return Scored(protocol, size, examples=groups, weights=weights, notes=notes, unit="prompt")


def of_text(
    example_format: ExampleFormat, tokenizer: Tokenizer, model: ModelConfig, limit: int | None
) -> Scored:
    config = example_format.data
    tally = Tally(config.skip_broken)
    inputs = {name: Inputs([name], example_format, tally) for name in config.sources}

    for source in inputs.values():
        check_character_ids(source.token_files, tokenizer)
    check_exclude(config, [text for each in inputs.values() for text in each.text], tally.summary)

    def windows(source: Inputs) -> Iterator[Window]:
        for place, pieces in islice(all_text(source, example_format, tally, tokenizer), limit):
            count = partial(tally.count_bytes, place)
            yield from likelihood.document_windows(pieces, tokenizer, model.context, count)
        tally.check_little_is_lost()

    def notes() -> list[str]:
        if not limit:
            example_format.check_options_were_used(tally.summary)
        return tally.summary.notes()

    return Scored(
        "each document from end-of-text, and each token once, in windows of the context",
        sum(source.text_bytes for source in inputs.values()),
        {name: windows(source) for name, source in inputs.items()},
        notes=notes,
    )


def of_run(run: RunFolder, tokenizer: Tokenizer, model: ModelConfig, limit: int | None) -> Scored:
    return of_validation(tokens_of(run), run.config(), tokenizer, model, limit)


def of_validation(
    store: Store, config: Config, tokenizer: Tokenizer, model: ModelConfig, limit: int | None
) -> Scored:
    if store.tokenizer.fingerprint != tokenizer.fingerprint:
        raise UserError(f"The tokens in {store.folder} are another tokenizer's. Score their text.")
    if store.labels:
        raise UserError(
            f"{store.folder} holds labelled texts, which only a classifier is scored on."
        )
    if model.encoder_layers and not (store.template and store.template.prompt):
        raise UserError(f"{store.folder} holds no pairs, which an encoder-decoder needs.")
    length = min(config.sequence_length, model.context)
    config = config.changed({"train.sequence_length": length})
    datasets = format_of_store(store, model.encoder_layers > 0).datasets(store, config, length)
    sets, weighted = (
        datasets.validation,
        "; sources weighted by data.weights" * bool(config.data.weights),
    )
    weights = [each.weight for each in sets] if weighted else []
    if store.template:
        groups = {
            each.name: answers.by_prompt(
                map(each.dataset.record, each.dataset.fitting.tolist()), limit
            )
            for each in sets
            if isinstance(each.dataset, Packed)
        }
        protocol = f"the validation set: {_ANSWERS}{weighted}"
        return _examples(
            groups,
            tokenizer,
            protocol,
            weights,
            lambda: [n for n in datasets.notes if n.startswith("Warning")],
        )

    def windows(each: ValidationSet) -> Iterator[Window]:
        for n in range(min(len(each.dataset), limit or len(each.dataset))):
            tokens = each.dataset[n]["tokens"]
            opens = (tokens[1:-1] == tokenizer.end_of_text) & config.train.isolate_documents
            cuts = [0, *(np.flatnonzero(opens) + 1).tolist(), len(tokens) - 1]
            for start, end in pairwise(cuts):
                request = ScoreRequest(tuple(tokens[start : end + 1].tolist()), end - start)
                size = int(tokenizer.byte_lengths[tokens[start + 1 : end + 1]].sum())
                yield Window(request, size, ends_document=end == cuts[-1])

    return Scored(
        "the validation set, in sequences as in training" + weighted,
        sum(each.tokens for each in sets) * float(tokenizer.byte_lengths.mean()),
        {
            each.name: likelihood.grouped_by_document(windows(each), tokenizer.end_of_text)
            for each in sets
        },
        weights=weights,
        unit="group",
    )
