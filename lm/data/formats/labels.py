"""Texts, or pairs of texts, with their labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.data.corpus import ValidationSet
from lm.data.formats import classes
from lm.data.formats.base import Fitting, Stretch
from lm.data.formats.label_encoder import LabelEncoder, Labelled, labelled_record
from lm.data.formats.label_rows import LabelledRows, cut_warning, has_pairs_of_texts, with_labels
from lm.data.formats.records import Example, ExampleEncoder, RecordFormat
from lm.data.leaks.stream import TokenStream
from lm.data.store.manifest import SourceTokens, Store
from lm.data.template import Template
from lm.data.token_records import TokenRecord
from lm.errors import UserError
from lm.ingest.readers.rows import Row
from lm.ingest.sources.base import RowReader
from lm.ingest.summary import Tally
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.framing import frame_for


@dataclass(frozen=True)
class Labels(RecordFormat):
    # A model's labels, which are classes even if they are spelled as `none` is.
    known: tuple[str, ...] = ()

    name = "labels"
    contents = "labels"
    row_settings = ("train.row_examples", "train.row_length")
    fitted_settings = ("model.labels", *row_settings)
    fixed_settings = ("data.column", "data.second_column", "data.label")

    @property
    def text_columns(self) -> tuple[str, ...]:
        """Of its one text, or its pair."""
        return tuple(name for name in (self.data.column, self.data.second_column) if name)

    def check(self) -> None:
        super().check()
        label = self.data.label
        if label in self.text_columns:
            raise UserError(f"{label} cannot be the column of both the texts and the labels.")
        others = ("prompt", "answer", "pairs", "val_pairs", "answers_only", "template", "split_on")
        self.refuse_options(others, "With --label, texts come from --column, and not from {}.")
        if not self.data.column:
            raise UserError("--label needs --column, which names the texts.")

    def starting_from(self, model: ModelConfig | None) -> Self:
        return self if self.known or model is None else replace(self, known=model.labels)

    def template(self) -> Template:
        return Template(texts=self.text_columns, label=self.data.label)

    # From rows to records

    @property
    def columns(self) -> list[str]:
        return [*self.text_columns, self.data.label or ""]

    @property
    def advice(self) -> str:
        return "Correct --column or --label"

    def row_reader(self, first: Sequence[Row], tally: Tally, place: str) -> RowReader:
        self.check_columns(first, self.columns)
        return RowReader(self.text_columns, self.read_row)

    def read_row(self, row: Row) -> list[Example]:
        *text_columns, label_column = self.columns
        texts = [row.text(name).strip() for name in text_columns]
        label = row.text(label_column, may_be_empty=True).strip()
        if not label:
            raise row.error(f"the label is missing, since {label_column} is empty")
        joined = "\n".join(texts)
        return [Labelled(row.place, lambda: [joined], joined, texts=texts, label=label)]

    def encode(self, example: Example, tokenizer: Tokenizer) -> list[TokenRecord]:
        """With the label's number among the `known` ones. A new store numbers its own."""
        assert isinstance(example, Labelled)
        name = self._known_classes.find(example.label)
        if name is None:
            raise classes.no_class(example.label, example.place, self.known)
        texts = [tokenizer.encode(text) for text in example.texts]
        return [labelled_record(texts, self.known.index(name), tokenizer)]

    @cached_property
    def _known_classes(self) -> classes.Classes:
        return classes.Classes(self.known)

    def encoder(self, tokenizer: Tokenizer) -> ExampleEncoder:
        return LabelEncoder(self, tokenizer, classes.named_on_purpose(self.known))

    # Its store

    def key_options(self) -> dict[str, Any]:
        options = super().key_options()
        if named := classes.named_on_purpose(self.known):
            options["labels"] = named
        return options

    def check_store(self, store: Store, is_used_alone: bool) -> None:
        if store.template is None or not store.labels:
            raise UserError(f"{store.folder} holds no labels. Give the table that has them.")
        super().check_store(store, is_used_alone)
        if store.template.texts != self.text_columns:
            columns = " and ".join(store.template.texts)
            raise UserError(f"{store.folder} was made from the column {columns}.")

    def estimated_epoch(self, tokens: int, examples: int, padded_to: int) -> int:
        return examples * padded_to if examples else tokens

    def shown(
        self, stream: TokenStream, store: Store, run: Config | None
    ) -> Iterator[list[Stretch]]:
        decode = store.tokenizer.decode
        for record in stream.each_record():
            texts, label = record.labelled(has_pairs_of_texts(store))
            if run is not None:
                frame = frame_for(run.model.family, store.tokenizer)
                texts = [frame.around(texts, min(run.longest_input, run.sequence_length)).ids]
            lines = "".join(decode(np.asarray(ids).tolist()) + "\n" for ids in texts)
            yield [Stretch(lines, is_scored=False), Stretch(store.labels[label], is_scored=True)]

    # Its rows

    def fit(self, config: Config, store: Store, fitting: Fitting) -> Config:
        return with_labels(config, store, fitting.start.labels if fitting.start else ())

    def fit_unread(self, config: Config) -> tuple[Config, list[str]]:
        if config.model.labels:
            return config, []
        note = (
            "Note: the table is not tokenized, so this takes two labels, and texts of full length."
        )
        return config.changed({"model.labels": ["0", "1"]}), [note]

    def training_rows(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> LabelledRows:
        identity = store.training_identity(source)
        return LabelledRows(source.train, source.train_marks, store, config, identity)

    def validation_set(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> ValidationSet:
        identity = store.validation_identity
        rows = LabelledRows(source.validation, source.validation_marks, store, config, identity)
        count = len(rows.sizes)
        return ValidationSet(source.name, rows, count, count / max(1, len(rows)), weight=count)

    def check_rows(
        self, training: LabelledRows, held_out: LabelledRows, store: Store, config: Config
    ) -> list[str]:
        if not len(held_out):
            raise UserError(
                "No example is left for validation. Add more, or name a set with --val."
            )
        labels = config.model.labels
        trained, validated = training.label_counts(), held_out.label_counts()
        counted = ", ".join(f"{label!r} ({trained[label]:,})" for label in labels)
        filled = training.sizes.sum() / len(training) / config.sequence_length
        notes = [
            f"Labels, {len(labels):,} in all, with their training examples: {counted:.300}.",
            f"Examples: {len(training.sizes):,} for training and {len(held_out.sizes):,} for "
            f"validation; {config.train.batch_size:,} a step, and {config.train.row_examples} in "
            f"each sequence, which they fill to {filled:.0%}.",
        ]
        if unscored := [repr(label) for label in labels if trained[label] and not validated[label]]:
            notes.append(
                f"Note: validation has no example of {', '.join(unscored):.300}, so its scores say "
                "nothing of those. --val names a table of your own."
            )
        if cut := training.cut + held_out.cut:
            total = len(training.sizes) + len(held_out.sizes)
            notes.append(cut_warning(cut, total, training.limit, _why(training.limit, config)))
        return notes


def _why(limit: int, config: Config) -> str:
    """What cuts texts to that many tokens."""
    if limit == config.model.context:
        return "the model's context"
    if limit == config.longest_input:
        return "as train.sequence_length says"
    return "as train.row_length says"
