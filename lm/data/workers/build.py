"""Running the stages, and joining their shards into what one process would have written."""

import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from lm.data.builder import split_by_hash
from lm.data.chunk_encoder import THREADS
from lm.data.inputs import Source
from lm.data.store.in_bucket import DamagedShard, fetch_shards
from lm.data.store.manifest import WORK_FOLDER
from lm.data.store.shards import id_type
from lm.data.store.splits import TRAIN, VALIDATION, SplitSpans, WrittenSource
from lm.data.store.tokens import Span, Tokens
from lm.data.workers.job import ResultT, StoreJob, result_name
from lm.data.workers.matching import MatchingStage
from lm.data.workers.options import MOST_FILTERED, WorkOptions
from lm.data.workers.plan import plan_portions
from lm.data.workers.reading import ReadingStage, ReadResult
from lm.data.workers.rounds import Rounds
from lm.data.workers.writing import WriteResult, WritingStage, name_originals
from lm.errors import UserError, log, some
from lm.files import digest
from lm.ingest.sources.base import Reading
from lm.ingest.summary import Summary, Tally
from lm.network.storage import DiskFolder, Storage
from lm.tokenizer.base import FILE_NAME as TOKENIZER_FILE
from lm.tokenizer.base import Tokenizer

# The filter's work on a large source is first judged by so many tasks and bytes at its start.
TASKS_TO_JUDGE, BYTES_TO_JUDGE = 8, 100_000_000
_SPARE = 1.1  # Towards a budget, so many times as many tasks are read as seem to be needed.


