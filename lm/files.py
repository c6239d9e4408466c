"""Writing files so that a crash leaves the old version or the new one, and reading them back."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm.errors import UserError, log

LOCK_FILE = ".lm-lock"


class NewerFormat(UserError):
    """A file from a later release. It is not damaged, so it must not be replaced or passed over."""


def cache_folder(kind: str) -> Path:
    """Where things that can be made again are kept: `$LM_CACHE`, or else `~/.cache/lm`."""
    root = os.environ.get("LM_CACHE")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lm")
    return Path(root).expanduser() / kind


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """One writer at a time. The system lets go of the lock if its process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if not wait:
            raise UserError(
                f"Another command is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        log.info("Waiting for another command that is writing to %s.", folder)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Puts a file's content, or a folder's list of names, on the disk, where the system can."""
    with suppress(PermissionError):  # Windows opens no folders.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EBADF, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


def output_kind(path: Path, kinds: Sequence[str]) -> str:
    """Which of these suffixes a file to be written has. One that cannot be written is refused."""
    kind = "html" if path.suffix.lower() == ".htm" else path.suffix.lower().removeprefix(".")
    if path.is_dir() or kind not in kinds:
        endings = "".join(f".{kind}, " for kind in kinds[:-1]) + f"or .{kinds[-1]}"
        raise UserError(f"--out must name a file that ends in {endings}, not {path}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {path}: {folder} is no folder that you may write in.")
    return kind


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    write_bytes(path, text.encode(encoding, "backslashreplace"))


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Reads a JSON file that `lm` wrote, and refuses a format from a later release."""
    record = read_json(path)
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise UserError(f"{path} has no format_version, so lm did not write it.")
    if record["format_version"] > newest:
        raise NewerFormat(
            f"{path} has format {record['format_version']}, and this release of lm reads up to "
            f"{newest}. Upgrade lm to open it."
        )
    return record


def digest(value: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
