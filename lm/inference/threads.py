"""One thread for each device, and their results as one stream."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event, Lock
from typing import TypeVar

Worker = TypeVar("Worker")
Share = TypeVar("Share")
T = TypeVar("T")


class FirstAlone:
    """Of the calls that have one key, the first ends before any other starts."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, Lock] = {}
        self._ended: set[Hashable] = set()

    def call(self, key: Hashable, function: Callable[[], T]) -> T:
        with self._locks.setdefault(key, Lock()):
            if key not in self._ended:
                result = function()
                self._ended.add(key)
                return result
        return function()


def spread(
    work: Callable[[Worker, Share], Iterable[T]], workers: Sequence[Worker], shares: Sequence[Share]
) -> Iterator[T]:
    """Yields each result as it is made, so that Ctrl-C neither waits for a share nor loses one."""
    idle = SimpleQueue[Worker]()
    arrived = SimpleQueue[T | Future[None]]()  # results, and each share's future once it is done
    stop = Event()
    for worker in workers:
        idle.put(worker)

    def run(share: Share) -> None:
        worker = idle.get()
        try:
            for result in work(worker, share):
                arrived.put(result)
                if stop.is_set():
                    return
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        for share in shares:
            threads.submit(run, share).add_done_callback(arrived.put)
        for _ in shares:
            while not isinstance(item := arrived.get(), Future):
                yield item
            item.result()  # Raises what the share did.
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)
