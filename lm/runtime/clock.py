"""The clock of a run that must end on time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

LAUNCH_SECONDS = 0.3  # that Python takes to reach a command


class Clock(NamedTuple):
    began: float
    is_of_a_command: bool  # which goes on to show a sample

    def elapsed(self) -> float:
        return now() - self.began


_of_the_command: ContextVar[Clock | None] = ContextVar("clock", default=None)


def now() -> float:
    return time.perf_counter()


def start_clock() -> Clock:
    """A new one, or within `timing_the_command`, that command's."""
    return _of_the_command.get() or Clock(now(), is_of_a_command=False)


@contextmanager
def timing_the_command() -> Iterator[None]:
    """A command's time includes the seconds that JAX takes to load."""
    token = _of_the_command.set(Clock(now() - LAUNCH_SECONDS, is_of_a_command=True))
    try:
        yield
    finally:
        _of_the_command.reset(token)
