"""What is piped into a command is used or refused. One that is merely left open is left alone."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lm.errors import UserError, log

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "busybox")


def is_piped() -> bool:
    """Whether standard input is a pipe or a file, and not a terminal or nothing at all."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or _has_unread_text()


def is_named_by(name: str | Path | None) -> bool:
    """As `-`, or by a path such as /dev/stdin."""
    with suppress(AttributeError, OSError, ValueError):
        return str(name) == "-" or os.path.samestat(
            os.stat(name or ""), os.fstat(sys.stdin.fileno())
        )
    return False


@contextmanager
def refusing_unread(beside: str, advice: str, is_used: bool = False) -> Iterator[None]:
    """It looks before the work, and again after it, since a pipe's writer may be slow."""

    def check() -> None:
        if not is_used and _has_unread_text():
            raise UserError(
                f"Text is piped in beside {beside}, and is not used. {advice} If it is meant for "
                "another program, add < /dev/null."
            )

    if not is_used and _has_unread_text() and _is_shared_with_a_shell():
        log.info("Note: standard input is left to the shell's loop or script.")
        is_used = True
    check()
    yield
    check()


def _has_unread_text() -> bool:
    """It never waits, and takes nothing. A file that a loop has begun to read does not count."""
    with suppress(AttributeError, ImportError, OSError):
        import fcntl  # Windows has neither.
        import termios

        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > 0 and os.lseek(descriptor, 0, os.SEEK_CUR) == 0
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            waiting = fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))
            return int.from_bytes(waiting, sys.byteorder) > 1  # One byte is a stray Enter.
    return False


def _is_shared_with_a_shell() -> bool:
    """Whether a shell above this command has the same input, as in a `while read` loop.

    In `cat FILE | lm ...`, the shell gives the pipe to the command alone. Linux's /proc shows that.
    """
    with suppress(OSError):
        process, ours = Path("/proc", str(os.getppid())), os.fstat(sys.stdin.fileno())
        while os.path.samestat((process / "fd/0").stat(), ours):
            if (process / "exe").resolve().name in _SHELLS:
                return True
            process = Path("/proc", (process / "stat").read_text().rpartition(")")[2].split()[1])
    return False
