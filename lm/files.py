"""Writing files so that a crash leaves the old version or the new one, and reading them back."""

import errno
import hashlib
import io
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakSet

from lm.errors import UserError

_guards: list[tuple[Path, Callable[[], None]]] = []  # of the folders that this process has locked
_open_files: "WeakSet[_GuardedFile]" = WeakSet()


def full_path(path: str | os.PathLike[str]) -> Path:
    """With no `~` or `..` left. Links are not followed, so a folder keeps its given name."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def checkpoint_parts(path: Path) -> tuple[Path, str] | None:
    """The run's folder and the step, if a path has the form RUN/checkpoints/STEP."""
    return (path.parent.parent, path.name) if path.parent.name == "checkpoints" else None


def cache_folder(kind: str) -> Path:
    """Where things that can be made again are kept: `$LM_CACHE`, or else `~/.cache/lm`."""
    root = os.environ.get("LM_CACHE")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lm")
    return Path(root).expanduser() / kind


@contextmanager
def guarding(folder: Path, check: Callable[[], None]) -> Iterator[None]:
    """Within the block, `check` may refuse any write to the folder."""
    _guards.append(guard := (full_path(folder), check))
    try:
        yield
    finally:
        for file in list(_open_files):  # Python would write their buffers when it frees them.
            if file.path.is_relative_to(guard[0]):
                file.close()
        _guards.remove(guard)


def check_lock(path: Path) -> None:
    """Raises if the path is in a folder whose lock was lost. It goes before each change there."""
    path = full_path(path)
    for folder, check in list(_guards):
        if path.is_relative_to(folder):
            check()


class _GuardedFile(io.FileIO):
    def __init__(self, path: Path, mode: str):
        super().__init__(path, mode)
        self.path = full_path(path)
        _open_files.add(self)

    def write(self, data: Any, /) -> int:
        check_lock(self.path)
        return super().write(data)


def open_guarded(path: Path, mode: str, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> BinaryIO:
    """A file to read and write, whose buffer never reaches a folder whose lock was lost."""
    check_lock(path)
    return io.BufferedRandom(_GuardedFile(path, mode), buffer_size)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name, which becomes `path` only if the block succeeds."""
    check_lock(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        check_lock(path)  # The next holder of the lock removes the temporary file too.
        with temporary.open("r+b") as file:
            sync_open_file(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def temporaries(folder: Path, pattern: str = "*") -> Iterator[Path]:
    """Those of `replacing`, for names that match. A process that is killed leaves them behind."""
    return folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.tmp")


def sync(path: Path, *, past_drive_cache: bool = True) -> None:
    """Puts a file's content, or a folder's list of names, on the disk, where the system can."""
    with suppress(PermissionError):  # Windows opens no folders.
        # It also flushes only a file that is open for writing.
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            if past_drive_cache:
                sync_open_file(descriptor)
            else:
                os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EBADF, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


def sync_open_file(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's own cache, which a power cut empties."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # as on a share
                raise
    os.fsync(descriptor)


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
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def digest(value: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
