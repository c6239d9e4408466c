"""One task, in a worker: it says that it is alive while it runs, and then leaves its result."""

import os
import pickle
import threading
import traceback
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from lm.data.workers.job import Stage, TaskProgress, result_name
from lm.errors import UserError
from lm.network.buckets import Denied
from lm.network.hub import Unavailable
from lm.network.storage import Storage
from lm.registry import load_plugin, plugin_options
from lm.runtime.tuning import collect_less_often

ERROR_MARK = "Error:"
_TRANSIENT = (Unavailable, Denied, OSError)


class TaskReport(BaseModel):
    process: int
    beats: int = 0
    text_bytes: int = 0
    error: str | None = None
    is_transient: bool = False  # The error is a server's or a node's, so another try may succeed.


class TaskStep:
    """A pipeline's only step, which datatrove calls with each rank."""

    def __init__(self, stage: Stage[Any], tasks: Sequence[int], reports: Storage, beat: float):
        """`beat` is the seconds between a task's reports."""
        self.tasks = list(tasks)
        self._reports, self._beat = reports, beat
        self._folder, self._plugins = os.getcwd(), plugin_options()[1::2]
        # It can be opened only once the plug-ins are loaded, and executors copy a step often.
        self._stage = zlib.compress(pickle.dumps(stage), 1)

    def __repr__(self) -> str:
        """datatrove logs it."""
        return f"{len(self.tasks)} tasks of lm prepare"

    def __call__(self, data: None, rank: int, world_size: int) -> None:
        """An error goes into its report. Raised, it would stop the other tasks of a pool."""
        task, report = self.tasks[rank], TaskReport(process=os.getpid())
        progress = TaskProgress()
        try:
            with self._reporting(task, report, progress):
                stage = self._open_stage()
                result = stage.run(task, progress)
                stage.folder.write(result_name(task), result.model_dump_json().encode())
            self._reports.remove([str(task)])
            return
        except (UserError, OSError) as error:
            message, report.is_transient = str(error), isinstance(error, _TRANSIENT)
        except MemoryError:
            message = f"Task {task} ran out of memory."
        except Exception:
            message = f"Task {task} failed.\n{traceback.format_exc()}"
        report.error = message.encode(errors="backslashreplace").decode()
        print(
            ERROR_MARK, report.error, flush=True
        )  # for the executor's log, if the report reaches nobody
        self._send(task, report)

    def _open_stage(self) -> Stage[Any]:
        collect_less_often()
        with suppress(FileNotFoundError):  # A node needs it only if some path is relative.
            os.chdir(self._folder)
        for name in self._plugins:
            load_plugin(name)
        return _unpickled(self._stage)

    @contextmanager
    def _reporting(self, task: int, report: TaskReport, progress: TaskProgress) -> Iterator[None]:
        def keep_reporting() -> None:
            while not has_ended.wait(self._beat):
                report.beats += 1
                report.text_bytes = progress.text_bytes
                self._send(task, report)

        self._send(task, report)
        has_ended = threading.Event()
        thread = threading.Thread(target=keep_reporting, daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    def _send(self, task: int, report: TaskReport) -> None:
        with suppress(UserError, OSError):  # Silence is a report too.
            self._reports.write(str(task), report.model_dump_json().encode())


@lru_cache(maxsize=1)
def _unpickled(stage: bytes) -> Stage[Any]:
    """A worker that does many tasks keeps the stage, and with it the tokenizer."""
    found: Stage[Any] = pickle.loads(zlib.decompress(stage))
    return found
