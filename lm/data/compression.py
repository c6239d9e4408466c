"""Opening a file's bytes, through gzip or zstd if it is compressed."""

import gzip
import io
import sys
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from lm.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Text shrinks 3 to 20 times. Far beyond that, a small file could fill the disk with tokens.
MOST_EXPANSION = 200
ALWAYS_ALLOWED = 32 << 20


def content_suffix(path: Path) -> str:
    """`.jsonl` for `a.JSONL` and for `a.jsonl.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in (".gz", ".gzip", ".zst", ".zstd") else suffix


def check_expansion(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > max(ALWAYS_ALLOWED, MOST_EXPANSION * packed):
        raise UserError(
            f"{path} expands more than {MOST_EXPANSION} times, which lm refuses. If it really "
            "holds your text, save it without compression."
        )


def open_bytes(path: Path) -> BinaryIO:
    """Compression is told by the content, since browsers unpack downloads and keep the name."""
    try:
        file = open(path, "rb")  # noqa: SIM115 (the caller closes it)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    start = file.peek(4)[:4]
    if start.startswith(b"\x1f\x8b\x08"):
        return io.BufferedReader(_Unpacking(path, file, gzip.GzipFile(fileobj=file)))
    if start in (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"):  # pzstd starts with the second
        return io.BufferedReader(_Unpacking(path, file, zstd.ZstdFile(file)))
    return file


class _Unpacking(io.RawIOBase):
    def __init__(self, path: Path, packed: BinaryIO, unpacked: io.BufferedIOBase):
        self._path, self._packed, self._unpacked = path, packed, unpacked

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._unpacked.readinto(buffer)
        except (EOFError, OSError, zlib.error, zstd.ZstdError) as error:
            raise UserError(f"{self._path} is damaged or cut short ({error}).") from None
        check_expansion(self._path, self._packed.tell(), self._unpacked.tell())
        return count

    def close(self) -> None:
        self._unpacked.close()
        self._packed.close()
        super().close()
