"""Laying sequences out in rows so that a shared prefix is computed once.

A row is a prefix tree, written depth first. "a b c", "a b d" and "a e" become

    tokens     a b c d e
    positions  0 1 2 2 1
    ends       5 4 3 4 5

and the token in slot i sees slot j if j <= i < ends[j]: that is, itself and its ancestors.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Int

Item = TypeVar("Item")


def bucket(size: int, smallest: int = 1, per_doubling: int = 1) -> int:
    """Rounds up to one of few sizes, since each new shape costs a compilation."""
    if size <= smallest:
        return smallest
    power_below = 1 << ((size - 1).bit_length() - 1)
    step = max(smallest, power_below // per_doubling)
    return -(-size // step) * step


def row_length(size: int) -> int:
    return bucket(size, smallest=16, per_doubling=1 if size <= 128 else 4)


class Row(Generic[Item]):
    """Sequences, each for an item, to be added in sorted order."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.items: list[Item] = []
        self.paths: list[list[int]] = []  # the slots of each item's tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def shared(self, sequence: Sequence[int]) -> int:
        """How many of the sequence's first tokens are here already."""
        last = self.paths[-1] if self.paths else []
        for depth, (slot, token) in enumerate(zip(last, sequence, strict=False)):
            if self.tokens[slot] != token:
                return depth
        return min(len(last), len(sequence))

    def add(self, item: Item, sequence: Sequence[int]) -> None:
        shared, start = self.shared(sequence), len(self)
        ancestors = self.paths[-1][:shared] if shared else []
        self.tokens += sequence[shared:]
        self.positions += range(shared, len(sequence))
        self.ends += [len(self)] * (len(self) - start)
        for slot in ancestors:
            self.ends[slot] = len(self)
        self.items.append(item)
        self.paths.append([*ancestors, *range(start, len(self))])


def pack(
    sequences: Sequence[tuple[Item, tuple[int, ...]]],
    joins: Callable[[Row[Item], Item, int, int], bool],
) -> list[Row[Item]]:
    """Sorting puts shared prefixes side by side. `joins(row, item, shared, new)` ends each row."""
    rows: list[Row[Item]] = []
    for item, sequence in sorted(sequences, key=lambda pair: pair[1]):
        shared = rows[-1].shared(sequence) if rows else 0
        if not rows or not joins(rows[-1], item, shared, len(sequence) - shared):
            rows.append(Row())
        rows[-1].add(item, sequence)
    return rows


def batches(
    rows: Sequence[Row[Item]], most_items: int, most_tokens: int
) -> Iterator[list[Row[Item]]]:
    """Rows of like length together, the longest first, so that a lack of memory shows at once."""
    waiting = sorted(rows, key=len, reverse=True)
    while waiting:
        room = max(1, most_tokens // row_length(len(waiting[0])))
        items = np.cumsum([len(row.items) for row in waiting[:room]])
        count = max(1, int(np.searchsorted(items, most_items, side="right")))
        if count < len(waiting) and bucket(count, per_doubling=2) != count:
            count = 1 << (count.bit_length() - 1)  # a full bucket, with no padding rows
        yield waiting[:count]
        del waiting[:count]


def as_arrays(rows: Sequence[Row[Item]]) -> Int[np.ndarray, "3 batch time"]:
    """Tokens, positions and ends, padded to a bucket. No real token sees the padding."""
    shape = (bucket(len(rows), per_doubling=2), row_length(max(map(len, rows))))
    arrays = np.zeros((3, *shape), np.int32)
    for n, row in enumerate(rows):
        arrays[:, n, : len(row)] = row.tokens, row.positions, row.ends
    return arrays
