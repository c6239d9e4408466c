"""The third stage: each task leaves out its duplicates, and writes a shard for each side."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import BaseModel

from lm.data.store import splits
from lm.data.store.schema import StoredFile
from lm.data.store.shards import id_type
from lm.data.store.splits import TRAIN, VALIDATION, WrittenSource
from lm.data.workers.job import Stage, StoreJob, TaskProgress, result_name
from lm.data.workers.matching import UNIQUE, MatchingStage
from lm.data.workers.reading import (
    NEAR,
    TASK_SHIFT,
    ReadDocument,
    ReadingStage,
    documents_in,
    file_name,
)
from lm.errors import UserError
from lm.ingest.checksums import sha256
from lm.ingest.summary import REMOVED_KEPT, Summary, Tally, printable_place
from lm.network.storage import Absent, Storage

NEAR_DUPLICATES = "near-duplicates"
_COPIED_BYTES = 1 << 20
_SHOWN_TOKENS = 2000


class WriteResult(BaseModel):
    tokens: tuple[int, int]  # for training, and held out
    shards: tuple[tuple[str, StoredFile], tuple[str, StoredFile]]  # likewise, each with its name
    written: WrittenSource
    summary: Summary
    originals: list[int]  # the ids of the documents that its sample of near-duplicates repeats


@dataclass
class WritingStage(Stage[WriteResult]):
    job: StoreJob
    matching: MatchingStage
    room: int | None = None  # the tokens that are left of the budget, for the task that ends it

    doing = "writing shards"
    result_type = WriteResult

    @property
    def folder(self) -> Storage:
        return self.job.work / ("written" if self.room is None else f"written-{self.room}")

    def run(self, task: int, progress: TaskProgress) -> WriteResult:
        job = self.job
        room = "" if self.room is None else f"{self.room}-"
        names = [f"{job.key[:8]}-{side}-task-{room}{task:05d}.tokens" for side in "ab"]
        with ExitStack() as stack:
            tokens_path, index, count = stack.enter_context(self._read_files(task))
            paths = [stack.enter_context(job.shards.writing(name)) for name in names]
            with (
                tokens_path.open("rb", _COPIED_BYTES) as tokens,
                paths[TRAIN].open("wb", _COPIED_BYTES) as train,
                paths[VALIDATION].open("wb") as held_out,
            ):
                copier = _Copier(job, task, self.room, tokens, (train, held_out))
                originals = self.matching.originals(task, count)
                for document, original in zip(documents_in(index), originals, strict=True):
                    if not copier.has_room:
                        break
                    copier.take(document, int(original))
                    progress.text_bytes += document.size
            return WriteResult(
                tokens=(copier.counts[TRAIN], copier.counts[VALIDATION]),
                shards=((names[0], _described(paths[0])), (names[1], _described(paths[1]))),
                written=copier.written,
                summary=copier.tally.summary,
                originals=copier.originals,
            )

    @contextmanager
    def _read_files(self, task: int) -> Iterator[tuple[Path, Path, int]]:
        """The task's tokens and documents, and how many those are."""
        reading = ReadingStage(self.job)
        result = reading.result_type.model_validate_json(reading.folder.read(result_name(task)))
        with ExitStack() as stack:
            try:
                paths = {
                    n: stack.enter_context(reading.folder.reading(n)) for n in result.checksums
                }
            except Absent:
                paths = {}
            if {name: sha256(path) for name, path in paths.items()} != result.checksums:
                reading.folder.remove([result_name(task)])
                raise UserError(
                    f"The files of task {task} in {reading.folder} are missing or damaged. Repeat "
                    "the command, which will make them again."
                )
            tokens, index = (paths[file_name(task, kind)] for kind in ("tokens", "documents"))
            yield tokens, index, result.documents


class _Copier:
    """Takes a task's documents in order, each from `tokens` to its side or to nowhere."""

    def __init__(
        self,
        job: StoreJob,
        task: int,
        room: int | None,
        tokens: BinaryIO,
        sides: tuple[BinaryIO, BinaryIO],
    ):
        self._job, self._room, self._tokens, self._sides = job, room, tokens, sides
        self._dtype = id_type(job.vocab_size)
        self._is_given = job.is_given(task)
        self._is_by_hash = job.portions[task].source in job.by_hash
        self.counts = [0, 0]
        self.written = WrittenSource(starts=(0, 0), placed=[] if self._is_by_hash else None)
        self.tally = Tally(skip_broken=False, is_whole=False)
        self.originals: list[int] = []

    @property
    def has_room(self) -> bool:
        return self._room is None or sum(self.counts) < self._room

    def take(self, document: ReadDocument, original: int) -> None:
        end = self._tokens.tell() + document.tokens * self._dtype.itemsize
        if original < NEAR:
            self.tally.summary.duplicates += 1
        elif original == UNIQUE or self._is_given:  # A validation set that was given stays whole.
            self._keep(document)
        else:
            self._note_near_duplicate(document, original - NEAR)
        self._tokens.seek(end)

    def _keep(self, document: ReadDocument) -> None:
        count = document.tokens
        if self._room is not None:
            count = min(count, self._room - sum(self.counts))
        is_drawn = self._is_by_hash and document.draw < splits.HELD_OUT
        side = VALIDATION if self._is_given or is_drawn else TRAIN
        self.written.add(side, count, (self.counts[0], self.counts[1]), document.draw)
        self.counts[side] += count
        size = count * self._dtype.itemsize
        for start in range(0, size, _COPIED_BYTES):
            self._sides[side].write(self._tokens.read(min(_COPIED_BYTES, size - start)))
        self.tally.summary.documents += 1
        self.tally.summary.markers += document.markers
        self.tally.count_bytes(document.place, document.size, document.lost)

    def _note_near_duplicate(self, document: ReadDocument, original: int) -> None:
        text = ""
        if len(self.originals) < REMOVED_KEPT:
            self.originals.append(original)
            data = self._tokens.read(min(document.tokens, _SHOWN_TOKENS) * self._dtype.itemsize)
            ids = np.frombuffer(data, self._dtype)[1 + len(self._job.tokenizer.prefix) :]
            text = self._job.tokenizer.decode(ids.tolist())
        self.tally.summary.removals(NEAR_DUPLICATES).add(document.size, document.place, text)


def name_originals(job: StoreJob, results: Mapping[int, WriteResult], summary: Summary) -> None:
    """Says of each near-duplicate in the summary's sample which document it repeats."""
    if NEAR_DUPLICATES not in summary.removed:
        return
    originals = (each for result in results.values() for each in result.originals)
    for removed, original in zip(summary.removed[NEAR_DUPLICATES].sample, originals, strict=False):
        task, number = divmod(original, 1 << TASK_SHIFT)
        with ReadingStage(job).folder.reading(file_name(task, "documents")) as index:
            [document] = islice(documents_in(index), number, number + 1)
        removed.repeats = printable_place(document.place)


def _described(path: Path) -> StoredFile:
    stat = path.stat()
    return StoredFile(bytes=stat.st_size, modified=stat.st_mtime_ns, sha256=sha256(path))
