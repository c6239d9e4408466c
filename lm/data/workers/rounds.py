"""Seeing a stage through: its unfinished tasks go to the executor, until none is left."""

import os
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from lm.data.workers.job import SHARED_DISK, ResultT, Stage
from lm.data.workers.launcher import Launcher, LaunchOrder
from lm.data.workers.options import ExecutorName
from lm.data.workers.task import TaskReport, TaskStep
from lm.errors import UserError, log, some
from lm.files import cache_folder
from lm.network.hub import Unavailable
from lm.network.storage import DiskFolder, Outage, Storage
from lm.runtime.progress import Activity

MOST_TRIES = 5  # of one task
SECONDS_TO_RECOVER = 1  # It doubles with each try that a server or a disk fails.
REPORTS_A_SECOND = 50  # from all the workers together, at most
SILENT_LOOKS = 30  # after which a task that has not reported counts as lost
LOOKS_IN_AN_OUTAGE = 100
_AGAIN = "The tasks that have finished are kept, and the same command goes on from there."


class Rounds:
    def __init__(self, executor: ExecutorName, workers: int, work: Storage):
        self._executor, self._workers, self._work = executor, workers, work
        self._launcher: Launcher | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_launcher()

    def finish(
        self,
        stage: Stage[ResultT],
        tasks: Sequence[int],
        check: Callable[[Mapping[int, ResultT]], None] = lambda _: None,
    ) -> dict[int, ResultT]:
        """Each task's result, in order. `check` sees them as they come, and may raise."""
        results = stage.results(tasks)
        if 0 < len(results) < len(tasks):
            log.info(
                "Resuming, with %d of %d tasks of %s done.", len(results), len(tasks), stage.doing
            )
        tries: Counter[int] = Counter()
        with Activity(stage.doing, len(tasks)) as activity:
            while len(results) < len(tasks):
                check(results)
                this = _Round(stage, tasks, results, self._executor, self._workers)
                self._run(this, activity, check)
                tries.update(this.lost.keys())
                for task, why in this.lost.items():
                    if tries[task] >= MOST_TRIES:
                        raise Unavailable(
                            f"The task for {stage.describe(task)} failed {MOST_TRIES} times. {why} "
                            f"{_AGAIN}"
                        )
                if this.lost:
                    why = next(iter(this.lost.values()))
                    log.warning("Warning: trying %s again. %s", some(len(this.lost), "task"), why)
                    if this.has_errors:
                        time.sleep(SECONDS_TO_RECOVER * 2 ** max(tries.values()))
        return {task: results[task] for task in tasks}

    def _run(self, this: "_Round", activity: Activity, check: Callable[[Any], None]) -> None:
        launcher = self._launcher = self._launcher or Launcher(self._executor)
        reports, logs = (
            self._work / "reports" / this.name,
            self._folder_of_logs(launcher) / this.name,
        )
        beat = max(1.0, self._workers / REPORTS_A_SECOND)
        step = TaskStep(this.stage, this.left, reports, beat)
        launcher.start(LaunchOrder(this.name, self._executor, self._workers, step, str(logs)))
        has_ended = False
        while not (has_ended or this.is_stuck):
            has_ended = launcher.has_ended(beat)
            this.look(reports)
            check(this.results)
            activity.done, activity.text = len(this.results), this.progress()
        has_returned = launcher.has_returned()
        if this.left and not this.has_begun and has_ended and not launcher.was_killed():
            raise Unavailable(
                f"No task has reported from --executor {self._executor}, whose last words were:\n"
                f"{_last_job_output(logs) or launcher.last_words()}"
                + (f"\n{SHARED_DISK}" if has_returned and self._executor != "local" else "")
            )
        this.end(_last_job_output(logs))
        if not has_returned:
            self._end_launcher()
        with suppress(Outage):
            logs.clear()

    def _folder_of_logs(self, launcher: Launcher) -> Storage:
        """Ray's workers write there. Slurm's read a pickle there, which must not be in a bucket."""
        if self._executor == "local":
            return DiskFolder(launcher.scratch)
        if self._executor == "slurm" and not isinstance(self._work, DiskFolder):
            return DiskFolder(cache_folder("slurm").absolute())
        return self._work / "logs"

    def _end_launcher(self) -> None:
        if self._launcher:
            self._launcher.close()
        self._launcher = None


