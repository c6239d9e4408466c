"""Hiding a slow disk: a batch's rows are read side by side, and batches before they are needed.

The threads are daemons, unlike a `ThreadPoolExecutor`'s, so that a mount which hangs cannot keep
the process from exiting.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Generic, NamedTuple, Self, TypeVar

T = TypeVar("T")

BATCHES_AHEAD = 4
READING_THREADS = 32
SECONDS_BEFORE_THREADS = 0.005
SECONDS_TO_STOP = 1


def read_all(reads: Sequence[Callable[[], T]]) -> list[T]:
    """Their results in order, or the error of the first that fails.

    They run in turn until that has involved some waiting. On files that the system has in memory,
    threads would only compete for the GIL.
    """
    results: list[T] = []
    start = _seconds_not_computing()
    for read in reads:
        if _seconds_not_computing() - start > SECONDS_BEFORE_THREADS:
            return results + _read_in_threads(reads[len(results) :])
        results.append(read())
    return results


def _seconds_not_computing() -> float:
    return time.perf_counter() - time.thread_time()


def _read_in_threads(reads: Sequence[Callable[[], T]]) -> list[T]:
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    left, taking = enumerate(reads), threading.Lock()

    def work() -> None:
        while not errors:
            with taking:
                number, read = next(left, (0, None))
            if read is None:
                return
            try:
                results[number] = read()
            except BaseException as error:
                errors[number] = error

    count = min(READING_THREADS, len(reads))
    threads = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(reads))]


class _EndOfItems(NamedTuple):
    error: BaseException


class ReadAhead(Generic[T]):
    """An iterator that a thread keeps a few items ahead. An error comes in its item's turn."""

    def __init__(self, items: Iterable[T]):
        self._ready = SimpleQueue[T | _EndOfItems]()
        self._room = threading.Semaphore(BATCHES_AHEAD - 1)  # beside the one that is being read
        self._is_closed = False
        self._thread = threading.Thread(target=self._read, args=(items,), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._room.release()
        self._thread.join(SECONDS_TO_STOP)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item = self._ready.get()
        if isinstance(item, _EndOfItems):
            self._ready.put(item)  # Whoever asks again must not wait for ever.
            raise item.error
        self._room.release()
        return item

    @property
    def is_ready(self) -> bool:
        """Whether the next item would come at once."""
        return not self._ready.empty()

    def _read(self, items: Iterable[T]) -> None:
        end: BaseException = StopIteration()
        try:
            for item in items:
                self._ready.put(item)
                self._room.acquire()
                if self._is_closed:
                    break
        except BaseException as error:
            end = error
        self._ready.put(_EndOfItems(end))
