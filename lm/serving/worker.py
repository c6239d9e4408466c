"""The one thread that runs the model. Requests reach its scheduler between two steps."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from lm.inference.decoding import Draw, Ranking
from lm.inference.engine import Engine
from lm.inference.requests import GenerationRequest, Progress
from lm.inference.scheduler import Decodable
from lm.serving.errors import ApiError, as_api_error

ProgressListener = Callable[[Decodable, Progress | ApiError], None]  # called on the worker's thread


class DecodingWorker:
    """Any thread may call its methods. `rows` and `slots` size its batch and its cache."""

    def __init__(self, engine: Engine, rows: int | None = None, slots: int | None = None):
        self._engine = engine
        self.scheduler = engine.open_scheduler(rows, slots)
        self._listeners: dict[Decodable, ProgressListener] = {}
        self._commands = SimpleQueue[Callable[[], None] | None]()
        self._thread = threading.Thread(target=self._work, name="lm-worker", daemon=True)
        self._thread.start()

    def job(self, request: GenerationRequest, ranking: Ranking) -> Draw:
        """Refuses on the caller's thread all that the scheduler would."""
        job = self._engine.job(request, ranking)
        assert isinstance(job, Draw), "No field of a request asks for a beam search."
        self.scheduler.check_fits(job)
        return job

    def submit(self, jobs: Sequence[Decodable], listener: ProgressListener) -> None:
        self._commands.put(partial(self._submit, jobs, listener))

    def cancel(self, jobs: Sequence[Decodable]) -> None:
        self._commands.put(partial(self._cancel, jobs))

    def close(self) -> None:
        """Waits for the step that is under way, since Python must not exit in the middle of one."""
        self._commands.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            if self.scheduler.has_work and self._commands.empty():
                self._step()
            elif command := self._commands.get():
                command()
            else:
                return

    def _submit(self, jobs: Sequence[Decodable], listener: ProgressListener) -> None:
        for job in jobs:
            self.scheduler.submit(job)
            self._listeners[job] = listener

    def _cancel(self, jobs: Sequence[Decodable]) -> None:
        for job in jobs:
            if self._listeners.pop(job, None):
                self.scheduler.cancel(job)

    def _step(self) -> None:
        """If it fails, as when the device is out of memory, later requests still go on."""
        try:
            made = self.scheduler.step()
        except BaseException as error:  # A panic in a Rust library is not an `Exception`.
            failure = as_api_error(error)
            for job, listener in self._listeners.items():
                listener(job, failure)
            self._listeners.clear()
            self.scheduler.reset()
            return
        for job, progress in made.items():
            self._listeners[job](job, progress)
            if progress.is_last:
                del self._listeners[job]
