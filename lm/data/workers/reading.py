"""The first stage: each task reads its files, and writes their documents' tokens and keys."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from pydantic import BaseModel

from lm.data.builder import JOB_CHARACTERS
from lm.data.chunk_encoder import CHUNK_OVERHEAD, ChunkEncoder, EncodedChunk, TextChunk
from lm.data.store import splits
from lm.data.store.shards import id_type
from lm.data.workers.cells import CellRows, CellWriter
from lm.data.workers.job import SHARED_DISK, Stage, StoreJob, TaskProgress
from lm.errors import UserError
from lm.files import digest
from lm.ingest.checksums import sha256
from lm.ingest.sources.base import Document, some_parts
from lm.ingest.summary import Summary, Tally
from lm.network.storage import Storage
from lm.tokenizer.base import END_OF_TEXT, chunks_in_context

# A row of keys is a hash in two halves, and a document's id. The hash's first bits are its cell.
KEY_WIDTH = 3
KEY_CELL_BITS = 12
TASK_SHIFT = 32  # An id is the task's number, and then the document's within the task.
NEAR = 1 << 63  # It is set in the id of a key that near-duplicates share too.
_KEYS_AT_ONCE = 4096


class ReadDocument(NamedTuple):
    """A line of a task's file of documents."""

    draw: float
    tokens: int
    size: int  # in bytes
    lost: int  # the bytes that have no token
    markers: int
    place: str


class ReadResult(BaseModel):
    documents: int
    keys: int
    checksums: dict[str, str]  # of its tokens and its documents, by name
    text_bytes: int  # that it read, with any that the filter removed
    summary: Summary


def file_name(task: int, kind: str) -> str:
    return f"{task:05d}.{kind}"


def documents_in(path: Path) -> Iterator[ReadDocument]:
    with path.open("rb") as file:
        yield from (ReadDocument(*json.loads(line)) for line in file)


@dataclass
class ReadingStage(Stage[ReadResult]):
    job: StoreJob

    doing = "reading"
    result_type = ReadResult

    @property
    def folder(self) -> Storage:
        return self.job.work / "read"

    def run(self, task: int, progress: TaskProgress) -> ReadResult:
        job, tokenizer = self.job, self.job.tokenizer
        tally = Tally(job.reading.data.skip_broken)
        names = [file_name(task, kind) for kind in ("tokens", "documents", "keys")]
        with ExitStack() as stack:
            tokens, index, keys = (stack.enter_context(self.folder.writing(n)) for n in names)
            cells = stack.enter_context(CellWriter(1 << KEY_CELL_BITS, KEY_WIDTH, _cell_of))
            with tokens.open("wb", 1 << 20) as tokens_file, index.open("wb") as index_file:
                writer = _DocumentWriter(tokens_file, index_file, tokenizer.vocab_size)
                chunks = self._chunks(task, self._documents(task, tally), cells)
                with ChunkEncoder(tokenizer, job.threads) as encoder:
                    for chunk, encoded in _encoded(chunks, encoder, job.threads):
                        writer.add(chunk, encoded)
                        progress.text_bytes += encoded.size
                writer.end_document()
            cells.save(keys)
            return ReadResult(
                documents=writer.documents,
                keys=len(cells),
                checksums={names[0]: sha256(tokens), names[1]: sha256(index)},
                text_bytes=progress.text_bytes + tally.summary.removed_bytes,
                summary=tally.summary,
            )

    def _documents(self, task: int, tally: Tally) -> Iterator[tuple[Document, bytes]]:
        """Each with its digest. A validation set that the user gave is not filtered."""
        job, portion = self.job, self.job.portions[task]
        self._check_files(task)
        clean: Callable[[Document, Summary], Document | None] | None = None
        if job.options.filter and not job.is_given(task):
            from lm.data.workers.fineweb import filtered as clean
        text = job.sources[portion.source].text[portion.text]
        for part in some_parts(text, portion.first, portion.stop, job.reading, tally):
            for document in part():
                if (hashed := document.digest()) is None:
                    tally.skipped("empty documents", document.place)
                elif clean is None:
                    yield document, hashed
                elif (kept := clean(document, tally.summary)) and (hashed := kept.digest()):
                    yield kept, hashed

    def _check_files(self, task: int) -> None:
        portion = self.job.portions[task]
        text = self.job.sources[portion.source].text[portion.text]
        with suppress(FileNotFoundError):
            if digest(text.part_sizes(portion.first, portion.stop)) == portion.sizes:
                return
        raise UserError(
            f"A worker does not find {self.describe(task)} as they were listed. If they have "
            f"changed since, repeat the command. {SHARED_DISK}"
        )

    def _chunks(
        self, task: int, documents: Iterator[tuple[Document, bytes]], cells: CellWriter
    ) -> Iterator[TextChunk]:
        """Each document's keys go to `cells` on the way."""
        if dedupes := self.job.options.dedupe:
            from lm.data.workers.minhash import MinHash
        keys: list[bytes] = []
        for number, (document, hashed) in enumerate(documents):
            minhash = MinHash() if dedupes else None
            for n, (before, text) in enumerate(chunks_in_context(document.pieces())):
                yield TextChunk(text, before, hashed if n == 0 else None, document.place)
                if minhash:
                    minhash.add(text)
            own = task << TASK_SHIFT | number
            keys.append(hashed + own.to_bytes(8, "little"))
            if minhash:
                keys += [key + (own | NEAR).to_bytes(8, "little") for key in minhash.band_keys()]
            if len(keys) >= _KEYS_AT_ONCE:
                cells.add(_rows(keys))
                keys.clear()
        cells.add(_rows(keys))


