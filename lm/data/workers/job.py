"""What all the tasks of a job are told, and what a stage of them is."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import pydantic

from lm.data.inputs import Source
from lm.data.workers.options import WorkOptions
from lm.data.workers.plan import Portion
from lm.errors import UserError
from lm.ingest.sources.base import Reading
from lm.network.storage import Absent, Storage
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.stored import load_tokenizer

ResultT = TypeVar("ResultT", bound=pydantic.BaseModel)
SHARED_DISK = "Local files and --out must be on a disk that all the nodes share, or in a bucket."


@dataclass(frozen=True)
class StoreJob:
    key: str  # the store's
    reading: Reading
    options: WorkOptions
    sources: Sequence[Source]  # with the validation sets that the user gave first
    given_count: int  # how many those are
    by_hash: frozenset[int]  # the sources that are split so
    portions: Sequence[Portion]
    work: Storage  # for what the tasks hand to one another
    shards: Storage
    vocab_size: int
    threads: int  # with which a task tokenizes: one, unless there are more workers than tasks

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """For a worker."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                self.work.download(TOKENIZER_FILE, Path(folder, TOKENIZER_FILE))
            except Absent:
                raise UserError(f"A worker cannot see {self.work}. {SHARED_DISK}") from None
            return load_tokenizer(Path(folder))

    def is_given(self, task: int) -> bool:
        return self.portions[task].source < self.given_count

    def describe(self, task: int) -> str:
        portion = self.portions[task]
        return f"{self.sources[portion.source].name}, files {portion.first + 1} to {portion.stop}"


@dataclass
class TaskProgress:
    """A task adds to it, and another thread reports it."""

    text_bytes: int = 0


class Stage(ABC, Generic[ResultT]):
    """It travels to the workers as a pickle, with its job."""

    doing: ClassVar[str]  # for the progress bar
    result_type: type[ResultT]
    job: StoreJob

    @property
    @abstractmethod
    def folder(self) -> Storage:
        """For its tasks' results and files. Its name says all that they depend on."""

    @abstractmethod
    def run(self, task: int, progress: TaskProgress) -> ResultT: ...

    def describe(self, task: int) -> str:
        return self.job.describe(task)

    def results(self, tasks: Sequence[int]) -> dict[int, ResultT]:
        """Of those that have finished."""
        names = {result_name(task): task for task in tasks}
        found = {}
        for name, data in self.folder.read_present(sorted(names.keys() & self._done())).items():
            try:
                found[names[name]] = self.result_type.model_validate_json(data)
            except pydantic.ValidationError:  # Its task is done again.
                self.folder.remove([name])
        return found

    def _done(self) -> set[str]:
        return {f"done/{name}" for name in (self.folder / "done").listing()}


def result_name(task: int) -> str:
    return f"done/{task:05d}.json"
