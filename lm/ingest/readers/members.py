"""A file inside an archive, which the readers take wherever they take a path."""

import io
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO

from lm.errors import UserError

# Text shrinks 3 to 20 times. Far beyond that, a small file could fill the disk with tokens.
MAX_EXPANSION = 200
ALWAYS_ALLOWED = 32 << 20
REWOUND_IN_MEMORY = 32 << 20


def check_expansion(path: "File", packed: int, unpacked: int) -> None:
    """All that an archive holds counts against the one file on disk, however it is nested."""
    if isinstance(path, Member):
        total = path.expansion
        total.unpacked += max(0, unpacked - path.counted)
        path.counted = max(path.counted, unpacked)
        packed = total.packed
        unpacked = total.unpacked
    if unpacked > max(ALWAYS_ALLOWED, MAX_EXPANSION * packed):
        outermost = path.expansion.path if isinstance(path, Member) else path
        raise UserError(
            f"{outermost} expands more than {MAX_EXPANSION} times, which lm refuses. If it really "
            "holds your text, save it without compression."
        )


@dataclass
class Expansion:
    path: Path | str  # of the outermost archive
    packed: int
    unpacked: int = 0


@dataclass(eq=False)
class Member:
    """It can be opened, any number of times, until its archive goes on to the next."""

    archive: "File"
    folders: tuple[str, ...]  # These and its name are shown and matched, and never opened.
    name: str
    size: int
    open: Callable[[], BinaryIO]
    expansion: Expansion
    counted: int = 0  # of its bytes, in `expansion`

    def __str__(self) -> str:
        return "/".join((str(self.archive), *self.folders, self.name))

    @property
    def depth(self) -> int:
        return 1 + (self.archive.depth if isinstance(self.archive, Member) else 0)


File = Path | Member


def is_outermost(path: File) -> bool:
    """Whether it lies in no archive."""
    return isinstance(path, Path) or path.depth == 0


def size_of(path: File) -> int:
    return path.size if isinstance(path, Member) else path.stat().st_size


@contextmanager
def rewindable(stream: IO[bytes]) -> Iterator[Callable[[], BinaryIO]]:
    """Gives readers of a stream that only goes forward. A long one waits in a nameless file."""
    with tempfile.SpooledTemporaryFile(REWOUND_IN_MEMORY) as kept:
        yield lambda: io.BufferedReader(_Rewound(stream, kept))


class _Rewound(io.RawIOBase):
    def __init__(self, stream: IO[bytes], kept: Any):
        self._stream = stream
        self._kept = kept
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._keep(math.inf)
        self._position = max(0, offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._keep(self._position + len(buffer))
        self._kept.seek(self._position)
        count: int = self._kept.readinto(buffer)
        self._position += count
        return count

    def _keep(self, size: float) -> int:
        end: int = self._kept.seek(0, os.SEEK_END)
        while end < size and (block := self._stream.read(1 << 20)):
            end += self._kept.write(block)
        return end
