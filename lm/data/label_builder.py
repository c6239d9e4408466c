"""Tokenizing labelled texts into a store, and checking that their labels can be learned."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from lm.config.data import DataConfig
from lm.config.model import MAX_LABELS
from lm.data import classes
from lm.data.inputs import Source
from lm.data.record_builder import RecordBuilder, examples_in
from lm.data.store.manifest import SourceTokens
from lm.data.token_records import Records, TokenRecord, labelled_record
from lm.errors import UserError
from lm.ingest.readers.rows import BrokenRow
from lm.ingest.readers.templates import Template
from lm.ingest.sources.examples import Example
from lm.ingest.sources.labels import Labelled
from lm.tokenizer.base import Tokenizer


class LabelBuilder(RecordBuilder):
    def __init__(self, folder: Path, key: str, tokenizer: Tokenizer, config: DataConfig):
        super().__init__(folder, key, tokenizer, config)
        self._named = classes.named_on_purpose(config.known_labels)
        self._classes = classes.Classes(self._named)
        self._numbers: dict[str, int] = {}  # of the classes, in the order in which they came
        self._spellings = defaultdict[str, Counter[str]](Counter)  # of each class, in training
        self._labels = array("I")  # of each record

    def _read(self, source: Source) -> Iterator[tuple[Example, list[TokenRecord]]]:
        for example in examples_in(source, self._config, self._tally, self._tokenizer):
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
        label, name = example.label, self._classes.find(example.label)
        if self._is_given:
            if name is None or name not in self._numbers:
                self._check_classes()
                raise classes.no_class(label, example.place, list(self._numbers))
            return self._numbers[name]
        name = name or self._new_class(example)
        self._spellings[name][label] += 1
        return self._numbers.setdefault(name, len(self._numbers))

    def _new_class(self, example: Labelled) -> str:
        label, place = example.label, example.place
        if alike := self._classes.look_alikes(label):
            raise BrokenRow(f"{place}: the label {label!r:.60} may be {classes.listed(alike)}.")
        if classes.is_missing(label):
            raise BrokenRow(
                f"{place}: the label {label!r:.60} usually means that a row has none. If it is a "
                "class, name all the classes, as in lm train's model.labels=-1,0,1."
            )
        if len(self._numbers) >= (most := min(MAX_LABELS, self._tokenizer.vocab_size)):
            raise UserError(
                f"{place}: {self._config.label} has over {most:,} different values, the most that "
                "this classifier can have. Is it the column of labels?"
            )
        self._classes.add(label)
        return label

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
        classes.check_numbers(self._spellings.values(), self._named)
        names = tuple(map(self._usual_spelling, self._numbers))
        for name, spellings in zip(names, self._spellings.values(), strict=True):
            if len(spellings) > 1:
                self._tally.summary.warnings.append(
                    f"the labels {' and '.join(map(ascii, spellings)):.200} are taken as one "
                    f"class, {name!r:.60}. To keep them apart, name all the classes in "
                    "model.labels."
                )
        return Template(texts=self._config.text_columns, label=self._config.label, labels=names)

    def _usual_spelling(self, name: str) -> str:
        counts = self._spellings[name]
        if name in self._named:
            return name
        return min(counts, key=lambda label: (-counts[label], len(label), label))
