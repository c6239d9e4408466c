"""Token ids on disk, seen as one long array however many files hold them."""

import hashlib
import os
import threading
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from jaxtyping import Int

from lm.errors import UserError
from lm.runtime.progress import Activity

MARK_KINDS = 4  # A store of examples has a byte beside each token, which says what it is part of.
_BLOCK_TOKENS = 1 << 20
_OPEN_FILES = 200  # macOS allows 256, and each thread that reads may hold one more.
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Span:
    """Consecutive ids in one file."""

    path: Path
    dtype: str  # NumPy's spelling, such as "<u2"
    offset: int  # in bytes
    count: int

    def part(self, start: int, stop: int) -> "Span":
        skipped = start * np.dtype(self.dtype).itemsize
        return Span(self.path, self.dtype, self.offset + skipped, stop - start)

    def is_followed_by(self, other: "Span") -> bool:
        return self.part(self.count, self.count + other.count) == other


class Tokens:
    """Any number of threads may read at once."""

    def __init__(self, spans: Sequence[Span], vocab_size: int):
        self.spans = [span for span in spans if span.count]
        self.vocab_size = vocab_size
        self._starts = [0, *accumulate(span.count for span in self.spans)]
        self._opened = lru_cache(_OPEN_FILES)(_OpenFile)
        self._first_seen: dict[Path, tuple[int, int]] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def between(self, start: int, stop: int) -> list[Span]:
        return [self.spans[n].part(low, high) for n, low, high in self._cover(start, stop)]

    def part(self, start: int, stop: int) -> "Tokens":
        """It shares these open files, so that many parts do not use up the process's."""
        part = Tokens(self.between(start, stop), self.vocab_size)
        part._opened = self._opened
        part._first_seen = self._first_seen
        return part

    def read(self, start: int, stop: int) -> Int[np.ndarray, " tokens"]:
        parts = [self._read(span) for span in self.between(start, stop)]
        return np.concatenate([np.zeros(0, np.int32), *parts], dtype=np.int32, casting="unsafe")

    def blocks(self) -> Iterator[Int[np.ndarray, " tokens"]]:
        """All ids in order."""
        for span in self.spans:
            for start in range(0, span.count, _BLOCK_TOKENS):
                yield self._read(span.part(start, min(span.count, start + _BLOCK_TOKENS)))

    def _read(self, span: Span) -> Int[np.ndarray, " tokens"]:
        """Not through a memory map, which kills the process if its file is cut short."""
        size = span.count * np.dtype(span.dtype).itemsize
        try:
            file = self._opened(span.path)
            data = file.read(span.offset, size)
            now = file.signature()
        except OSError as error:
            problem = f"can no longer be read ({error.strerror})"
        else:
            if len(data) == size and self._first_seen.setdefault(span.path, now) == now:
                return self._checked(np.frombuffer(data, span.dtype), span)
            problem = "was changed while it was in use"
        raise UserError(f"{span.path} {problem}. Put the tokens back, and repeat the command.")

    def _cover(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        n = bisect_right(self._starts, start) - 1
        stop = min(stop, len(self))
        while start < stop:
            end = min(stop, self._starts[n + 1])
            yield n, start - self._starts[n], end - self._starts[n]
            n += 1
            start = end

    def _checked(self, ids: Int[np.ndarray, " tokens"], span: Span) -> Int[np.ndarray, " tokens"]:
        # JAX would not raise for a bad id: it would train on NaN, or on the wrong row.
        for extreme in (int(ids.min()), int(ids.max())):
            if not 0 <= extreme < self.vocab_size:
                raise UserError(
                    f"{span.path} holds the id {extreme}, but the tokenizer's ids run from 0 to "
                    f"{self.vocab_size - 1}. Name the tokenizer that made the file."
                )
        return ids


def merged(spans: Iterable[Span]) -> list[Span]:
    """The same ids in as few spans as will hold them."""
    fewer: list[Span] = []
    for span in spans:
        if fewer and fewer[-1].is_followed_by(span):
            fewer[-1] = fewer[-1].part(0, fewer[-1].count + span.count)
        else:
            fewer.append(span)
    return fewer


def joined(parts: Sequence[Tokens]) -> Tokens:
    return Tokens([span for part in parts for span in part.spans], parts[0].vocab_size)


def fingerprint(*parts: Tokens) -> str:
    """The SHA-256 of the ids as little-endian uint32, so no file layout or id width changes it."""
    hasher = hashlib.sha256()
    with Activity("checking the tokens", sum(map(len, parts))) as activity:
        for ids in (ids for tokens in parts for ids in tokens.blocks()):
            hasher.update(ids.astype("<u4").data)
            activity.advance(len(ids))
    return hasher.hexdigest()


class _OpenFile:
    """It stays open, so on most disks, deleting or replacing the file does not disturb a run."""

    def __init__(self, path: Path):
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._seeking = threading.Lock()
        self._sampled = (-1, -1, 0)  # its size, time and checksum, which threads replace as one

    def read(self, offset: int, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := self._read_some(offset + len(data), size - len(data))):
            data += more
        return data

    def signature(self) -> tuple[int, int]:
        """Of its size and its first bytes, since clusters touch files to keep them from a purge."""
        stat = os.fstat(self._file.fileno())
        size, modified, checksum = self._sampled
        if (stat.st_size, stat.st_mtime_ns) != (size, modified):
            checksum = zlib.crc32(self.read(0, _SAMPLE_BYTES))
            self._sampled = stat.st_size, stat.st_mtime_ns, checksum
        return stat.st_size, checksum

    def _read_some(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self._file.fileno(), size, offset)
        with self._seeking:  # On Windows, the threads share the file's one position.
            self._file.seek(offset)
            return self._file.read(size)


NO_MARKS = Tokens([], MARK_KINDS)  # those of documents
