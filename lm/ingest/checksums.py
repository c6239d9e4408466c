"""Hashing files' contents, without doing it again for files that have not changed."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from lm.files import cache_folder, digest
from lm.ingest.readers.compression import plain_blocks

# A file this fresh could change again without its times changing, on a coarse clock.
_SETTLED_NANOSECONDS = 3 * 10**9


def sha256(path: str | Path, advance: Callable[[int], None] = lambda _: None) -> str:
    """`advance` hears of the bytes read. `hashlib.file_digest` is slow to start on each file."""
    hasher = hashlib.sha256()
    for block in plain_blocks(path, 1 << 16):
        hasher.update(block)
        advance(len(block))
    return hasher.hexdigest()


def remembered(
    files: Iterable[tuple[str | Path, os.stat_result]], purpose: str, compute: Callable[[], str]
) -> str:
    """`compute()`, or what it gave before if these very files are untouched since."""
    signature = hashlib.sha256(purpose.encode())
    newest = 0
    for path, stat in files:
        # Tools can restore a modification time, but not a change time.
        identity = (os.fspath(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        signature.update(ascii(identity).encode())
        newest = max(newest, stat.st_ctime_ns)
    memo = cache_folder("checksums") / signature.hexdigest()[:32]
    with suppress(OSError):
        value, _, check = memo.read_text("ascii", "replace").rpartition("\n")
        if check == digest(value):  # A bad entry is made again.
            return value
    settled = time.time_ns() - newest > _SETTLED_NANOSECONDS
    value = compute()
    if settled:
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            # There may be thousands, and each checks itself, so none waits for the disk.
            memo.write_bytes(f"{value}\n{digest(value)}".encode())
    return value
