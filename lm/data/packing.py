"""Examples packed side by side into rows of one length, so that little of a batch is padding."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from functools import cached_property

import numpy as np
from jaxtyping import Int

from lm.data.datasets import Example
from lm.data.records import ANSWER, START, TokenRecord, places_taken
from lm.data.shuffling import shuffled
from lm.data.store.tokens import Tokens
from lm.runtime.progress import Activity

PACKED_AT_ONCE = 4096  # More would fill rows a little better.


class Records:
    """The examples in a store's split. Only their places are in memory, never their tokens."""

    def __init__(self, tokens: Tokens, marks: Tokens):
        self._tokens, self._marks = tokens, marks
        starts, answers, offset, answered = [], [], 0, 0
        for block in marks.blocks():
            here, so_far = np.flatnonzero(block == START), np.cumsum(block == ANSWER)
            starts.append(offset + here)
            answers.append(answered + so_far[here])
            offset, answered = offset + len(block), answered + int(so_far[-1])
        self._starts = np.concatenate([*starts, [offset]])
        self.counts = np.diff(self._starts)
        self.answer_counts = np.diff(np.concatenate([*answers, [answered]]))

    def record(self, number: int) -> TokenRecord:
        start, end = self._starts[number : number + 2].tolist()
        return TokenRecord(self._tokens.read(start, end), self._marks.read(start, end))

    def last_tokens(self) -> Int[np.ndarray, " records"]:
        places, found, offset = self._starts[1:] - 1, [np.zeros(0, np.int64)], 0
        for block in self._tokens.blocks():
            first, last = np.searchsorted(places, [offset, offset + len(block)])
            found.append(block[places[first:last] - offset])
            offset += len(block)
        return np.concatenate(found)


class Rows(Records, ABC):
    """Records side by side, in the rows that `_rows` gives them."""

    @cached_property
    @abstractmethod
    def _rows(self) -> tuple[Int[np.ndarray, " records"], Int[np.ndarray, " rows"]]:
        """The records row by row, and where each row starts."""

    def __len__(self) -> int:
        return len(self._rows[1]) - 1

    def records_in(self, index: int) -> list[TokenRecord]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        numbers, starts = self._rows
        return [self.record(number) for number in numbers[starts[index] : starts[index + 1]]]


class Packed(Rows):
    """Records that fit no row are left out.

    With `two_sided`, prompts fill an encoder's row, and answers a decoder's.
    """

    def __init__(
        self, tokens: Tokens, marks: Tokens, length: int, fingerprint: str, two_sided: bool = False
    ):
        super().__init__(tokens, marks)
        self.length, self.fingerprint = length, fingerprint
        counts, scored = self.counts, self.answer_counts
        sizes = np.asarray(places_taken(counts, scored, two_sided))
        self.fitting = np.flatnonzero(sizes <= length)
        self.too_long, self.sizes = len(sizes) - len(self.fitting), sizes
        self.scored = int(scored[self.fitting].sum())
        self.filled = int((counts + 1 if two_sided else sizes)[self.fitting].sum())

    def __getitem__(self, index: int) -> Example:
        tokens, marks = zip(*self.records_in(index), strict=True)
        return {"tokens": np.concatenate(tokens), "marks": np.concatenate(marks)}

    @cached_property
    def _rows(self) -> tuple[Int[np.ndarray, " records"], Int[np.ndarray, " rows"]]:
        """Neighbours in a file are parted."""
        count = len(self.fitting)
        order = self.fitting[shuffled(np.arange(count), max(1, count), 0, np.zeros(count, int))]
        with Activity("packing examples"):
            rows = best_fit(self.sizes[order], self.length)
        return order[np.argsort(rows, kind="stable")], np.cumsum([0, *np.bincount(rows)])


def best_fit(sizes: Int[np.ndarray, " records"], length: int) -> Int[np.ndarray, " records"]:
    """Each one's row. The longest go first, each into the fullest row that has room for it."""
    rows, made = np.zeros(len(sizes), np.int64), 0
    for start in range(0, len(sizes), PACKED_AT_ONCE):
        some = sizes[start : start + PACKED_AT_ONCE]
        open_rows: list[tuple[int, int]] = []  # by their room
        for n in np.argsort(-some, kind="stable").tolist():
            if (at := bisect_left(open_rows, (size := int(some[n]), 0))) < len(open_rows):
                room, row = open_rows.pop(at)
            else:
                room, row, made = length, made, made + 1
            rows[start + n] = row
            insort(open_rows, (room - size, row))
    return rows
