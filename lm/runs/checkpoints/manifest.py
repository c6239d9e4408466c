"""What a checkpoint says of itself: its run, its arrays, and its files' checksums.

Orbax notices no flipped bit. Checksums are of files, so they can be checked under any layout.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from lm import upgrades
from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.files import read_json, sync, write_json
from lm.records import NewerFormat, Record, read_record, validated

FORMAT_VERSION = 3
MANIFEST = "lm-checkpoint.json"
COMMIT_FILE = "commit_success.txt"  # It is added last.
_CHECKSUMS = "lm-checksums"
_BLOCK_BYTES = 1 << 20


class UnusableCheckpoint(UserError):
    """A checkpoint that is damaged, or is not this run's. An earlier one may serve."""


class UnreadableCheckpoint(UserError):
    """The disk failed, which says nothing about the checkpoint."""


class Identity(Record):
    run: str
    step: NonNegativeInt
    model: ModelConfig
    tokenizer: str  # its fingerprint
    base: str | None = None  # the fingerprint of the model that LoRA adapts


class StoredArray(Record):
    shape: tuple[PositiveInt, ...]
    dtype: Annotated[str, Field(pattern=r"^(b?float|u?int)\d+$|^bool$")]
    crc32: int | None = None  # where the manifest's checksums are of arrays


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    identity: Identity | Literal["anonymous"]
    hosts: PositiveInt  # that wrote it
    checksums_of: Literal["files", "arrays"]
    arrays: dict[str, dict[str, StoredArray]]  # by group, then by name


class Checksum(Record):
    bytes: NonNegativeInt
    crc32: int


class Checksums(Record):
    files: dict[str, Checksum]  # by path within the checkpoint


def read_manifest(folder: Path) -> Manifest:
    """It is checked before it is believed: a flipped bit could make it look like another run's."""
    with reading(folder):
        if (path := _checksums_file(folder, "parameters", 0)).exists():
            known = _read_checksums(path).get(MANIFEST)
            if known and _checksum(folder / MANIFEST) != known:
                raise UserError(f"{MANIFEST} fails its checksum")
        return read_record(folder / MANIFEST, Manifest, FORMAT_VERSION, upgrades.checkpoint)


def is_of_earlier_release(folder: Path) -> bool:
    return upgrades.may_be_an_uncopied_base(read_json(folder / MANIFEST))


def write_checksums(folder: Path, group: str, host: int) -> None:
    """Of the group's files that this host wrote, which it also puts safely on the disk."""

    def writer(path: Path) -> int:  # Orbax names it in the path. Host 0 writes the rest.
        named = re.search(r"process_(\d+)", str(path.relative_to(folder)))
        return int(named[1]) if named else 0

    paths = [folder / MANIFEST, *(folder / group).rglob("*")]
    own = [path for path in paths if writer(path) == host and _CHECKSUMS not in path.name]
    files = {path.relative_to(folder).as_posix(): _checksum(path) for path in own if path.is_file()}
    write_json(_checksums_file(folder, group, host), Checksums(files=files).model_dump())
    for path in [*own, folder / group]:
        sync(path)


def verify(folder: Path, manifest: Manifest, groups: Sequence[str], host: int, hosts: int) -> None:
    """Checks this host's share of the files. The hosts need not be those that wrote them."""
    with reading(folder):
        files: dict[str, Checksum] = {}
        for group in groups:
            for writer in range(manifest.hosts):
                files |= _read_checksums(_checksums_file(folder, group, writer))
        for name in sorted(files, key=lambda name: files[name].bytes)[host::hosts]:
            if _checksum(folder / name) != files[name]:
                raise UserError(f"{name} fails its checksum")


def verify_copy(folder: Path, manifest: Manifest, groups: Sequence[str] | None = None) -> None:
    """Checks all the files of those groups, or of every group, on one host.

    Checksums of arrays can be checked only once those are loaded.
    """
    if manifest.checksums_of == "files":
        verify(folder, manifest, groups or list(manifest.arrays), 0, 1)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Tells damage from a disk that fails."""
    try:
        yield
    except (NewerFormat, MemoryError, ImportError):
        raise
    except Exception as error:  # Orbax raises a bare Exception for missing data.
        if isinstance(error, OSError) and not isinstance(error, _MISSING):
            raise unreadable(folder, error) from None
        if "RESOURCE_EXHAUSTED" in f"{error} {error.__cause__}":
            raise MemoryError from None
        raise UnusableCheckpoint(f"{folder} is damaged ({gist(error)}).") from None


_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def unreadable(folder: Path, error: OSError) -> UnreadableCheckpoint:
    return UnreadableCheckpoint(
        f"Cannot read {error.filename or folder} ({error.strerror}). Try again, or move that "
        "checkpoint away to use an earlier one."
    )


def gist(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error).removesuffix(".")
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"{error.filename} is missing"
    text = " ".join(str(error.__cause__ or error).split())
    # TensorStore gives the cause after a long path, and then its own settings.
    return re.sub(r'(local file )?"[^"]*"| \[\w[\w ]*=.*', "", text)[:240] or repr(error)


def _checksums_file(folder: Path, group: str, host: int) -> Path:
    return folder / group / f"{_CHECKSUMS}-{host}.json"


def _read_checksums(path: Path) -> dict[str, Checksum]:
    """The manifest's version covers this file."""
    return validated(read_json(path), Checksums, path).files


def _checksum(path: Path) -> Checksum:
    size = crc32 = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
    return Checksum(bytes=size, crc32=crc32)
