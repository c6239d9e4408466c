"""Requests to stop or to save, on which all hosts must act at the same step."""

import signal
import time
from collections import deque
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from lm.planning.layout import Layout
from lm.runtime import hosts

FAILED = 255  # higher than any signal's number


class ControlFlags(NamedTuple):
    stop_signal: int = 0  # its number, or FAILED
    save: int = 0  # 1 once `checkpoint.minutes` have passed


class Control:
    def __init__(self, layout: Layout, minutes: float, signals: list[signal.Signals]):
        self.stop_signal = 0
        self.error: Exception | None = None  # this host's, which the others have yet to hear of
        self._seconds, self._signals = 60 * minutes, signals
        self._is_alone, self._lag = layout.hosts == 1, layout.steps_ahead
        self._unread: deque[Int[Array, " 2"]] = deque()
        self.restart_timer()

    def restart_timer(self) -> None:
        self._last_save = time.monotonic()

    def request(self) -> ControlFlags:
        """What this host asks of the others. The step returns each flag's maximum."""
        return ControlFlags() if self._is_alone else self._own_flags()

    def decide(self, requests: Int[Array, " 2"], is_pausing: bool) -> ControlFlags:
        """Reading a step's result waits for it, so the newest is left until training pauses."""
        self._unread.append(requests)
        flags = np.array(self._own_flags() if self._is_alone else ControlFlags())
        while len(self._unread) > (0 if is_pausing or flags.any() else self._lag):
            flags = np.maximum(flags, np.asarray(self._unread.popleft()))
        decided = ControlFlags(*flags.tolist())
        if decided.stop_signal == FAILED:  # Nothing is saved: that host may have had no batch.
            self.raise_errors()
        self.stop_signal = decided.stop_signal
        return decided

    def raise_errors(self) -> None:
        """Raises any host's `error` on all of them."""
        with hosts.together():
            if self.error:
                raise self.error

    def _own_flags(self) -> ControlFlags:
        if self.error:
            return ControlFlags(FAILED)
        is_time = hosts.is_first() and 0 < self._seconds <= time.monotonic() - self._last_save
        if is_time:
            self.restart_timer()
        return ControlFlags(self._signals[0] if self._signals else 0, is_time)
