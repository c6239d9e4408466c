"""A folder of files that several machines use, on a disk or in a bucket.

A file appears whole or not at all, and writing it again replaces it. Names are relative, with `/`
between their parts.
"""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from lm.errors import UserError
from lm.files import replacing, temporaries
from lm.network.hub import Unavailable

FILES_AT_ONCE = 4


class Absent(UserError):
    """A file that is not there."""


class Outage(Unavailable):
    """The storage gave no answer now, which says nothing of what it holds."""


class Listed(NamedTuple):
    size: int
    version: str  # It changes when the file does.


class ByteRange(NamedTuple):
    name: str
    start: int
    stop: int


def transfer_each(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    """A few at a time, since one connection to a bucket is slower than a machine's network."""
    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    try:
        list(pool.map(transfer, names))
    finally:
        pool.shutdown(cancel_futures=True)


class Storage(ABC):
    @abstractmethod
    def __truediv__(self, name: str) -> Self:
        """A folder within it, which need not exist."""

    @abstractmethod
    def listing(self) -> dict[str, Listed]:
        """Every file, in subfolders too."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def read_present(self, names: Sequence[str]) -> dict[str, bytes]:
        """Those of many small files that are there."""

    @abstractmethod
    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]: ...

    @abstractmethod
    def reading(self, name: str) -> AbstractContextManager[Path]:
        """A file as a local one, which must not be changed."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[Path]:
        """A local file to write, which gets that name if the block succeeds."""

    @abstractmethod
    def download(self, name: str, path: Path) -> None:
        """A failure may leave a part of it at `path`."""

    @abstractmethod
    def upload(self, path: Path, name: str) -> None: ...

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """Those that are not there are passed over."""

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as path:
            path.write_bytes(data)

    def clear(self) -> None:
        self.remove(self.listing())


@dataclass(frozen=True)
class DiskFolder(Storage):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    def listing(self) -> dict[str, Listed]:
        def unless_gone(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        found = {}
        for folder, _, names in os.walk(self.path, onerror=unless_gone):
            for path in {Path(folder, name) for name in names} - set(temporaries(Path(folder))):
                with suppress(FileNotFoundError):
                    stat = path.stat()
                    name = path.relative_to(self.path).as_posix()
                    found[name] = Listed(stat.st_size, str(stat.st_mtime_ns))
        return found

    def read(self, name: str) -> bytes:
        with self.reading(name) as path:
            return path.read_bytes()

    def read_present(self, names: Sequence[str]) -> dict[str, bytes]:
        found = {}
        for name in names:
            with suppress(FileNotFoundError):
                found[name] = (self.path / name).read_bytes()
        return found

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        parts = []
        for name, start, stop in ranges:
            with self.reading(name) as path, path.open("rb") as file:
                file.seek(start)
                parts.append(file.read(stop - start))
        return parts

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        if not (path := self.path / name).is_file():
            raise Absent(f"{path} is missing.")
        yield path

    def writing(self, name: str) -> AbstractContextManager[Path]:
        return replacing(self.path / name)

    def download(self, name: str, path: Path) -> None:
        with self.reading(name) as source:
            shutil.copyfile(source, path)

    def upload(self, path: Path, name: str) -> None:
        with self.writing(name) as copy:
            shutil.copyfile(path, copy)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            for folder in Path(name).parents[:-1]:  # A bucket has no empty folders either.
                with suppress(OSError):
                    (self.path / folder).rmdir()

    def clear(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
