"""Tokenizing documents into shards: in parallel, in flat memory, and so a kill loses little."""

import sqlite3
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt32

from lm.config.data import DataConfig
from lm.data.chunk_encoder import CHUNK_OVERHEAD, THREADS, ChunkEncoder, EncodedChunk, TextChunk
from lm.data.inputs import Source
from lm.data.store import splits
from lm.data.store.manifest import WORK_FILE
from lm.data.store.shards import ShardWriter
from lm.data.store.splits import TRAIN, VALIDATION, WrittenSource
from lm.data.work_file import BuildProgress, WorkFile
from lm.errors import UserError, log
from lm.ingest.sources.base import Reading, parts
from lm.ingest.summary import Summary, Tally
from lm.runtime.progress import Activity
from lm.tokenizer.base import END_OF_TEXT, Tokenizer, chunks_in_context

JOB_CHARACTERS = 1 << 18
SECONDS_BETWEEN_COMMITS = 5.0


class _Queued(NamedTuple):
    chunk: TextChunk
    side: int
    source: int
    is_given: bool  # for validation, and so outside the budget


def split_by_hash(training: Sequence[Source], first: int, config: DataConfig) -> set[int]:
    """The numbers, from `first` on, of the sources for which the user chose no validation set."""
    numbered = enumerate(training, start=first)
    return {n for n, source in numbered if not (config.held_out or source.own_validation)}


