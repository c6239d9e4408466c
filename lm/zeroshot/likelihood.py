"""A model's loss on any amount of text, with its uncertainty, in flat memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from lm.inference.engine import Engine
from lm.inference.requests import ScoreRequest
from lm.tokenizer.base import Tokenizer, chunks

TOKENS_AT_ONCE = 1 << 17
ENOUGH_DOCUMENTS = 30  # With fewer, the interval counts windows.
LOSS, TOKENS, BYTES = range(3)


class Window(NamedTuple):
    request: ScoreRequest
    bytes: int  # of the text that it scores
    ends_document: bool = True


@dataclass
class Sums:
    """Of some units' losses, tokens and bytes, and of their products: enough for a variance."""

    count: int = 0
    first: Float[np.ndarray, " 3"] = field(default_factory=lambda: np.zeros(3))
    second: Float[np.ndarray, "3 3"] = field(default_factory=lambda: np.zeros((3, 3)))

    def add(self, unit: Float[np.ndarray, " 3"]) -> None:
        self.count += 1
        self.first += unit
        self.second += np.outer(unit, unit)

    def loss_per(self, column: int) -> tuple[float, list[float] | None]:
        """A ratio of sums, with Student's 95% interval by the delta method."""
        ratio, residual = self.first[LOSS] / self.first[column], np.zeros(3)
        if self.count < 2:
            return float(ratio), None
        residual[[LOSS, column]] = 1, -ratio
        squares = max(0, residual @ self.second @ residual) * self.count / (self.count - 1)
        margin = stdtrit(self.count - 1, 0.975) * math.sqrt(squares) / self.first[column]
        return float(ratio), [max(0.0, float(ratio - margin)), float(ratio + margin)]


@dataclass
class Likelihood:
    windows: Sums = field(default_factory=Sums)
    documents: Sums = field(default_factory=Sums)


def document_windows(pieces: Iterable[str], tokenizer: Tokenizer, context: int) -> Iterator[Window]:
    """Each token is scored once. The last window reaches back, so that it is full too."""
    tokens, waiting, unassigned = list(tokenizer.encode_prompt("")), 0, 0
    for text in chunks(pieces):
        ids = tokenizer.encode_chunk(text).tolist()
        tokens, waiting = tokens[-waiting - context - 1 :] + ids, waiting + len(ids)
        unassigned += len(text.encode())
        while waiting > context:
            waiting -= context
            window = tokens[-waiting - context - 1 : -waiting]
            size = int(tokenizer.byte_lengths[window[1:]].sum())
            unassigned -= size
            yield Window(ScoreRequest(tuple(window), context), size, ends_document=False)
    if waiting:  # The bytes are the text's own, though a tokenizer may normalise it.
        yield Window(ScoreRequest(tuple(tokens[-context - 1 :]), waiting), unassigned)


def measure(
    engine: Engine,
    windows: Iterable[Window],
    batch_size: int | None,
    advance: Callable[[int], None],
) -> Likelihood:
    """`advance` hears of the bytes that are scored."""
    found, document, waiting = Likelihood(), np.zeros(3), iter(windows)
    while some := list(islice(waiting, max(256, TOKENS_AT_ONCE // engine.context))):
        losses = np.zeros(len(some))
        for n, score in engine.score([window.request for window in some], batch_size):
            losses[n] = -score.logprob
            advance(some[n].bytes)
        for window, loss in zip(some, losses, strict=True):
            found.windows.add(unit := np.array([loss, window.request.scored, window.bytes]))
            document = document + unit
            if window.ends_document:
                found.documents.add(document)
                document = np.zeros(3)
    return found


def summarise(sources: Sequence[Likelihood], weights: Sequence[float] = ()) -> dict[str, Any]:
    """With no weights, every token counts alike."""
    documents = sum(source.documents.count for source in sources)
    pooled, by_document = Sums(), documents >= ENOUGH_DOCUMENTS
    for n, source in enumerate(sources):
        sums = source.documents if by_document else source.windows
        if scale := weights[n] / sums.first[TOKENS] if weights else 1:
            pooled.count += sums.count
            pooled.first += scale * sums.first
            pooled.second += scale**2 * sums.second
    (loss, around), (per_byte, around_bytes) = map(pooled.loss_per, (TOKENS, BYTES))
    totals = sum(source.windows.first for source in sources) + np.zeros(3)
    return {
        "loss": loss,
        "perplexity": _perplexity(loss),
        "bits_per_byte": per_byte / math.log(2),
        "tokens": int(totals[TOKENS]),
        "bytes": int(totals[BYTES]),
        "documents": documents,
        "intervals": {
            "loss": around,
            "perplexity": around and [*map(_perplexity, around)],
            "bits_per_byte": around_bytes and [end / math.log(2) for end in around_bytes],
        },
        "interval_over": "documents" if by_document else "windows",
    }


def _perplexity(loss: float) -> float | None:
    return math.exp(loss) if loss < 700 else None  # JSON has no infinity.
