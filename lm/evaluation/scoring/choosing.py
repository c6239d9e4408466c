"""Which example format a model is scored in: by its kind, by how it was trained, and by options."""

from abc import ABC, abstractmethod
from typing import Any, cast

from lm.config import kinds
from lm.config.data import DataConfig
from lm.data.formats.answers import Answers
from lm.data.formats.base import ExampleFormat
from lm.data.formats.choosing import asks_for_answers
from lm.data.formats.labels import Labels
from lm.data.formats.pairs import Pairs
from lm.data.formats.text import Text
from lm.data.inputs import Inputs
from lm.data.sniffing import holds_examples
from lm.data.store.manifest import Store
from lm.data.store.schema import Contents
from lm.data.template import Template
from lm.errors import UserError, log
from lm.inference.classifying import Labeller
from lm.inference.handle import ModelHandle
from lm.inference.prompting import Translating, prompting_for
from lm.ingest.readers.templates import FIELD
from lm.ingest.sources.base import documents
from lm.ingest.summary import Tally

_HOLDS_LABELS = "holds labelled texts, which only a classifier is scored on."


class FormatChooser(ABC):
    def __init__(self, model: ModelHandle):
        self._model = model

    @abstractmethod
    def for_sources(self, data: DataConfig) -> ExampleFormat:
        """A tuned model reads tables as it did in training, unless the options say otherwise."""

    @abstractmethod
    def for_store(self, store: Store) -> ExampleFormat:
        """One of lm's own that reads its validation set, though a plug-in's may have made it."""


class _ForCausal(FormatChooser):
    def for_sources(self, data: DataConfig) -> ExampleFormat:
        if self._model.template is not None:
            data = self._as_in_training(data, self._model.template)
        if asks_for_answers(data):
            return Answers(data)
        # A model with a chat template gets conversations through it, as when it is sampled.
        chats = Answers(_changed(data, answers_only=True))
        if self._model.tokenizer.chat_template and _takes_its_options(chats):
            return chats if holds_examples(chats) else Text(data)
        return Text(data)

    def _as_in_training(self, data: DataConfig, template: Template) -> DataConfig:
        data = _with_runs_options(data, self._model, template)
        if _says_how_to_read(data):
            return data
        if data.pairs:
            return _for_two_files(data, template)
        tuned = _for_tables(data, template)
        if _finds_an_example(Answers(tuned)):
            return tuned
        log.info("Note: there is no table here, so the run's template is not used.")
        return data

    def for_store(self, store: Store) -> ExampleFormat:
        return _by_contents(store, {"documents": Text, "answers": Answers}, _HOLDS_LABELS)


class _ForTranslator(FormatChooser):
    def for_sources(self, data: DataConfig) -> ExampleFormat:
        template = cast(Translating, prompting_for(self._model)).template
        data = _with_runs_options(data, self._model, template)
        if _says_how_to_read(data):
            return Pairs(data)
        return Pairs(_for_two_files(data, template) if data.pairs else _for_tables(data, template))

    def for_store(self, store: Store) -> ExampleFormat:
        refusal = "holds no pairs, which an encoder-decoder needs."
        pairs = cast(Pairs, _by_contents(store, {"answers": Pairs}, refusal))
        pairs.check_stored_template(cast(Template, store.template), store)
        return pairs


class _ForClassifier(FormatChooser):
    def for_sources(self, data: DataConfig) -> ExampleFormat:
        labeller = Labeller(self._model)
        trained: dict[str, str | None]
        trained = dict(zip(("column", "second_column"), labeller.columns, strict=False))
        trained["label"] = labeller.label_column
        data = _changed(data, **{k: getattr(data, k) or v for k, v in trained.items()})
        if None in (data.column, data.label):
            name = self._model.name
            raise UserError(f"{name} is a classifier. Name the table's --column and --label.")
        return Labels(data, self._model.config.labels)

    def for_store(self, store: Store) -> ExampleFormat:
        return _by_contents(store, {"labels": Labels}, "holds no labels, which a classifier needs.")


_BY_KIND: dict[kinds.ModelKind, type[FormatChooser]] = {
    kinds.CAUSAL: _ForCausal,
    kinds.ENCODER_DECODER: _ForTranslator,
    kinds.CLASSIFIER: _ForClassifier,
}


def chooser_for(model: ModelHandle, data: DataConfig, *, generates: bool) -> FormatChooser:
    """Refuses a model that cannot do what the options ask of it."""
    if generates:
        kinds.check_use(model.name, model.config, "continue text")
    if data.label:
        kinds.check_use(model.name, model.config, "classify")
    chooser = _BY_KIND.get(kinds.kind_of(model.config))
    if chooser is None:
        purpose = "give a whole text a probability, which a perplexity needs"
        raise kinds.cannot(model.name, model.config, "continue text", purpose)
    return chooser(model)


def _by_contents(
    store: Store, formats: dict[Contents, type[ExampleFormat]], refusal: str
) -> ExampleFormat:
    if store.contents not in formats:
        raise UserError(f"{store.folder} {refusal}")
    return formats[store.contents](DataConfig())


def _changed(data: DataConfig, **options: Any) -> DataConfig:
    return data.model_copy(update=options)


def _takes_its_options(example_format: ExampleFormat) -> bool:
    try:
        example_format.check()
    except UserError:
        return False
    return True


def _says_how_to_read(data: DataConfig) -> bool:
    return any((data.prompt, data.column, data.template, data.split_on))


def _with_runs_options(data: DataConfig, model: ModelHandle, template: Template) -> DataConfig:
    """A run keeps its prompt for another --answer, its ignored fields and its column of chats."""
    if data.answer and not (data.prompt or data.pairs):
        if template.prompt is None:
            raise UserError(
                f"{model.name} was tuned on conversations, so it has no prompt to go with "
                "--answer. Give --prompt too, or leave out --answer."
            )
        data = _changed(data, prompt=template.prompt)
    if model.run is None:
        return data
    trained = model.run.config().data
    data = _changed(data, ignore_columns=(*data.ignore_columns, *trained.ignore_columns))
    if not trained.column or data.pairs or _says_how_to_read(data):
        return data
    chats = _changed(data, column=trained.column, answers_only=True)
    return chats if holds_examples(Answers(chats)) else data


def _for_tables(data: DataConfig, template: Template) -> DataConfig:
    return _changed(data, prompt=template.prompt, answer=template.answer, answers_only=True)


def _for_two_files(data: DataConfig, template: Template) -> DataConfig:
    """The lines of --pairs take the places of the template's columns."""
    if not (template.prompt and template.answer) or len(template.columns) > 1:
        raise UserError("This run's prompt is not one line of text, so --pairs needs --prompt.")
    prompt = FIELD.sub(lambda found: "{source}" if found[1] else found[0], template.prompt)
    answer = FIELD.sub(lambda found: "{target}" if found[1] else found[0], template.answer)
    return _changed(data, prompt=prompt, answer=data.answer or answer)


def _finds_an_example(wanted: Answers) -> bool:
    wanted.check()  # The advice below is for a table, and would not mend a bad option.
    tally = Tally(skip_broken=True)
    try:
        found = documents(Inputs(wanted.data.sources, wanted, tally).text, wanted, tally)
        return next(found, None) is not None
    except UserError as error:
        raise UserError(f"{error} To score a table as plain text, name its --column.") from None