class _DocumentWriter:
    def __init__(self, tokens: BinaryIO, index: BinaryIO, vocab_size: int):
        self.documents = 0
        self._tokens, self._index, self._dtype = tokens, index, id_type(vocab_size)
        self._first: TextChunk | None = None  # of the document that is being written
        self._totals = (0, 0, 0, 0)

    def add(self, chunk: TextChunk, encoded: EncodedChunk) -> None:
        if chunk.digest:
            self.end_document()
            self._first = chunk
        self._tokens.write(encoded.ids.astype(self._dtype).data)
        tokens, size, lost, markers = self._totals
        self._totals = (
            tokens + len(encoded.ids),
            size + encoded.size,
            lost + encoded.lost,
            markers + chunk.text.count(END_OF_TEXT),
        )

    def end_document(self) -> None:
        if self._first and self._first.digest:
            line = ReadDocument(splits.draw(self._first.digest), *self._totals, self._first.place)
            self._index.write(json.dumps(line).encode() + b"\n")
            self.documents += 1
        self._first, self._totals = None, (0, 0, 0, 0)


def _encoded(
    chunks: Iterator[TextChunk], encoder: ChunkEncoder, threads: int
) -> Iterator[tuple[TextChunk, EncodedChunk]]:
    """In order. A worker that has one core does it all on one thread."""
    pending: deque[tuple[list[TextChunk], Future[list[EncodedChunk]]]] = deque()
    for batch in _batches(chunks):
        if threads == 1:
            yield from zip(batch, encoder.encode(batch), strict=True)
            continue
        pending.append((batch, encoder.submit(batch)))
        if len(pending) > 2 * threads:
            done, future = pending.popleft()
            yield from zip(done, future.result(), strict=True)
    for done, future in pending:
        yield from zip(done, future.result(), strict=True)


def _batches(chunks: Iterator[TextChunk]) -> Iterator[list[TextChunk]]:
    batch, characters = [], 0
    for chunk in chunks:
        batch.append(chunk)
        characters += len(chunk.text) + CHUNK_OVERHEAD
        if characters >= JOB_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _rows(keys: list[bytes]) -> CellRows:
    return np.frombuffer(b"".join(keys), "<u8").reshape(-1, KEY_WIDTH)


def _cell_of(rows: CellRows) -> CellRows:
    return np.asarray(rows[:, 0] >> np.uint64(64 - KEY_CELL_BITS))
