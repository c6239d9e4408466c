"""Tokenizing examples of any format into a store, and holding some out by their keys."""

import hashlib
import heapq
from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt64

from lm.data.formats.records import Example, RecordFormat
from lm.data.inputs import Source
from lm.data.store.manifest import WORK_FILE, SourceTokens
from lm.data.store.shards import ShardWriter
from lm.data.store.tokens import MARK_KINDS, Tokens
from lm.data.template import Template
from lm.data.token_records import Records, TokenRecord
from lm.errors import UserError
from lm.ingest.readers.rows import BrokenRow
from lm.ingest.summary import PLACES_KEPT, Summary, Tally
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer

ENOUGH_PROMPTS = 200  # A tenth is held out up to this many, and a hundredth once that is more.


class RecordWriter:
    """Appends records to two sets of shards: one of their tokens, and one of their marks."""

    def __init__(self, folder: Path, prefix: str, vocab_size: int):
        self._tokens = ShardWriter(folder, prefix, vocab_size, 0)
        self._marks = ShardWriter(folder, prefix, MARK_KINDS, 0, "marks")

    @property
    def count(self) -> int:
        """Of tokens."""
        return self._tokens.count

    def write(self, record: TokenRecord) -> None:
        self._tokens.write(record.tokens)
        self._marks.write(record.marks)

    def finish(self) -> tuple[Tokens, Tokens]:
        """The tokens and the marks."""
        return self._tokens.tokens(), self._marks.tokens()


