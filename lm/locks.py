"""One writer at a time in a folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

from lm.errors import UserError, log
from lm.files import temporaries

LOCK_FILE, LEASE_FILE = ".lm-lock", ".lm-lease"
LEASE_SECONDS = 20
# Lustre without flock, by its version, and NFS without lockd.
_NO_LOCKS = (errno.ENOSYS, errno.EINVAL, errno.ENOLCK, errno.ENOTSUP)


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """A process that dies loses its lock at once, or where the disk has no locks, soon after."""
    folder.mkdir(parents=True, exist_ok=True)
    lock: BaseFileLock = FileLock(folder / LOCK_FILE, fallback_to_soft=False)
    try:
        is_ours = _acquire(lock, 0)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        # A file that its holder keeps touching, and that others may take once it no longer does.
        lock = SoftFileLease(folder / LEASE_FILE, lease_duration=LEASE_SECONDS, on_compromise=_warn)
        if not (is_ours := _acquire(lock, 0.2)):
            log.info("Waiting %d s, to see whether %s is in use.", LEASE_SECONDS, lock.lock_file)
            is_ours = _acquire(lock, 1.2 * LEASE_SECONDS)
    if not is_ours:
        if not wait:
            raise UserError(
                f"Another command is writing to {folder}, and holds {lock.lock_file}. Wait for it, "
                "or choose another --out. If none is running, delete that file."
            )
        log.info("Waiting for another command that is writing to %s.", folder)
        lock.acquire()
    try:
        for leftover in temporaries(folder):  # No other writer can be using one now.
            leftover.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def _acquire(lock: BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    return True


def _warn(loss: LeaseCompromise) -> None:
    log.error("Warning: lost %s. If another command now writes there, stop one.", loss.lock_file)
