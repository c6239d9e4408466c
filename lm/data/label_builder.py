"""Tokenizing labelled texts into a store, and checking that their labels can be learned."""

import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from lm.config.model import MAX_LABELS
from lm.config.schema import DataConfig
from lm.data.readers.rows import BrokenRow
from lm.data.readers.templates import Template
from lm.data.record_builder import RecordBuilder, examples_in
from lm.data.records import Records, TokenRecord, labelled_record
from lm.data.sources.examples import Example
from lm.data.sources.inputs import Source
from lm.data.sources.labels import Labelled
from lm.data.store.manifest import SourceTokens
from lm.errors import UserError
from lm.tokenizer.base import Tokenizer


def unseen_label(example: Labelled, known: Sequence[str]) -> BrokenRow:
    listed = ", ".join(map(repr, known[:20])) + ", ..." * (len(known) > 20)
    return BrokenRow(
        f"{example.place}: the label {example.label!r:.60} was not seen in training, which had "
        f"{listed:.400}."
    )


class LabelBuilder(RecordBuilder):
    def __init__(self, folder: Path, key: str, tokenizer: Tokenizer, config: DataConfig):
        super().__init__(folder, key, tokenizer, config)
        self._numbers: dict[str, int] = {}  # of the labels, in the order in which they came
        self._labels = array("I")  # of each record

    def _read(self, source: Source) -> Iterator[tuple[Example, list[TokenRecord]]]:
        for example in examples_in(source, self._config, self._tally):
            assert isinstance(example, Labelled)
            try:
                texts = [self._tokenizer.encode(text) for text in example.texts]
                record = labelled_record(texts, self._number(example), self._tokenizer)
            except BrokenRow as error:
                self._tally.broken(error)
            else:
                yield example, [record]
                self._labels.append(record.tokens[-1])  # only if it was written

    def _number(self, example: Labelled) -> int:
        if example.label not in self._numbers:
            if self._is_given:
                self._check_classes()
                raise unseen_label(example, list(self._numbers))
            if len(self._numbers) == (most := min(MAX_LABELS, self._tokenizer.vocab_size)):
                raise UserError(
                    f"{example.place}: {self._config.label} has over {most:,} different values, "
                    "the most that this classifier can have. Is it the column of labels?"
                )
        return self._numbers.setdefault(example.label, len(self._numbers))

    def _choose(self, sources: Sequence[tuple[int, int]]) -> Bool[np.ndarray, " records"]:
        is_held = super()._choose(sources)
        labels, prompts = np.array(self._labels), np.array(self._prompts, np.uint64)
        if len(self._numbers) == len(labels) > 1:
            raise UserError(
                f"No two rows have the same {self._config.label}. Is it the column of labels?"
            )
        # A rare label must not be held out altogether.
        is_held &= ~np.isin(prompts, prompts[~np.isin(labels, labels[~is_held])])
        return is_held

    def _check_each_is_learned(self, sources: Sequence[SourceTokens]) -> None:
        trained: set[int] = set()
        for source in sources:
            assert source.marks
            trained.update(Records(source.train, source.marks.train).last_tokens().tolist())
        written = set(self._labels)
        for label, number in self._numbers.items():
            if trained and number in written and number not in trained:
                raise UserError(
                    f"Each text with the label {label!r:.60} is in the validation set too, so none "
                    "is left to learn it from."
                )

    def _check_classes(self) -> None:
        if len(self._numbers) == 1:
            raise UserError(
                f"Every training text has the label {next(iter(self._numbers))!r:.60}, and a "
                "classifier needs at least two classes to tell apart."
            )

    def template_for(self, sources: Sequence[SourceTokens]) -> Template:
        self._check_classes()
        self._check_each_is_learned(sources)
        alike = defaultdict(list)
        for label in self._numbers:
            alike[unicodedata.normalize("NFKC", label).casefold().removesuffix(".0")].append(label)
        for labels in (each for each in alike.values() if each[1:]):
            self._tally.summary.warnings.append(
                f"the labels {' and '.join(map(ascii, labels)):.200} are spelled differently, and "
                "so are different classes."
            )
        columns, labels_found = self._config.text_columns, tuple(self._numbers)
        return Template(texts=columns, label=self._config.label, labels=labels_found)
