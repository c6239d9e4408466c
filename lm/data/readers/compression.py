"""Opening a file's bytes, through gzip, zstd, xz or bzip2 if it is compressed."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from xopen import xopen

from lm.errors import UserError

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
# Text shrinks 3 to 20 times. Far beyond that, a small file could fill the disk with tokens.
MAX_EXPANSION = 200
ALWAYS_ALLOWED = 32 << 20


def content_suffix(path: Path) -> str:
    """`.jsonl` for `a.JSONL` and for `a.jsonl.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in SUFFIXES else suffix


def check_expansion(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > max(ALWAYS_ALLOWED, MAX_EXPANSION * packed):
        raise UserError(
            f"{path} expands more than {MAX_EXPANSION} times, which lm refuses. If it really "
            "holds your text, save it without compression."
        )


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    # Given no name, xopen goes by the content: browsers unpack a download, and keep its ".gz".
    named = "zst" if path.suffix.lower().startswith(".zst") else None  # pzstd has no magic number
    with open(descriptor, "rb") as file, xopen(file, "rb", threads=0, format=named) as opened:
        yield file if opened is file else io.BufferedReader(_Limited(path, file, opened))


class _Limited(io.RawIOBase):
    def __init__(self, path: Path, packed: BinaryIO, unpacked: Any):
        self._path, self._packed, self._unpacked = path, packed, unpacked

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._unpacked.readinto(buffer)
        except Exception as error:  # Each format's library has errors of its own.
            raise UserError(f"{self._path} is damaged or cut short ({error}).") from None
        check_expansion(self._path, self._packed.tell(), self._unpacked.tell())
        return count
