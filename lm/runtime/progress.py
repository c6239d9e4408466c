"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import logging
import sys
import threading
import time
from typing import ClassVar, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from lm.errors import escape, log

SECONDS_BETWEEN_LINES = 15
QUIET_SECONDS = 3.0


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class ProgressBar:
    """One that is opened inside another is drawn below it."""

    _shared: ClassVar[Progress | None] = None
    _lock = threading.Lock()

    def __init__(self, seconds_to_first_line: float = 5) -> None:
        self._next_line = time.monotonic() + seconds_to_first_line

    def __enter__(self) -> Self:
        with self._lock:
            self._bar = ProgressBar._shared or Progress(
                BarColumn(bar_width=16),
                TaskProgressColumn(),
                TextColumn("{task.description}", markup=False),
                console=Console(stderr=True, soft_wrap=True),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,
                disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
            )
            ProgressBar._shared = self._bar
            self._bar.add_task("starting", total=None)
            self._task = self._bar.tasks[-1]
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._bar.remove_task(self._task.id)
            if not self._bar.tasks:
                ProgressBar._shared = None
                self._bar.stop()

    def update(self, fraction: float | None, text: str, seconds_left: float | None = None) -> None:
        """With no `fraction`, the bar only pulses."""
        self._task.total = None if fraction is None else 1
        if seconds_left is not None:
            text += f", {duration(seconds_left)} left"
        self._bar.update(self._task.id, completed=fraction or 0, description=escape(text))
        if self._bar.disable and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES
            log.info("%s %s", "    " if fraction is None else f"{100 * fraction:3.0f}%", text)


class Activity:
    """Work that may be long. Once it is, a thread shows it, even while the work itself is stuck."""

    def __init__(self, text: str, total: float = 0):
        self.text, self.total, self.done = text, total, 0.0
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        self._started = time.monotonic()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def advance(self, amount: float) -> None:
        self.done += amount

    def _show(self) -> None:
        if self._ended.wait(QUIET_SECONDS):
            return
        with ProgressBar(seconds_to_first_line=0) as bar:
            while True:
                spent = time.monotonic() - self._started
                if 0 < self.done <= self.total:
                    bar.update(
                        self.done / self.total, self.text, spent * (self.total / self.done - 1)
                    )
                else:
                    bar.update(None, f"{self.text}, {duration(spent)} so far")
                if self._ended.wait(0.25):
                    return
