"""One writer at a time in a folder."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

from lm.errors import UserError, log
from lm.files import sync, temporaries

LOCK_FILE, LEASE_FILE = ".lm-lock", ".lm-lease"
LEASE_SECONDS = 20
# Lustre without flock, by its version, and NFS without lockd.
_NO_LOCKS = (errno.ENOSYS, errno.EINVAL, errno.ENOLCK, errno.ENOTSUP)


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """A dead process's lock is free at once on its own machine, and soon after on the others.

    It takes the system's lock and a lease, since on some shared disks the system's lock holds on
    one machine only, and nothing tells those disks from the rest.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        _take_system_lock(folder, wait, held)
        _take_lease(folder, wait, held)
        for leftover in temporaries(folder):  # No other writer can be using one now.
            leftover.unlink(missing_ok=True)
        yield


def _take_system_lock(folder: Path, wait: bool, held: ExitStack) -> None:
    """Unlike a lease, it does not expire while its holder is suspended."""
    lock = FileLock(folder / LOCK_FILE, fallback_to_soft=False)
    held.callback(lock.release)
    try:
        if not _acquire(lock, 0):
            _wait_or_refuse(lock, folder, wait)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise


def _take_lease(folder: Path, wait: bool, held: ExitStack) -> None:
    """A file that its holder keeps touching, and that others may take once it no longer does."""
    path = folder / LEASE_FILE
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, on_compromise=_warn)
    held.callback(lease.release)
    while True:
        is_ours = _acquire(lease, 0.2)
        if not (is_ours or wait):
            log.info("Waiting %d s, to see whether %s is in use.", LEASE_SECONDS, path)
            is_ours = _acquire(lease, 1.2 * LEASE_SECONDS)
        if not is_ours:
            _wait_or_refuse(lease, folder, wait)
        if _is_published(path, str(lease.token)):
            return
        lease.release()


def _is_published(lease: Path, token: str) -> bool:
    """A bucket gets a new file only once it is synced, and keeps the first of two that race."""
    try:
        sync(lease)
        return token.encode() in lease.read_bytes()
    except OSError as error:
        if error.errno not in (errno.ESTALE, errno.ENOENT):
            raise
        return False


def _wait_or_refuse(lock: BaseFileLock, folder: Path, wait: bool) -> None:
    if not wait:
        raise UserError(
            f"Another command is writing to {folder}, and holds {lock.lock_file}. Wait for it, "
            "or choose another --out. If none is running, delete that file."
        )
    log.info("Waiting for another command that is writing to %s.", folder)
    lock.acquire(poll_interval=LEASE_SECONDS / 40)  # On a bucket, each look is a request.


def _acquire(lock: BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    return True


def _warn(loss: LeaseCompromise) -> None:
    log.error("Warning: lost %s. If another command now writes there, stop one.", loss.lock_file)