class WorkerBuilder:
    """It stands in for `Builder`. Workers write to `shared`, and `folder` gets all the shards."""

    def __init__(
        self,
        folder: Path,
        key: str,
        tokenizer: Tokenizer,
        reading: Reading,
        options: WorkOptions,
        shared: Storage | None,
    ):
        self._folder, self._key, self._tokenizer = folder, key, tokenizer
        self._reading, self._options = reading, options
        self._shared = shared or DiskFolder(folder)
        self._executor = options.executor or "local"
        self._stage_of: dict[int, WritingStage] = {}  # by task

    def build(
        self, training: Sequence[Source], given: Sequence[Source]
    ) -> tuple[list[SplitSpans], Summary]:
        """A split for each source, with the `given` validation sets first."""
        self._job = job = self._plan(training, given)
        with tempfile.TemporaryDirectory() as folder:
            self._tokenizer.save(Path(folder))
            job.work.upload(Path(folder, TOKENIZER_FILE), TOKENIZER_FILE)
        with Rounds(self._executor, self._options.worker_count, job.work) as self._rounds:
            read, written = self._run_stages()
        self._fetch(written)
        results = self._by_source(written)
        sides = [self._split_of(source, results[source]) for source in range(len(job.sources))]
        return sides, self._summary(read, written)

    def _plan(self, training: Sequence[Source], given: Sequence[Source]) -> StoreJob:
        sources = [
            Source(each.name, each.text, text_bytes=each.text_bytes) for each in (*given, *training)
        ]
        if self._executor == "slurm" and not shutil.which("sbatch"):
            raise UserError("--executor slurm needs sbatch. Run this on a node of the cluster.")
        for source in sources:
            if self._executor != "local" and not all(text.can_travel for text in source.text):
                raise UserError(f"{source.name} is a plug-in's, so it needs --executor local.")
        portions, workers = plan_portions(sources), self._options.worker_count
        if 0 < len(portions) < (self._options.workers or 0):
            log.info(
                "Note: no file or shard is divided, so the workers share only %s.",
                some(len(portions), "task"),
            )
        busy = max(1, min(workers, len(portions)))
        return StoreJob(
            self._key,
            self._reading,
            self._options,
            sources,
            given_count=len(given),
            by_hash=frozenset(split_by_hash(training, len(given), self._reading.data)),
            portions=portions,
            work=self._shared / WORK_FOLDER / digest([self._key, portions])[:16],
            shards=self._shared,
            vocab_size=self._tokenizer.vocab_size,
            threads=min(THREADS, workers // busy) if self._executor == "local" else 1,
        )

    def _run_stages(self) -> tuple[dict[int, ReadResult], dict[int, WriteResult]]:
        """With a budget, it reads some tasks, sees what is left of them, and reads more."""
        job, budget = self._job, self._reading.data.max_tokens
        total, given = len(job.portions), sum(map(job.is_given, range(len(job.portions))))
        count = min(total, given + self._options.worker_count) if budget else total
        while True:
            read = self._rounds.finish(ReadingStage(job), range(count), self._check_filter)
            if not budget:
                self._check_filter(read, is_all=True)
            matching = MatchingStage(job, count, sum(result.keys for result in read.values()))
            written = self._write(WritingStage(job, matching), range(count))
            if not budget:
                return read, written
            spent = 0
            for task in range(given, count):
                if spent + sum(written[task].tokens) >= budget:
                    cut = self._write(WritingStage(job, matching, room=budget - spent), [task])
                    return read, {earlier: written[earlier] for earlier in range(task)} | cut
                spent += sum(written[task].tokens)
            if count == total:
                return read, written
            done = count - given
            needed = _SPARE * done * budget / spent if spent else 2 * done
            count = min(total, given + math.ceil(needed))

    def _write(self, stage: WritingStage, tasks: Sequence[int]) -> dict[int, WriteResult]:
        if len(stage.results(tasks)) < len(tasks):
            self._rounds.finish(stage.matching, stage.matching.tasks)
        self._stage_of |= dict.fromkeys(tasks, stage)
        return self._rounds.finish(stage, tasks)

    def _check_filter(self, read: Mapping[int, ReadResult], is_all: bool = False) -> None:
        """Each source is judged by itself, since a large one would hide the loss of a small one."""
        job, limit = self._job, self._options.filter_limit or MOST_FILTERED
        for number, tasks in groupby(range(len(job.portions)), lambda n: job.portions[n].source):
            source, found = job.sources[number], [read.get(task) for task in tasks]
            results = [result for result in found if result] if is_all else _to_judge(found)
            size = sum(result.text_bytes for result in results)
            removed = sum(result.summary.removed_bytes for result in results)
            if removed > limit * size:
                summary = Summary()
                for result in results:
                    summary.absorb(result.summary)
                raise UserError(
                    f"--filter {self._options.filter} removes {removed / size:.0%} of the text "
                    f"read from {source.name}. It is made for English web pages, and discards "
                    "code, notes and other languages. Leave it out, or if this much should go, as "
                    "from a raw crawl, add --filter-limit 1. The tasks that have finished are "
                    "kept.\n" + "\n".join(summary.removal_notes())
                )

    def _fetch(self, written: Mapping[int, WriteResult]) -> None:
        shards = {name: file for result in written.values() for name, file in result.shards}
        try:
            again = "Repeat the command, which will make it again."
            fetch_shards(
                self._shared, {n: f for n, f in shards.items() if f.bytes}, self._folder, again
            )
        except DamagedShard as error:
            for task, result in written.items():
                if error.name in dict(result.shards):
                    self._stage_of[task].folder.remove([result_name(task)])
            raise

    def _by_source(self, results: Mapping[int, ResultT]) -> dict[int, list[ResultT]]:
        found: dict[int, list[ResultT]] = defaultdict(list)
        for task in sorted(results):
            found[self._job.portions[task].source].append(results[task])
        return found

    def _split_of(self, source: int, results: Sequence[WriteResult]) -> SplitSpans:
        vocab_size = self._tokenizer.vocab_size
        is_by_hash = source in self._job.by_hash
        whole = WrittenSource(starts=(0, 0), placed=[] if is_by_hash else None)
        spans: tuple[list[Span], list[Span]] = [], []
        counts = (0, 0)
        for result in results:
            whole.extend(result.written, counts)
            counts = (counts[0] + result.tokens[0], counts[1] + result.tokens[1])
            for side, (name, _), count in zip(spans, result.shards, result.tokens, strict=True):
                side.append(Span(self._folder / name, id_type(vocab_size).str, 0, count))
        if not any(counts):
            return SplitSpans([], [])
        train, held = Tokens(spans[TRAIN], vocab_size), Tokens(spans[VALIDATION], vocab_size)
        return whole.divide(train, held, is_by_hash)

    def _summary(
        self, read: Mapping[int, ReadResult], written: Mapping[int, WriteResult]
    ) -> Summary:
        self._check_filter({task: read[task] for task in written}, is_all=True)
        summary = Summary()
        for task in written:
            summary.absorb(read[task].summary)
            summary.absorb(written[task].summary)
        name_originals(self._job, written, summary)
        summary.reached_max_tokens = any(self._stage_of[task].room for task in written)
        Tally(skip_broken=False, summary=summary).check_little_is_lost()
        return summary


def _to_judge(results: Sequence[ReadResult | None]) -> list[ReadResult]:
    """A source's first tasks, once they have all finished, whichever of them finished first."""
    first: list[ReadResult] = []
    size = 0
    for result in results:
        if result is None:
            return []
        first.append(result)
        size += result.text_bytes
        if len(first) >= TASKS_TO_JUDGE and size >= BYTES_TO_JUDGE:
            break
    return first
