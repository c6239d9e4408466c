"""One writer at a time in a folder."""

import errno
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from lm.errors import UserError, log
from lm.files import guarding, sync, temporaries

LOCK_FILE, LEASE_FILE = ".lm-lock", ".lm-lease"
LEASE_SECONDS = 20
# Lustre without flock, by its version, and NFS without lockd.
_NO_LOCKS = (errno.ENOSYS, errno.EINVAL, errno.ENOLCK, errno.ENOTSUP)


class LostLock(UserError):
    """Another command may be writing to the folder by now."""


class InUse(UserError):
    """Another command holds the folder."""


class _Lease:
    """A file that its holder keeps touching, and that others may take once it no longer does."""

    def __init__(self, folder: Path):
        self.path, self.token, self._is_lost = folder / LEASE_FILE, "", False
        self._renewed = (-math.inf, -math.inf)
        self.lock = SoftFileLease(self.path, lease_duration=LEASE_SECONDS, on_compromise=self._lose)

    def check(self) -> None:
        """A process that was suspended must not wait for its heartbeat to find the lease gone."""
        now = (time.monotonic(), time.time())  # The first stands still while a machine sleeps.
        age = max(after - before for before, after in zip(self._renewed, now, strict=True))
        if age > LEASE_SECONDS / 20 and not self._is_lost:
            with suppress(FileNotFoundError):
                os.utime(self.path)  # First, so that nobody can take it after it has been read.
            if self.is_published():
                self._renewed = now
            else:
                self._lose()
        if self._is_lost:
            raise LostLock(
                f"This command no longer holds {self.path}, so it has stopped writing there. "
                "Another may have taken the folder over while this one was suspended. If none is "
                "running, the same command resumes."
            )

    def is_published(self) -> bool:
        """A bucket gets a new file only once it is synced, and keeps the first of two that race."""
        try:
            sync(self.path, past_drive_cache=False)  # That is slow, and this comes each second.
            return self.token.encode() in self.path.read_bytes()
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.ENOENT):
                raise
            return False

    def _lose(self, *_: object) -> None:
        self._is_lost = True


@contextmanager
def locked(folder: Path, *, wait: bool = False, watch: bool = True) -> Iterator[None]:
    """A dead process's lock is free at once on its own machine, and soon after on the others.

    It takes the system's lock and a lease, since on some shared disks the system's lock holds on
    one machine only, and nothing tells those disks from the rest. Once the lease is lost, each
    write to the folder through `lm.files` raises `LostLock`.

    Only watching a lease for a while shows that its holder has died. Without `watch`, any lease
    counts as live.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        _take_system_lock(folder, wait, held)
        held.enter_context(guarding(folder, _take_lease(folder, wait, watch, held).check))
        for leftover in temporaries(folder):  # No other writer can be using one now.
            leftover.unlink(missing_ok=True)
        yield


def remove_if_empty(folder: Path) -> None:
    """For the lock's holder, if it made the folder and has nothing to leave there."""
    with suppress(OSError):
        if set(os.listdir(folder)) <= {LOCK_FILE, LEASE_FILE}:
            shutil.rmtree(folder)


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


def _take_lease(folder: Path, wait: bool, watch: bool, held: ExitStack) -> _Lease:
    lease = _Lease(folder)
    held.callback(lease.lock.release)
    while True:
        is_ours = _acquire(lease.lock, 0.2)
        if watch and not (is_ours or wait):
            log.info("Waiting %d s, to see whether %s is in use.", LEASE_SECONDS, lease.path)
            is_ours = _acquire(lease.lock, 1.2 * LEASE_SECONDS)
        if not is_ours:
            _wait_or_refuse(lease.lock, folder, wait)
        lease.token = str(lease.lock.token)
        if lease.is_published():
            return lease
        lease.lock.release()


def _wait_or_refuse(lock: BaseFileLock, folder: Path, wait: bool) -> None:
    if not wait:
        raise InUse(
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
