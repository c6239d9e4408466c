"""The command's end of the process in which an executor runs."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

from lm.data.workers.options import ExecutorName
from lm.data.workers.task import ERROR_MARK, TaskStep

SECONDS_TO_END = 30
_LINES_SHOWN = 8


class LaunchOrder(NamedTuple):
    name: str  # which no other round has
    executor: ExecutorName
    workers: int
    step: TaskStep
    logs: str  # the folder for datatrove's own files


class Launcher:
    def __init__(self, executor: ExecutorName):
        self._folder = tempfile.TemporaryDirectory(prefix="lm-", ignore_cleanup_errors=True)
        self.scratch = Path(self._folder.name)
        self._connection, theirs = Pipe()
        environment = dict(os.environ)
        if executor == "local":  # What a killed worker leaves goes with this folder.
            environment["TMPDIR"] = str(self.scratch)
        # -P keeps the user's own files, such as random.py, from being imported.
        command = [sys.executable, "-P", "-m", "lm.data.workers.executors"]
        command += [str(theirs.fileno()), str(self.scratch)]
        with theirs, (self.scratch / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start(self, order: LaunchOrder) -> None:
        with suppress(OSError):  # `has_ended` will say so.
            self._connection.send(order)

    def has_ended(self, seconds: float) -> bool:
        """Whether the executor has returned or died, within so long."""
        return self._connection.poll(seconds) or self._process.poll() is not None

    def has_returned(self) -> bool:
        """Once for each order. If so, it can take another."""
        with suppress(EOFError, OSError):
            return self._connection.poll() and bool(self._connection.recv())
        return False

    def was_killed(self) -> bool:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(1) < 0
        return False

    def last_words(self) -> str:
        lines = (self.scratch / "log").read_text(errors="replace").strip().splitlines()
        errors = [line for line in lines if line.startswith(ERROR_MARK)]
        return errors[-1] if errors else "\n".join(lines[-_LINES_SHOWN:])

    def close(self) -> None:
        """Ends it, with any tasks that are still running."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_END)
        with suppress(ProcessLookupError, PermissionError):  # If it was killed, its workers live.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._folder.cleanup()
