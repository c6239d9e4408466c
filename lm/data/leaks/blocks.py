"""Reading a stream as letters, a block at a time and in threads."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool

from lm.data.leaks.letters import Letters, Speller
from lm.data.leaks.ranges import Offsets
from lm.data.leaks.stream import TokenStream
from lm.runtime.progress import Activity

T = TypeVar("T")
BLOCK = 1 << 16  # tokens at once
MARGIN = 1 << 11  # those that are read on each side of them
THREADS = min(8, os.cpu_count() or 1)


class LetterBlock(NamedTuple):
    start: int  # of the tokens that it answers for
    stop: int
    offset: int  # of its first token, in the margin
    letters: Letters

    def tokens_at(self, positions: Offsets) -> Offsets:
        tokens: Offsets = self.offset + self.letters.token_at(positions)
        return tokens

    def owns(self, positions: Offsets) -> Bool[np.ndarray, " positions"]:
        tokens = self.tokens_at(positions)
        return (self.start <= tokens) & (tokens < self.stop)


class BlockReader:
    def __init__(self) -> None:
        self._spellers: dict[str, Speller] = {}  # by their tokenizers' fingerprints

    def read(self, stream: TokenStream, start: int) -> LetterBlock:
        if (name := stream.tokenizer.fingerprint) not in self._spellers:
            self._spellers[name] = Speller(stream.tokenizer)
        offset = max(0, start - MARGIN)
        stop = min(len(stream), start + BLOCK)
        letters = self._spellers[name].spell(stream.read(offset, stop + MARGIN))
        return LetterBlock(start, stop, offset, letters)

    def map(self, work: Callable[[LetterBlock], T], stream: TokenStream) -> Iterator[T]:
        """In order. NumPy lets go of the GIL, so threads share the work."""
        starts = range(0, len(stream), BLOCK)
        activity = Activity("looking for held-out text in the training text", len(starts))
        with activity, ThreadPoolExecutor(THREADS) as pool:
            for first in range(0, len(starts), 8 * THREADS):
                some = starts[first : first + 8 * THREADS]
                yield from pool.map(lambda start: work(self.read(stream, start)), some)
                activity.advance(len(some))