class RecordBuilder:
    """All is written once, and then copied to its side. It takes 12 bytes of memory a record."""

    def __init__(self, folder: Path, key: str, tokenizer: Tokenizer, example_format: RecordFormat):
        self._folder = folder
        self._store_key = key
        self._tokenizer = tokenizer
        self._format = example_format
        self._data = example_format.data
        self._encoder = example_format.encoder(tokenizer)
        self._tally = Tally(self._data.skip_broken)
        self._keys = array("Q")  # by which each record is held out
        self._lengths = array("I")
        self._longest: list[tuple[int, str]] = []
        # The examples that are likeliest to be held out: minus the key, the ids, and the input.
        self._likely: list[tuple[int, bytes, str]] = []

    def build(
        self, training: Sequence[Source], given: Sequence[Source]
    ) -> tuple[list[SourceTokens], Summary]:
        """One for each training source, and then one for each of the `given` validation sets."""
        (self._folder / WORK_FILE).write_bytes(b"")  # which marks the folder as unfinished
        sources = [*training, *given]
        everything = self._writer("c")
        ends = [0]  # of each source's records
        with Activity("tokenizing examples") as activity:
            for n, source in enumerate(sources):
                self._write(source, n >= len(training), everything, activity)
                ends.append(len(self._lengths))
        self._tally.check_little_is_lost()
        self._check_none_is_empty(sources, ends)

        tokens, marks = everything.finish()
        with Activity("holding some out"):
            is_held = np.arange(ends[-1]) >= ends[len(training)]
            if not self._data.held_out:
                bounds = zip(training, pairwise(ends), strict=False)
                is_held |= self._choose([rows for each, rows in bounds if not each.own_validation])
            built = self._divide(sources, ends, tokens, marks, is_held)
        for span in (*tokens.spans, *marks.spans):
            span.path.unlink()
        built[len(training) :] = [s._replace(is_held_out=True) for s in built[len(training) :]]
        summary = self._tally.summary
        summary.documents = ends[-1]
        summary.longest = sorted(self._longest, reverse=True)
        return built, summary

    def template_for(self, sources: Sequence[SourceTokens]) -> Template:
        """`sources` have their final split."""
        template = self._encoder.template(sources, self._tally.summary)
        return template.model_copy(update={"sample": self._sample(sources)})

    def _sample(self, sources: Sequence[SourceTokens]) -> str:
        """A short input that is held out."""
        if not self._likely:
            return ""
        held: set[bytes] = set()
        for source in sources:
            records = Records(source.validation, source.validation_marks)
            held.update(records.record(n).tokens.tobytes() for n in range(len(records.counts)))
        inputs = [(len(ids), text) for _, ids, text in self._likely if ids in held]
        return min(inputs)[1] if inputs else ""

    def _writer(self, side: str) -> RecordWriter:
        prefix = f"{self._store_key[:8]}-{side}"
        return RecordWriter(self._folder, prefix, self._tokenizer.vocab_size)

    def _encoded(
        self, source: Source, is_given: bool
    ) -> Iterator[tuple[Example, list[TokenRecord]]]:
        for example in self._format.examples_in(source, self._tally, self._tokenizer):
            try:
                records = self._encoder.encode(example, is_given)
            except BrokenRow as error:
                self._tally.broken(error)
            else:
                if records:
                    yield example, records

    def _write(
        self, source: Source, is_given: bool, writer: RecordWriter, activity: Activity
    ) -> None:
        budget = None if is_given else self._data.max_tokens
        may_be_held_out = is_given or not (self._data.held_out or source.own_validation)
        for example, records in self._encoded(source, is_given):
            if budget and writer.count >= budget:
                self._tally.summary.reached_max_tokens = True
                return
            digest = hashlib.sha256(self._format.held_out_by(example).encode()).digest()
            key = int.from_bytes(digest[:8])
            if may_be_held_out and example.input:
                _keep_largest(self._likely, (-key, records[0].tokens.tobytes(), example.input))
            for record in records:
                writer.write(record)
                self._encoder.note_written(record)
                self._keys.append(key)
                self._lengths.append(len(record.tokens))
                with_end_token = int(self._format.places(record.sizes)) + 1
                _keep_largest(self._longest, (with_end_token, example.place))
            activity.text = f"tokenizing: {len(self._lengths):,} examples"

    def _check_none_is_empty(self, sources: Sequence[Source], ends: Sequence[int]) -> None:
        """If all are, the caller says so."""
        summary = self._tally.summary
        for source, (start, end) in zip(sources, pairwise(ends), strict=True):
            if start == end and ends[-1] and not summary.reached_max_tokens:
                lines = [f"There are no examples in {source.name}.", *summary.notes()]
                raise UserError("\n".join(lines))

    def _choose(self, sources: Sequence[tuple[int, int]]) -> Bool[np.ndarray, " records"]:
        """Which records are for validation, of the sources that start and end at these."""
        keys = np.array(self._keys, np.uint64)
        is_held = np.zeros(len(keys), bool)
        chosen = [key for start, end in sources for key in _held_out(keys[start:end])]
        for start, end in sources:
            is_held[start:end] = np.isin(keys[start:end], np.array(chosen, np.uint64))
        return self._encoder.hold_out(is_held, keys)

    def _divide(
        self,
        sources: Sequence[Source],
        ends: Sequence[int],
        tokens: Tokens,
        marks: Tokens,
        is_held: Bool[np.ndarray, " records"],
    ) -> list[SourceTokens]:
        training, validation = self._writer("a"), self._writer("b")
        train_ends = [0]
        validation_ends = [0]
        start = 0
        for first, last in pairwise(ends):
            for n in range(first, last):
                stop = start + self._lengths[n]
                side = validation if is_held[n] else training
                side.write(TokenRecord(tokens.read(start, stop), marks.read(start, stop)))
                start = stop
            train_ends.append(training.count)
            validation_ends.append(validation.count)
        train, train_marks = training.finish()
        held, held_marks = validation.finish()
        places = zip(sources, pairwise(train_ends), pairwise(validation_ends), strict=True)
        return [
            SourceTokens(
                source.name,
                train.part(*in_train),
                held.part(*in_held),
                train_marks.part(*in_train),
                held_marks.part(*in_held),
            )
            for source, in_train, in_held in places
        ]


def _keep_largest(heap: list[Any], item: Any) -> None:
    if len(heap) < PLACES_KEPT:
        heapq.heappush(heap, item)
    else:
        heapq.heappushpop(heap, item)


def _held_out(keys: UInt64[np.ndarray, " records"]) -> UInt64[np.ndarray, " chosen"]:
    """Those with the lowest hashes, so the order of the rows does not matter."""
    distinct = np.unique(keys)
    if len(distinct) < 2:
        return distinct[:0]
    return distinct[: max(1, min(len(distinct) // 10, ENOUGH_PROMPTS), len(distinct) // 100)]
