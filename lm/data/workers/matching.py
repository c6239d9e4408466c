"""The second stage: each task takes a range of the keys, and finds the documents that share one.

Of those, the first in the corpus stays, as it would for one process. That needs no clusters, which
datatrove would build in one memory, and so it does not depend on how the corpus was divided.
"""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from lm.data.workers.cells import ROWS_IN_MEMORY, CellRows, CellWriter, read_cells
from lm.data.workers.job import Stage, StoreJob, TaskProgress
from lm.data.workers.reading import (
    KEY_CELL_BITS,
    KEY_WIDTH,
    NEAR,
    TASK_SHIFT,
    ReadingStage,
    file_name,
)
from lm.network.storage import Storage

# A match is a document's id, and that of the earlier one, with NEAR set if it is no exact copy.
MATCH_WIDTH = 2
UNIQUE = (1 << 64) - 1  # in place of an earlier document, where there is none
RANGES_A_TASK = 4  # at least, since a small task costs more to start than to do
_KEY_CELLS = 1 << KEY_CELL_BITS


class MatchResult(BaseModel):
    matches: int


@dataclass
class MatchingStage(Stage[MatchResult]):
    job: StoreJob
    read_tasks: int  # It covers so many of the first tasks of reading.
    key_count: int  # that those wrote

    doing = "finding duplicates"
    result_type = MatchResult

    @property
    def folder(self) -> Storage:
        return self.job.work / f"matched-{self.read_tasks}"

    @property
    def tasks(self) -> range:
        return range(min(self.read_tasks, math.ceil(self._ranges / RANGES_A_TASK)))

    @property
    def _ranges(self) -> int:
        """Of cells, with about as many keys in each as are held in memory."""
        return min(_KEY_CELLS, math.ceil(self.key_count / ROWS_IN_MEMORY))

    def describe(self, task: int) -> str:
        return f"share {task + 1} of the documents' hashes"

    def run(self, task: int, progress: TaskProgress) -> MatchResult:
        source = ReadingStage(self.job).folder
        names = [file_name(each, "keys") for each in range(self.read_tasks)]
        with CellWriter(self.read_tasks, MATCH_WIDTH, _task_of) as matches:
            for n in range(task, self._ranges, len(self.tasks)):
                cells = range(n * _KEY_CELLS // self._ranges, (n + 1) * _KEY_CELLS // self._ranges)
                if found := list(read_cells(source, names, _KEY_CELLS, KEY_WIDTH, cells)):
                    matches.add(_matches(np.concatenate(found)))
            with self.folder.writing(file_name(task, "matches")) as path:
                matches.save(path)
            return MatchResult(matches=len(matches))

    def originals(self, task: int, documents: int) -> CellRows:
        """For each document of a task of reading, the first one that it repeats, or else UNIQUE.

        An exact copy comes before any near-duplicate.
        """
        found = np.full(documents, UNIQUE, np.uint64)
        names = [file_name(each, "matches") for each in self.tasks]
        for rows in read_cells(
            self.folder, names, self.read_tasks, MATCH_WIDTH, range(task, task + 1)
        ):
            numbers = rows[:, 0] & np.uint64((1 << TASK_SHIFT) - 1)
            np.minimum.at(found, numbers.astype(np.int64), rows[:, 1])
        return found


def _matches(keys: CellRows) -> CellRows:
    first_half, second_half, ids = keys[np.lexsort(keys.T[::-1])].T
    is_repeat = np.append(False, (np.diff(first_half) == 0) & (np.diff(second_half) == 0))
    first_with_its_key = np.maximum.accumulate(np.where(is_repeat, 0, np.arange(len(ids))))
    repeats = ids[is_repeat] & np.uint64(NEAR - 1)
    return np.column_stack([repeats, ids[first_with_its_key[is_repeat]]])


def _task_of(matches: CellRows) -> CellRows:
    return np.asarray(matches[:, 0] >> np.uint64(TASK_SHIFT))
