"""How a run ended: with its loss on each block of the held-out text, or by diverging."""

import heapq
import re
import zlib
from collections.abc import Sequence

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from lm.data.store.tokens import Tokens
from lm.records import Record
from lm.tokenizer.base import Tokenizer

FORMAT_VERSION = 1
# Neighbouring sequences are alike, so an interval rests on a few long blocks of them.
BLOCKS = 16
SKETCH_SIZE = 128
SKETCHED_BYTES = 1 << 20
_SENTENCE_END = re.compile(r"[\n.!?。]")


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
    sketch: list[int] = Field(default=[])


def sketch_of(texts: Sequence[Tokens], tokenizer: Tokenizer) -> list[int]:
    """The smallest hashes of the texts' last sentences, which no tokenizer changes (MinHash)."""
    budget, hashes = SKETCHED_BYTES // len(texts), set()
    breaks = {tokenizer.end_of_text, *tokenizer.special_ids}
    for tokens in texts:
        ids = tokens.read(max(0, len(tokens) - budget), len(tokens))
        ids = ids[tokenizer.byte_lengths[ids[::-1]].cumsum()[::-1] <= budget].tolist()
        pieces = {n: b"\n" if n in breaks else tokenizer.piece(n) for n in set(ids)}
        text = b"".join(map(pieces.__getitem__, ids)).decode("utf-8", "replace")
        sentences = ("".join(each.lower().split()) for each in _SENTENCE_END.split(text))
        hashes |= {zlib.crc32(sentence.encode()) for sentence in sentences}
    return heapq.nsmallest(SKETCH_SIZE, hashes)


def overlap(first: Sequence[int], second: Sequence[int]) -> float:
    """From two sketches, about what share of their sentences both texts have."""
    sample = heapq.nsmallest(SKETCH_SIZE, {*first, *second})
    return len(set(sample).intersection(first, second)) / max(1, len(sample))
