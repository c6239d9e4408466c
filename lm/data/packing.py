"""Examples packed side by side into rows of one length, so that little of a batch is padding."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from functools import cached_property

import numpy as np
from jaxtyping import Int

from lm.data.datasets import DatasetRow
from lm.data.shuffling import shuffled
from lm.data.store.tokens import Tokens
from lm.data.token_records import Records, TokenRecord, places_taken
from lm.runtime.progress import Activity

PACKED_AT_ONCE = 4096  # More would fill rows a little better.
MOST_TOO_LONG = 0.02  # of the examples. If more fit no row, a command stops.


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

    With `two_sided`, prompts fill an encoder's row, and answers a decoder's. With `last`, a record
    that ends with another token gets that one after it, as a part of its answer.
    """

    def __init__(
        self,
        tokens: Tokens,
        marks: Tokens,
        length: int,
        fingerprint: str,
        two_sided: bool = False,
        last: int | None = None,
    ):
        super().__init__(tokens, marks)
        self.length, self.fingerprint = length, fingerprint
        self._last = last
        more = 0 if last is None else self.last_tokens() != last
        counts, scored = self.counts + more, self.answer_counts + more
        sizes = np.asarray(places_taken(counts, scored, two_sided))
        self.fitting = np.flatnonzero(sizes <= length)
        self.too_long, self.sizes = len(sizes) - len(self.fitting), sizes
        self.scored = int(scored[self.fitting].sum())
        self.filled = int((counts + 1 if two_sided else sizes)[self.fitting].sum())

    def record(self, number: int) -> TokenRecord:
        tokens, marks = record = super().record(number)
        if self._last is None or tokens[-1] == self._last:
            return record
        return TokenRecord(
            np.r_[tokens, [self._last]].astype(tokens.dtype), np.r_[marks, marks[-1:]]
        )

    def __getitem__(self, index: int) -> DatasetRow:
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
