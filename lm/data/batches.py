"""Cutting tokens into windows, and ordering them by arithmetic alone.

The batch at a step depends on the tokens, the seed and the step. There is no table and no cursor,
so a run resumes at once, on any number of devices or hosts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Int, UInt64

from lm.data.tokens import Tokens
from lm.errors import UserError, some

Item = TypeVar("Item")


class Batch(NamedTuple):
    inputs: Int[np.ndarray, "*rows time"]
    targets: Int[np.ndarray, "*rows time"]
    scored: Bool[np.ndarray, "*rows time"]
    rows: Int[np.ndarray, "*rows"]  # each row's place in the global batch, which seeds its dropout


def shuffled(
    places: Int[np.ndarray, " rows"], count: int, seed: int, epochs: Int[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"]:
    """What stands at these places of each epoch's permutation of 0 to `count` - 1.

    A Feistel network permutes a power of four; what lands beyond `count` goes through it again.
    """
    half = np.uint64(max(2, -(-(count - 1).bit_length() // 2)))
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    keys = _mix(_mix(np.full(len(places), seed, np.uint64)) + epochs.astype(np.uint64))
    values, outside = places.astype(np.uint64), np.ones(len(places), bool)
    while outside.any():
        left, right, key = values[outside] >> half, values[outside] & low_bits, keys[outside]
        for _ in range(6):
            key = _mix(key)
            left, right = right, left ^ (_mix(key + right) & low_bits)
        values[outside] = (left << half) | right
        outside = values >= count
    return values.astype(np.int64)


def _mix(x: UInt64[np.ndarray, " rows"]) -> UInt64[np.ndarray, " rows"]:
    """SplitMix64. NumPy's generators may change between releases, and a run's order must not."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


class TrainingBatches:
    def __init__(self, tokens: Tokens, context: int, batch_size: int, seed: int):
        if len(tokens) <= context:
            raise UserError(
                f"The training split has {some(len(tokens), 'token')}, and sequences of {context} "
                f"need at least {context + 1:,}. Add text, or shorten model.context."
            )
        self.windows = (len(tokens) - 1) // context
        self._tokens, self._context, self._batch_size, self._seed = (
            tokens,
            context,
            batch_size,
            seed,
        )

    def at(self, step: int, rows: Sequence[int] | None = None) -> Batch:
        """The batch of a step, counted from 1, or only the rows that one host needs."""
        chosen = np.array(range(self._batch_size) if rows is None else rows, np.int64)
        epochs, places = np.divmod((step - 1) * self._batch_size + chosen, self.windows)
        windows = shuffled(places, self.windows, self._seed, epochs)
        return _read(self._tokens, self._context, windows, chosen)


def validation_batches(
    tokens: Tokens,
    context: int,
    batch_size: int,
    most_tokens: int,
    rows: Sequence[int] | None = None,
) -> Iterator[Batch]:
    """Scores each token but the first once, or beyond `most_tokens`, evenly spaced windows."""
    total = -(-(len(tokens) - 1) // context)
    count = min(total, -(-most_tokens // context))
    for start in range(0, count, batch_size):
        chosen = np.array(range(batch_size) if rows is None else rows, np.int64)
        chosen = chosen[start + chosen < count]
        yield _read(tokens, context, (start + chosen) * total // count, chosen)


def read_ahead(read: Callable[[int], Item], steps: Iterable[int]) -> Iterator[Item]:
    """Reads each step's item in a thread, while the caller works on the one before."""
    with ThreadPoolExecutor(1) as pool:
        current: Future[Item] | None = None
        for step in steps:
            current, previous = pool.submit(read, step), current
            if previous:
                yield previous.result()
        if current:
            yield current.result()


def _read(
    tokens: Tokens, context: int, windows: Int[np.ndarray, " rows"], rows: Int[np.ndarray, " rows"]
) -> Batch:
    ids = np.zeros((len(windows), context + 1), np.int32)
    scored = np.zeros((len(windows), context), bool)
    for row, window in enumerate(windows.tolist()):
        found = tokens.read(window * context, (window + 1) * context + 1)
        ids[row, : len(found)] = found
        scored[row, : len(found) - 1] = True
    return Batch(ids[:, :-1], ids[:, 1:], scored, rows.astype(np.int32))