class _Round:
    """What has become of the tasks that one executor was given."""

    def __init__(
        self,
        stage: Stage[Any],
        tasks: Sequence[int],
        results: dict[int, Any],
        executor: ExecutorName,
        workers: int,
    ):
        self.name = f"lm-prepare-{uuid.uuid4().hex[:8]}"
        self.stage, self.results = stage, results
        self.lost: dict[int, str] = {}  # each with the reason
        self.has_begun = False
        self._tasks, self._executor, self._workers = tasks, executor, workers
        self._running: dict[int, TaskReport] = {}
        self._silent: Counter[int] = Counter()  # the looks since each last reported
        self._idle = self._outage = 0  # likewise, since any was running, and since any answer

    @property
    def left(self) -> list[int]:
        return [task for task in self._tasks if task not in self.results]

    @property
    def has_errors(self) -> bool:
        return any(report.error for report in self._running.values())

    @property
    def is_stuck(self) -> bool:
        """A lost task holds its place in a pool, and the pool never returns. Slurm has no pool."""
        if self._executor == "slurm":
            return False
        if self.lost and (2 * len(self.lost) >= self._workers or len(self.lost) == len(self.left)):
            return True
        may_be_starting = self._executor == "ray" and not self.has_begun
        return self._idle > SILENT_LOOKS and not may_be_starting

    def look(self, reports: Storage) -> None:
        """Raises the error of a task that another try would not mend."""
        try:
            # First, since a task removes its report only once its result is there.
            found = reports.read_present(sorted(reports.listing()))
            finished = self.stage.results(self.left)
        except Outage:
            self._outage += 1
            if self._outage > LOOKS_IN_AN_OUTAGE:
                raise
            return
        self._outage = 0
        self.results |= finished
        self.has_begun |= bool(found or finished)
        before, self._running, self.lost = self._running, {}, {}
        for name, data in found.items():
            task, report = int(name), TaskReport.model_validate_json(data)
            if task not in self.results:
                self._silent[task] = self._silent[task] + 1 if report == before.get(task) else 0
                self._running[task] = report
                if why := self._why_lost(task, report):
                    self.lost[task] = why
        self._idle = 0 if finished or len(self._running) > len(self.lost) else self._idle + 1

    def end(self, output: str) -> None:
        """If no task says that it was lost, the first that is left answers for the round."""
        if self.left and not self.lost:
            ended = f"Its executor ended before it did. {output}".strip()
            self.lost = dict.fromkeys(self._running or self.left[:1], ended)

    def progress(self) -> str:
        running = [report for task, report in self._running.items() if task not in self.lost]
        text = f"{self.stage.doing}: {len(self.results):,} of {some(len(self._tasks), 'task')} done"
        if not running:
            return f"{text}, and waiting for workers"
        if megabytes := sum(report.text_bytes for report in running) // 10**6:
            return f"{text}, and {len(running):,} running, {megabytes:,} MB into their text"
        return f"{text}, and {len(running):,} running"

    def _why_lost(self, task: int, report: TaskReport) -> str | None:
        if report.error and not report.is_transient:
            raise UserError(report.error)
        is_dead = self._executor == "local" and not _is_alive(report.process)
        if not report.error and (is_dead or self._silent[task] > SILENT_LOOKS):
            return "Its worker was killed, as when memory or time runs out, or a node is lost."
        return report.error


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError:
        return False
    return True


def _last_job_output(logs: Storage) -> str:
    """The last lines that a Slurm job wrote, where Slurm also says why it ended the job."""
    if not isinstance(logs, DiskFolder):
        return ""
    outputs = [path.read_text(errors="replace") for path in sorted(logs.path.glob("*.out"))]
    failed = [output for output in outputs if "Processing done" not in output] or outputs
    return "\n".join(failed[0].strip().splitlines()[-3:]) if failed else ""
