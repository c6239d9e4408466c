"""Sets of tokens, as rows of a start and a stop."""

import numpy as np
from jaxtyping import Bool, Int

Ranges = Int[np.ndarray, "ranges 2"]
Offsets = Int[np.ndarray, " positions"]
NONE: Ranges = np.zeros((0, 2), np.int64)


def union(*sets: Ranges) -> Ranges:
    """In order, with those that touch joined. The other functions expect such ranges."""
    ranges = np.concatenate([NONE, *sets])
    ranges = ranges[ranges[:, 1] > ranges[:, 0]]
    if not len(ranges):
        return NONE
    ranges = ranges[np.argsort(ranges[:, 0])]
    reach = np.maximum.accumulate(ranges[:, 1])
    is_first = np.append(True, ranges[1:, 0] > reach[:-1])
    return np.column_stack([ranges[is_first, 0], reach[np.roll(is_first, -1)]])


def complement(ranges: Ranges, length: int) -> Ranges:
    return union(np.concatenate([[0], ranges.ravel(), [length]]).reshape(-1, 2))


def difference(ranges: Ranges, others: Ranges) -> Ranges:
    length = int(max(ranges.max(initial=0), others.max(initial=0)))
    return complement(union(complement(ranges, length), others), length)


def between(ranges: Ranges, start: int, stop: int) -> Ranges:
    """Their parts from `start` to `stop`, counted from `start`."""
    first, last = np.searchsorted(ranges[:, 1], start), np.searchsorted(ranges[:, 0], stop)
    return union(ranges[first:last].clip(start, stop) - start)


def contain(ranges: Ranges, positions: Offsets) -> Bool[np.ndarray, " positions"]:
    return np.equal(np.searchsorted(ranges.ravel(), positions, "right") % 2, 1)


def size(ranges: Ranges) -> int:
    return int((ranges[:, 1] - ranges[:, 0]).sum())
