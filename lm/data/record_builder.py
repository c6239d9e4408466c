"""Tokenizing examples into a store, and holding some out so that no prompt is on both sides."""

import hashlib
import heapq
from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt64

from lm.config.data import DataConfig
from lm.data.inputs import Source
from lm.data.store.manifest import WORK_FILE, Marks, SourceTokens
from lm.data.store.shards import ShardWriter
from lm.data.store.tokens import MARK_KINDS, Tokens
from lm.data.token_records import Records, TokenRecord, encode
from lm.errors import UserError
from lm.ingest.readers.rows import BrokenRow
from lm.ingest.readers.templates import Template
from lm.ingest.sources.base import documents
from lm.ingest.sources.examples import Example, templates_of
from lm.ingest.summary import PLACES_KEPT, Summary, Tally
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer

ENOUGH_PROMPTS = 200  # A tenth is held out up to this many, and a hundredth once that is more.


def examples_in(
    source: Source, config: DataConfig, tally: Tally, tokenizer: Tokenizer
) -> Iterator[Example]:
    if source.stored or source.token_files:
        raise UserError(
            f"{source.name} holds tokens, and examples come from tables. A store of examples "
            "cannot stand beside other sources."
        )
    for document in documents(source.text, config, tally):
        if isinstance(document, Example):
            tally.tokenized(tokenizer, document.pieces(), document.place)
            yield document
        else:
            tally.skipped("files that are no tables, and so hold no examples", document.place)


def read_examples(
    source: Source, config: DataConfig, tally: Tally, tokenizer: Tokenizer
) -> Iterator[tuple[Example, list[TokenRecord]]]:
    for example in examples_in(source, config, tally, tokenizer):
        try:
            yield example, list(encode(example, tokenizer, config.for_encoder))
        except BrokenRow as error:
            tally.broken(error)


