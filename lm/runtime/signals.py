"""Turning Ctrl-C, SIGTERM and a hang-up into a request to stop, so that the loop can save first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[signal.Signals]]:
    """Yields a list that gains each signal. The process exits when the block ends."""
    received: list[signal.Signals] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def defer(number: int, _: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        received.append(signal.Signals(number))

    known = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
    wanted = [number for number in known if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, defer) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if received:
        if callable(signal.getsignal(received[0])):
            signal.raise_signal(received[0])
        # The default action would close no log, and a container's first process ignores it.
        raise SystemExit(128 + received[0])
