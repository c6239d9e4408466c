"""Examples packed side by side into rows of one length, so that little of a batch is padding."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import cached_property
from itertools import count

import numpy as np
from jaxtyping import Int

from lm.data.datasets import DatasetRow
from lm.data.shuffling import shuffled
from lm.data.store.tokens import Tokens
from lm.data.token_records import Counts, Records, RecordSizes, TokenRecord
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


class Packing:
    """How records share a row. This one lays them end to end."""

    def places(self, sizes: RecordSizes) -> Counts:
        """Those that records take in a row. The last token takes none: it is only a target."""
        return np.asarray(sizes.total - 1)

    def row(self, records: Sequence[TokenRecord]) -> DatasetRow:
        """What an objective's `make_batch` gets for a row."""
        tokens, marks = zip(*records, strict=True)
        return {"tokens": np.concatenate(tokens), "marks": np.concatenate(marks)}


END_TO_END = Packing()


class Packed(Rows):
    """Records that fit no row are left out.

    With `last`, a record that ends with another token gets that one after it, in its answer.
    """

    def __init__(
        self,
        tokens: Tokens,
        marks: Tokens,
        length: int,
        fingerprint: str,
        packing: Packing = END_TO_END,
        last: int | None = None,
    ):
        super().__init__(tokens, marks)
        self.length = length
        self.fingerprint = fingerprint
        self._packing = packing
        self._last = last
        parts = self.record_sizes
        if last is not None:
            added = np.where(self.last_tokens() == last, 0, 1)
            parts = parts._replace(answer=parts.answer + added)
        self.sizes = packing.places(parts)
        self.fitting = np.flatnonzero(self.sizes <= length)
        self.too_long = len(self.sizes) - len(self.fitting)
        self.scored = int((parts.answer + parts.second)[self.fitting].sum())
        self.filled = int(self.sizes[self.fitting].sum())

    def record(self, number: int) -> TokenRecord:
        record = super().record(number)
        if self._last is None or record.tokens[-1] == self._last:
            return record
        tokens = np.append(record.tokens, self._last).astype(record.tokens.dtype)
        return TokenRecord(tokens, np.append(record.marks, record.marks[-1]))

    def __getitem__(self, index: int) -> DatasetRow:
        return self._packing.row(self.records_in(index))

    @cached_property
    def _rows(self) -> tuple[Int[np.ndarray, " records"], Int[np.ndarray, " rows"]]:
        """The records are shuffled first, so that neighbours in a file are parted."""
        total = len(self.fitting)
        order = self.fitting[shuffled(np.arange(total), max(1, total), 0, np.zeros(total, int))]
        with Activity("packing examples"):
            rows = best_fit(self.sizes[order], self.length)
        return order[np.argsort(rows, kind="stable")], np.cumsum([0, *np.bincount(rows)])


def best_fit(sizes: Int[np.ndarray, " records"], length: int) -> Int[np.ndarray, " records"]:
    """Each one's row. The longest go first, each into the fullest row that has room for it."""
    rows = np.zeros(len(sizes), np.int64)
    new_rows = count()
    for start in range(0, len(sizes), PACKED_AT_ONCE):
        some = sizes[start : start + PACKED_AT_ONCE]
        open_rows: list[tuple[int, int]] = []  # by their room
        for n in np.argsort(-some, kind="stable").tolist():
            size = int(some[n])
            fullest = bisect_left(open_rows, (size, 0))
            if fullest < len(open_rows):
                room, row = open_rows.pop(fullest)
            else:
                room = length
                row = next(new_rows)
            rows[start + n] = row
            insort(open_rows, (room - size, row))
    return rows