class RecordBuilder:
    """All is written once, and then copied to its side. It takes 12 bytes of memory a record."""

    def __init__(self, folder: Path, key: str, tokenizer: Tokenizer, config: DataConfig):
        self._folder, self._key, self._tokenizer, self._config = folder, key, tokenizer, config
        self._tally = Tally(config.skip_broken)
        self._prompts, self._lengths = array("Q"), array("I")
        self._longest: list[tuple[int, str]] = []
        self._likely: list[tuple[int, bytes, str]] = []  # to be held out: -prompt, ids, input
        self._is_given = False  # whether a validation set is being read

    def build(
        self, training: Sequence[Source], given: Sequence[Source]
    ) -> tuple[list[SourceTokens], Summary]:
        """One for each training source, and then one for each of the `given` validation sets."""
        (self._folder / WORK_FILE).write_bytes(b"")  # which marks the folder as unfinished
        sources, everything = [*training, *given], self._writers("c")
        ends = [0]
        with Activity("tokenizing examples") as activity:
            for n, source in enumerate(sources):
                self._is_given = n >= len(training)
                self._write(source, everything, activity)
                ends.append(len(self._lengths))
        self._tally.check_little_is_lost()
        for source, (start, end) in zip(sources, pairwise(ends), strict=True):
            if start == end and ends[-1] and not self._tally.summary.reached_max_tokens:
                notes = self._tally.summary.notes()
                raise UserError("\n".join([f"There are no examples in {source.name}.", *notes]))
        with Activity("holding some out"):
            is_held = np.arange(ends[-1]) >= ends[len(training)]
            if not self._config.held_out:
                bounds = zip(training, pairwise(ends), strict=False)
                is_held |= self._choose([rows for each, rows in bounds if not each.own_validation])
            tokens = self._divide(sources, ends, _closed(everything), is_held)
        for span in (span for writer in everything for span in writer.tokens().spans):
            span.path.unlink()
        tokens[len(training) :] = [
            each._replace(is_held_out=True) for each in tokens[len(training) :]
        ]
        summary = self._tally.summary
        summary.documents, summary.longest = ends[-1], sorted(self._longest)[::-1]
        return tokens, summary

    def template_for(self, sources: Sequence[SourceTokens]) -> Template:
        """`sources` have their final split. The sample is a short input that is held out."""
        prompt, answer = templates_of(self._config) or (None, None)
        held: set[bytes] = set()
        for source in sources:
            assert source.marks
            records = Records(source.validation, source.marks.validation)
            held.update(records.record(n).tokens.tobytes() for n in range(len(records.counts)))
        inputs = [(len(ids), text) for _, ids, text in self._likely if ids in held]
        return Template(prompt=prompt, answer=answer, sample=min(inputs, default=(0, ""))[1])

    def _read(self, source: Source) -> Iterator[tuple[Example, list[TokenRecord]]]:
        return read_examples(source, self._config, self._tally, self._tokenizer)

    def _writers(self, side: str) -> tuple[ShardWriter, ShardWriter]:
        name, size = f"{self._key[:8]}-{side}", self._tokenizer.vocab_size
        return ShardWriter(self._folder, name, size, 0), ShardWriter(
            self._folder, name, MARK_KINDS, 0, "marks"
        )

    def _write(
        self, source: Source, to: tuple[ShardWriter, ShardWriter], activity: Activity
    ) -> None:
        tally, budget = self._tally, self._config.max_tokens
        for example, records in self._read(source):
            if budget and to[0].count >= budget and not self._is_given:
                tally.summary.reached_max_tokens = True
                return
            # Letter case and spacing do not make a prompt another one.
            words = " ".join(example.prompt.casefold().split())
            prompt = int.from_bytes(hashlib.sha256(words.encode()).digest()[:8])
            if self._is_given or not (self._config.held_out or source.own_validation):
                _keep_largest(self._likely, (-prompt, records[0].tokens.tobytes(), example.input))
            for record in records:
                for writer, values in zip(to, record, strict=True):
                    writer.write(values)
                self._prompts.append(prompt)
                self._lengths.append(len(record.tokens))
                size = 1 + record.places(self._config.for_encoder)
                _keep_largest(self._longest, (size, example.place))
            activity.text = f"tokenizing: {len(self._lengths):,} examples"

    def _choose(self, sources: Sequence[tuple[int, int]]) -> Bool[np.ndarray, " records"]:
        """Which records are for validation, of the sources that start and end at these."""
        prompts = np.array(self._prompts, np.uint64)
        is_held = np.zeros(len(prompts), bool)
        chosen = [prompt for start, end in sources for prompt in _held_out(prompts[start:end])]
        for start, end in sources:
            is_held[start:end] = np.isin(prompts[start:end], np.array(chosen, np.uint64))
        return is_held

    def _divide(
        self,
        sources: list[Source],
        ends: list[int],
        everything: tuple[Tokens, Tokens],
        is_held: Bool[np.ndarray, " records"],
    ) -> list[SourceTokens]:
        sides, offset, counts = (self._writers("a"), self._writers("b")), 0, [(0, 0)]
        for first, last in pairwise(ends):
            for n in range(first, last):
                start, offset = offset, offset + self._lengths[n]
                for writer, values in zip(sides[int(is_held[n])], everything, strict=True):
                    writer.write(values.read(start, offset))
            counts.append((sides[0][0].count, sides[1][0].count))
        (train, train_marks), (held, held_marks) = map(_closed, sides)
        return [
            SourceTokens(
                source.name,
                train.part(before[0], after[0]),
                held.part(before[1], after[1]),
                marks=Marks(
                    train_marks.part(before[0], after[0]), held_marks.part(before[1], after[1])
                ),
            )
            for source, (before, after) in zip(sources, pairwise(counts), strict=True)
        ]


def _keep_largest(heap: list[Any], item: Any) -> None:
    (heapq.heappushpop if len(heap) >= PLACES_KEPT else heapq.heappush)(heap, item)


def _held_out(prompts: UInt64[np.ndarray, " records"]) -> UInt64[np.ndarray, " chosen"]:
    """Those with the lowest hashes, so the order of the rows does not matter."""
    distinct = np.unique(prompts)
    count = max(len(distinct) > 1, min(len(distinct) // 10, ENOUGH_PROMPTS), len(distinct) // 100)
    return distinct[:count]


def _closed(writers: tuple[ShardWriter, ShardWriter]) -> tuple[Tokens, Tokens]:
    for writer in writers:
        writer.close()
    return writers[0].tokens(), writers[1].tokens()