class Builder:
    def __init__(self, folder: Path, key: str, tokenizer: Tokenizer, reading: Reading):
        self._folder = folder
        self._key = key
        self._tokenizer = tokenizer
        self._reading = reading
        self._config = reading.data
        self._by_hash: set[int] = set()  # the sources that are split so
        self._jobs: deque[tuple[list[_Queued], Future[list[EncodedChunk]]]] = deque()
        self._waiting: list[_Queued] = []
        self._waiting_characters = 0
        self._most_unwritten = 0  # the most tokens that the queued chunks could come to

    def build(
        self, training: Sequence[Source], given: Sequence[Source]
    ) -> tuple[list[splits.SplitSpans], Summary]:
        """A split for each source, with the `given` validation sets first."""
        sources = [*given, *training]
        size = sum(source.text_bytes for source in sources)  # for the progress bar
        self._by_hash = split_by_hash(training, len(given), self._config)
        try:
            self._open()
            self._tally = Tally(self._config.skip_broken, self._state.summary)
            with closing(self._work), ChunkEncoder(self._tokenizer, THREADS) as self._encoder:
                self._consume(self._chunks(sources, len(given)), size)
        except sqlite3.Error as error:
            raise UserError(f"Cannot write {self._folder / WORK_FILE}: {error}.") from None
        self._tally.check_little_is_lost()
        written = []
        ends = [writer.count for writer in self._writers]
        shards = [writer.tokens() for writer in self._writers]
        for n in reversed(range(len(sources))):
            if (source := self._state.sources.get(n)) is None:
                written.append(splits.SplitSpans([], []))
                continue
            train = shards[TRAIN].part(source.starts[TRAIN], ends[TRAIN])
            held = shards[VALIDATION].part(source.starts[VALIDATION], ends[VALIDATION])
            written.append(source.divide(train, held, n in self._by_hash))
            ends = list(source.starts)
        return written[::-1], self._state.summary

    def _open(self) -> None:
        self._work = WorkFile(self._folder)
        saved = self._work.saved_progress()
        if saved is not None and saved.key == self._key:
            self._state = saved
            self._writers = self._make_writers()
            if all(writer.is_intact() for writer in self._writers):
                log.info("Resuming after %s tokens.", f"{sum(saved.counts):,}")
                return
        self._work.start_anew()
        self._state = BuildProgress(key=self._key, sources={})
        self._writers = self._make_writers()

    def _make_writers(self) -> list[ShardWriter]:
        return [
            ShardWriter(self._folder, f"{self._key[:8]}-{side}", self._tokenizer.vocab_size, count)
            for side, count in zip("ab", self._state.counts, strict=True)
        ]

    def _chunks(self, sources: Sequence[Source], given: int) -> Iterator[_Queued]:
        """What is left to do. Validation comes first, so its duplicates leave the training set."""
        tally = self._tally
        first_part, first_document, chunks_done = self._state.position
        every_part = (
            (part, n)
            for n, source in enumerate(sources)
            for part in parts(source.text, self._reading, tally)
        )
        for part_number, (part, source) in islice(enumerate(every_part), first_part, None):
            is_given = source < given
            was_begun = part_number == first_part and chunks_done > 0
            tally.muted = was_begun  # What it skips on the way to where it stopped was counted.
            skipped = first_document if was_begun else 0
            for document_number, document in islice(enumerate(part()), skipped, None):
                tally.muted = False
                done = chunks_done if was_begun and document_number == first_document else 0
                digest = document.digest()
                if digest is None:
                    tally.skipped("empty documents", document.place)
                    continue
                if not (done or self._is_new(digest)):
                    continue
                is_drawn = source in self._by_hash and splits.draw(digest) < splits.HELD_OUT
                side = VALIDATION if is_given or is_drawn else TRAIN
                cuts = enumerate(chunks_in_context(document.pieces()))
                for chunk_number, (before, text) in islice(cuts, done, None):
                    self._state.position = (part_number, document_number, chunk_number + 1)
                    if_first = digest if chunk_number == 0 else None
                    chunk = TextChunk(text, before, if_first, document.place)
                    yield _Queued(chunk, side, source, is_given)

    def _is_new(self, digest: bytes) -> bool:
        is_new = self._work.add_digest(digest)
        if not is_new:
            self._state.summary.duplicates += 1
        return is_new

    def _consume(self, pending: Iterator[_Queued], total_bytes: int) -> None:
        committed = time.monotonic()
        characters = 0
        resumed = any(self._state.counts)
        with Activity("tokenizing", total=1) as activity:
            while self._room() > 0 and (queued := next(pending, None)):
                self._queue(queued)
                characters += len(queued.chunk.text)
                if self._most_unwritten >= self._room():  # so that no more is read than is needed
                    self._write(leave=0)
                if self._waiting:
                    continue
                now = time.monotonic()
                written = sum(writer.count for writer in self._writers)
                if now - committed > SECONDS_BETWEEN_COMMITS:
                    self._commit()
                    committed = now
                share = characters / total_bytes if characters < total_bytes else 0
                share = max(share, written / (self._config.max_tokens or np.inf))
                activity.text = f"tokenizing: {written:,} tokens"
                activity.done = 0 if resumed else min(share, 1)
            self._flush()
        self._state.summary.reached_max_tokens = self._room() <= 0

    def _room(self) -> float:
        """Tokens left in the budget. A validation set that the user named is outside it."""
        spent = self._writers[TRAIN].count + self._writers[VALIDATION].count - self._state.given
        return (self._config.max_tokens or np.inf) - spent

    def _queue(self, queued: _Queued) -> None:
        self._waiting.append(queued)
        self._waiting_characters += len(queued.chunk.text) + CHUNK_OVERHEAD
        self._most_unwritten += _most_tokens(queued.chunk)
        if self._waiting_characters >= JOB_CHARACTERS:
            self._write(leave=2 * THREADS)

    def _write(self, leave: int) -> None:
        """Starts a job for the waiting chunks, and writes out all jobs but the last few."""
        if self._waiting:
            summary, chunks = self._state.summary, [queued.chunk for queued in self._waiting]
            summary.documents += sum(chunk.digest is not None for chunk in chunks)
            summary.markers += sum(chunk.text.count(END_OF_TEXT) for chunk in chunks)
            self._jobs.append((self._waiting, self._encoder.submit(chunks)))
            self._waiting = []
            self._waiting_characters = 0
        while len(self._jobs) > leave:
            job, future = self._jobs.popleft()
            for queued, (ids, size, lost) in zip(job, future.result(), strict=True):
                self._tally.count_bytes(queued.chunk.place, size, lost)
                if queued.is_given:
                    self._state.given += len(ids)
                    self._place(queued, ids)
                else:
                    self._place(queued, ids[: int(min(len(ids), self._room()))])
                self._most_unwritten -= _most_tokens(queued.chunk)

    def _place(self, queued: _Queued, ids: UInt32[np.ndarray, " _"]) -> None:
        counts = self._writers[TRAIN].count, self._writers[VALIDATION].count
        if (source := self._state.sources.get(queued.source)) is None:
            placed: list[splits.Placed] | None = [] if queued.source in self._by_hash else None
            source = self._state.sources[queued.source] = WrittenSource(counts, placed)
        digest = queued.chunk.digest
        source.add(queued.side, len(ids), counts, splits.draw(digest) if digest else None)
        self._writers[queued.side].write(ids)

    def _flush(self) -> None:
        self._write(leave=0)
        for writer in self._writers:
            writer.close()

    def _commit(self) -> None:
        self._flush()
        self._state.counts = (self._writers[TRAIN].count, self._writers[VALIDATION].count)
        self._work.commit(self._state)


def _most_tokens(chunk: TextChunk) -> int:
    return 4 * len(chunk.text) + 2  # A character is at most four bytes, and a byte at most a token.
