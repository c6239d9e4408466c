"""Numbering the labels of a store's texts, and checking that they can be learned."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, UInt64

from lm.config.model import MAX_LABELS
from lm.data.formats import classes
from lm.data.formats.records import Example, ExampleEncoder, RecordFormat
from lm.data.store.manifest import SourceTokens
from lm.data.template import Template
from lm.data.token_records import ANSWER, PROMPT, SECOND, START, Records, TokenRecord
from lm.errors import UserError
from lm.ingest.readers.rows import BrokenRow
from lm.ingest.summary import Summary
from lm.tokenizer.base import Ids, Tokenizer


@dataclass(frozen=True)
class Labelled(Example):
    texts: Sequence[str] = ()  # one, or a pair
    label: str = ""


def labelled_record(texts: Sequence[Ids], label: int, tokenizer: Tokenizer) -> TokenRecord:
    """It has none of the special tokens that go around the texts, since those differ by model."""
    tokens = [tokenizer.end_of_text]
    marks = [START]
    for text, mark in zip(texts, (PROMPT, SECOND), strict=False):
        tokens += map(int, text)
        marks += [mark] * len(text)
    return TokenRecord.of([*tokens, label], [*marks, ANSWER])


class LabelEncoder(ExampleEncoder):
    """`named` are the classes that a table alone would not give, such as one spelled `none`."""

    def __init__(self, example_format: RecordFormat, tokenizer: Tokenizer, named: Sequence[str]):
        super().__init__(example_format, tokenizer)
        self._column = example_format.data.label
        self._named = named
        self._classes = classes.Classes(named)
        self._numbers: dict[str, int] = {}  # of the classes, in the order in which they came
        self._spellings = defaultdict[str, Counter[str]](Counter)  # of each class, in training
        self._labels = array("I")  # of each record

    def encode(self, example: Example, is_given: bool) -> list[TokenRecord]:
        assert isinstance(example, Labelled)
        texts = [self._tokenizer.encode(text) for text in example.texts]
        number = self._known_number(example) if is_given else self._number(example)
        return [labelled_record(texts, number, self._tokenizer)]

    def note_written(self, record: TokenRecord) -> None:
        self._labels.append(record.tokens[-1])

    def hold_out(
        self, proposed: Bool[np.ndarray, " records"], keys: UInt64[np.ndarray, " records"]
    ) -> Bool[np.ndarray, " records"]:
        """A rare label must not be held out altogether."""
        labels = np.array(self._labels)
        if len(self._numbers) == len(labels) > 1:
            raise UserError(
                f"No two rows have the same {self._column}. Is it the column of labels?"
            )
        is_never_trained = ~np.isin(labels, labels[~proposed])
        return np.asarray(proposed & ~np.isin(keys, keys[is_never_trained]))

    def template(self, sources: Sequence[SourceTokens], summary: Summary) -> Template:
        self._check_classes()
        self._check_each_is_learned(sources)
        classes.check_numbers(self._spellings.values(), self._named)
        names = tuple(map(self._usual_spelling, self._numbers))
        for name, spellings in zip(names, self._spellings.values(), strict=True):
            if len(spellings) > 1:
                summary.warnings.append(
                    f"the labels {' and '.join(map(ascii, spellings)):.200} are taken as one "
                    f"class, {name!r:.60}. To keep them apart, name all the classes in "
                    "model.labels."
                )
        return self._format.template().model_copy(update={"labels": names})

    def _number(self, example: Labelled) -> int:
        name = self._classes.find(example.label) or self._new_class(example)
        self._spellings[name][example.label] += 1
        return self._numbers.setdefault(name, len(self._numbers))

    def _known_number(self, example: Labelled) -> int:
        name = self._classes.find(example.label)
        if name is None or name not in self._numbers:
            self._check_classes()
            raise classes.no_class(example.label, example.place, list(self._numbers))
        return self._numbers[name]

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
                f"{place}: {self._column} has over {most:,} different values, the most that "
                "this classifier can have. Is it the column of labels?"
            )
        self._classes.add(label)
        return label

    def _check_each_is_learned(self, sources: Sequence[SourceTokens]) -> None:
        trained: set[int] = set()
        for source in sources:
            trained.update(Records(source.train, source.train_marks).last_tokens().tolist())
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

    def _usual_spelling(self, name: str) -> str:
        counts = self._spellings[name]
        if name in self._named:
            return name
        return min(counts, key=lambda label: (-counts[label], len(label), label))
