"""How a run ended: with its loss on each block of the held-out text, or by diverging."""

import heapq
import re
import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Int
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from lm.config.training import TrainConfig
from lm.data.store.manifest import Store
from lm.data.token_records import ANSWER
from lm.records import Record
from lm.tokenizer.base import Tokenizer

FORMAT_VERSION = 1
# Neighbouring sequences are alike, so an interval rests on a few long blocks of them.
BLOCKS = 16
SKETCH_SIZE = 128
SKETCHED_BYTES = 1 << 20
_SENTENCE_END = re.compile(r"[\n.!?。]+")


class SourceLosses(Record):
    weight: NonNegativeFloat  # in the run's mean
    tokens: NonNegativeInt  # that it holds out, of which the blocks may be a sample
    # Each has the summed loss, the scored tokens and their bytes.
    blocks: list[tuple[float, float, float]] = Field(min_length=BLOCKS, max_length=BLOCKS)


class RunOutcome(Record):
    format_version: int = FORMAT_VERSION
    step: NonNegativeInt  # whose weights were scored, or at which it diverged
    diverged: str | None = None  # the sign of it
    flops: NonNegativeFloat = 0  # of all the training up to that step
    sources: list[SourceLosses] = Field(default=[])
    max_tokens: NonNegativeInt = 0  # that the validation was allowed
    sketch: list[int] = Field(default=[])  # of the text that was scored
    prompt_sketch: list[int] = Field(default=[])

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if not (self.sources or self.diverged):
            raise ValueError("sources is empty")
        return self

    def is_final(self, train: TrainConfig) -> bool:
        """A command that allows the last validation more tokens has it done again."""
        return self.diverged is not None or self.max_tokens >= train.final_eval_tokens


def sketches_of(store: Store) -> tuple[list[int], list[int]]:
    """Of the held-out text that is scored, and of its prompts.

    Each has the smallest hashes of the last sentences (MinHash), which no tokenizer changes.
    """
    sources = [source for source in store.by_source() if source.validation]
    budget, tokenizer = SKETCHED_BYTES // len(sources), store.tokenizer
    scored, prompts = set[int](), set[int]()
    for source in sources:
        end = len(source.validation)
        ids = source.validation.read(max(0, end - budget), end)
        ids = ids[tokenizer.byte_lengths[ids[::-1]].cumsum()[::-1] <= budget]
        marks = np.full(len(ids), ANSWER)
        if source.validation_marks:
            marks = source.validation_marks.read(end - len(ids), end)
        is_answer = marks == ANSWER
        prompts |= _sentence_hashes(np.where(is_answer, tokenizer.end_of_text, ids), tokenizer)
        if (is_answer[1:] & is_answer[:-1]).any():  # A lone id is a label's number, and no text.
            scored |= _sentence_hashes(np.where(is_answer, ids, tokenizer.end_of_text), tokenizer)
    return heapq.nsmallest(SKETCH_SIZE, scored), heapq.nsmallest(SKETCH_SIZE, prompts)


def _sentence_hashes(ids: Int[np.ndarray, " tokens"], tokenizer: Tokenizer) -> set[int]:
    breaks, listed = {tokenizer.end_of_text, *tokenizer.special_ids}, ids.tolist()
    pieces = {n: b"\n" if n in breaks else tokenizer.piece(n) for n in set(listed)}
    text = b"".join(map(pieces.__getitem__, listed)).decode("utf-8", "replace")
    sentences = ("".join(each.lower().split()) for each in _SENTENCE_END.split(text))
    return {zlib.crc32(sentence.encode()) for sentence in sentences if sentence}


def overlap(first: Sequence[int], second: Sequence[int]) -> float:
    """From two sketches, about what share of their sentences both texts have."""
    sample = heapq.nsmallest(SKETCH_SIZE, {*first, *second})
    return len(set(sample).intersection(first, second)) / len(sample) if sample else 1.0
