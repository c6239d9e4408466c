"""The aggregate: the mean over the tasks of (accuracy - chance) / (1 - chance), in percent."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from lm.errors import UserError
from lm.evaluation.core.suite import CORE, CORE_TASKS
from lm.evaluation.core.tasks import CoreRow
from lm.evaluation.intervals import TAIL, Interval
from lm.evaluation.measures import Measure
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.task import Case, Measures, Prediction, Task, TaskOptions
from lm.inference.requests import Score
from lm.ingest.readers.rows import Row

_NUMBERS = {name: n for n, name in enumerate(CORE_TASKS)}
_FILES = np.array([task.file.path for task in CORE_TASKS.values()])
_ADDED_ROWS = 2  # at each extreme, shared among the files


class MissingTasks(UserError):
    """A mean of fewer tasks would be another measure."""


@dataclass(frozen=True)
class CoreMean(Measure):
    """Each row has its verdict, its task's number, and its place in that task's file."""

    chances: tuple[float, ...]  # by task, in percent

    @property
    def value(self) -> float:
        hits, tasks = self.statistics[:, 0], self.statistics[:, 1].astype(int)
        accuracies = np.bincount(tasks, hits) / np.bincount(tasks)
        return float(self._weights() @ (accuracies - np.divide(self.chances, 100)))

    def interval(self) -> Interval:
        low, high = self._around(self.value, self.statistics[:, 0], lowest=0)
        return low, min(100.0, high)

    def interval_over(self, other: Self) -> Interval:
        gaps = self.statistics[:, 0] - other.statistics[:, 0]
        return self._around(self.value - other.value, gaps, lowest=-1)

    def is_defined_on(self, rows: Sequence[int]) -> bool:
        return len(np.unique(self.take(rows).statistics[:, 1])) == len(self.chances)

    def _weights(self) -> Float[np.ndarray, " tasks"]:
        """The points that each task adds as its accuracy goes from 0 to 1."""
        return np.asarray(100 / (1 - np.divide(self.chances, 100)) / len(self.chances))

    def _around(self, value: float, outcomes: Float[np.ndarray, " rows"], lowest: int) -> Interval:
        """Price and Bonett's adjusted Wald interval (2004). Outcomes run from `lowest` to 1.

        Each file is a sample of its own. A row that two tasks read is one draw, with the points
        of both. The added rows keep verdicts that all agree from claiming certainty.
        """
        tasks, places = self.statistics[:, 1:].astype(int).T
        weights = self._weights()
        files = np.unique(_FILES)
        added = _ADDED_ROWS / len(files)
        centre, variance = value, 0.0
        for file in files:
            readers = file == _FILES
            own = readers[tasks]
            _, draws = np.unique(places[own], return_inverse=True)
            points = np.bincount(draws, weights[tasks[own]] * outcomes[own])
            most = weights[readers].sum()
            padded = np.append(points, [lowest * most, most])
            counts = np.append(np.ones(len(points)), [added, added])
            mean = np.average(padded, weights=counts)
            centre += mean - points.mean()
            variance += np.average((padded - mean) ** 2, weights=counts) / (counts.sum() - 1)
        margin = float(ndtri(1 - TAIL)) * math.sqrt(variance)
        return min(value, float(centre - margin)), max(value, float(centre + margin))


class TaskRow(NamedTuple):
    task: str
    example: CoreRow


class CoreAggregate(Task[TaskRow, Score]):
    """Its rows are those of all its tasks. It asks nothing, and `gather` takes their verdicts."""

    name = CORE
    title = "The mean of 22 tasks"
    dataset = "CORE"
    about = (
        "CORE sums up 22 tasks of knowledge, common sense, reading and symbols in one number. "
        "Each task's accuracy is rescaled so that guessing earns 0 and a perfect score 100, and "
        "CORE is their mean. A model that does worse than guessing scores below 0."
    )

    def parse(self, row: Row) -> TaskRow:
        raise NotImplementedError("The aggregate has no file of its own.")

    def ask(self, case: Case[TaskRow], prompter: Prompter) -> list[Query]:
        return []

    def judge(
        self, case: Case[TaskRow], queries: Sequence[Query], answers: Sequence[Score]
    ) -> Prediction:
        raise NotImplementedError("The aggregate's verdicts are its tasks'.")

    def gather(self, verdicts: Mapping[str, Sequence[Prediction]]) -> list[Prediction]:
        """Its predictions, from what `verdicts_of` kept of each task that ran."""
        if missing := [name for name in CORE_TASKS if name not in verdicts]:
            listed = "any of them" if len(missing) == len(CORE_TASKS) else ", ".join(missing)
            raise MissingTasks(
                f"CORE needs all of its {len(CORE_TASKS)} tasks, and has no score for {listed}."
            )
        rows = (verdict for name in CORE_TASKS for verdict in verdicts[name])
        return [{"row": n, **verdict} for n, verdict in enumerate(rows)]

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        rows = np.array(
            [(p["correct"], _NUMBERS[p["task"]], p["task_row"]) for p in predictions], float
        )
        tasks = CORE_TASKS.values()
        return {
            "core": CoreMean(rows, tuple(task.chance for task in tasks)),
            "core_v2": CoreMean(rows, tuple(task.chance_v2 for task in tasks)),
        }

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        return {
            "prompt": "each task's own",
            "scoring": "the mean over 22 tasks of (accuracy - chance) / (1 - chance), in percent",
        }

    def text(self, example: TaskRow) -> str:
        return CORE_TASKS[example.task].text(example.example)


def verdicts_of(task: str, predictions: Sequence[Prediction]) -> list[Prediction]:
    """What the aggregate keeps of a task's predictions, whose prompts can take 40 MB."""
    return [
        {"task": task, "task_row": p["row"], "correct": p["correct"], "shortened": p["shortened"]}
        for p in predictions
    ]
