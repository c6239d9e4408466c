"""Opening a file's bytes, through gzip, zstd, xz or bzip2 if it is compressed."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from xopen import xopen

from lm.errors import UserError
from lm.ingest.readers.members import File, Member, check_expansion, rewindable
from lm.ingest.readers.rows import Damaged

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_STARTS = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18", b"\xfd7zXZ", b"BZh")


def content_suffix(path: File) -> str:
    return name_suffix(path.name)


def name_suffix(name: str) -> str:
    """`.jsonl` for `a.JSONL` and for `a.jsonl.gz`."""
    stem, _, last = name.lower().rpartition(".")
    if stem and f".{last}" in SUFFIXES:
        stem, _, last = stem.rpartition(".")
    return f".{last}" if stem and last else ""


def plain_blocks(path: str | Path, size: int) -> Iterator[bytes]:
    """With half the system calls of `open`, which counts in a folder of many small files."""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            while block := os.read(descriptor, size):
                yield block
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_start(path: File, size: int) -> bytes:
    start = b""
    if isinstance(path, Path):
        for block in plain_blocks(path, size):
            start += block
            if len(start) >= size:
                break
        if not start.startswith(_STARTS):
            return start[:size]
    with open_bytes(path) as file:
        return file.read(size)


def is_compressed(path: File) -> bool:
    with _open(path) as file:
        return file.read(8).startswith(_STARTS)


@contextmanager
def open_bytes(path: File) -> Iterator[BinaryIO]:
    # Given no name, xopen goes by the content: browsers unpack a download, and keep its ".gz".
    named = "zst" if path.name.lower().endswith((".zst", ".zstd")) else None  # pzstd has no magic
    with _open(path) as file, xopen(file, "rb", threads=0, format=named) as opened:
        yield file if opened is file else guarded(path, opened, file.tell)


@contextmanager
def open_seekable(path: File) -> Iterator[BinaryIO]:
    """For formats that keep their index at the end."""
    with open_bytes(path) as file:
        if file.seekable():
            yield file
        else:
            with rewindable(file) as reopen:
                yield reopen()


def guarded(path: File, unpacked: Any, packed: Callable[[], int] | None = None) -> BinaryIO:
    """Names the file if it is damaged, or expands too far beyond the `packed` bytes read so far."""
    return io.BufferedReader(_Guarded(path, unpacked, packed))


def damaged(path: File | str, error: object) -> Damaged:
    return Damaged(f"{path} is damaged or cut short ({error!s:.100}).")


@contextmanager
def reading(path: File | str) -> Iterator[None]:
    """For a format's library, which has errors of its own."""
    try:
        yield
    except (UserError, ImportError):
        raise
    except Exception as error:
        raise damaged(path, error) from None


def _open(path: File) -> BinaryIO:
    if isinstance(path, Member):
        return path.open()
    try:
        return open(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


class _Guarded(io.RawIOBase):
    def __init__(self, path: File, unpacked: Any, packed: Callable[[], int] | None):
        self._path = path
        self._unpacked = unpacked
        self._packed = packed
        self._count = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._count

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._unpacked.readinto(buffer)
        except UserError:
            raise
        except Exception as error:  # Each format's library has errors of its own.
            raise damaged(self._path, error) from None
        self._count += count
        if self._packed:
            check_expansion(self._path, self._packed(), self._count)
        return count
