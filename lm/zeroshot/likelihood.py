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
ENOUGH_DOCUMENTS = 30  # With effectively fewer, the interval counts windows.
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

    @property
    def effective_count(self) -> float:
        """One long document among short ones counts as little more than one (Kish)."""
        return float(self.first[TOKENS] ** 2 / self.second[TOKENS, TOKENS])

    def squares(self, column: int, pooled: float) -> float:
        """The variance of the summed loss, given the sum of a column."""
        # A lone unit tells nothing of its own spread, so its distance from the others stands in.
        ratio = self.first[LOSS] / self.first[column] if self.count > 1 else pooled
        residual = np.zeros(3)
        residual[[LOSS, column]] = 1, -ratio
        return (
            float(max(0, residual @ self.second @ residual)) * self.count / max(1, self.count - 1)
        )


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
    """With no weights, every token counts alike. Each source is a stratum of its own."""
    documents = sum(source.documents.count for source in sources)
    are_enough = [round(s.documents.effective_count) >= ENOUGH_DOCUMENTS for s in sources]
    strata = [
        s.documents if enough else s.windows for s, enough in zip(sources, are_enough, strict=True)
    ]
    scales = [weights[n] / s.first[TOKENS] if weights else 1 for n, s in enumerate(strata)]
    (loss, around), (per_byte, around_bytes) = (
        _loss_per(c, strata, scales) for c in (TOKENS, BYTES)
    )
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
        "interval_over": "documents" if all(are_enough) else "windows",
    }


def _loss_per(
    column: int, strata: Sequence[Sums], scales: Sequence[float]
) -> tuple[float, list[float] | None]:
    """A ratio of sums, with Student's 95% interval by the delta method."""
    counted = [(scale, sums) for scale, sums in zip(scales, strata, strict=True) if scale]
    loss, size = (sum(scale * sums.first[c] for scale, sums in counted) for c in (LOSS, column))
    ratio = float(loss / size)
    if sum(sums.count for _, sums in counted) < 2:
        return ratio, None
    variances = [scale**2 * sums.squares(column, ratio) for scale, sums in counted]
    each = [max(1, sums.effective_count - 1) for _, sums in counted]
    spread = sum(v**2 / freedom for v, freedom in zip(variances, each, strict=True))
    freedom = sum(variances) ** 2 / spread if spread else 1  # Welch and Satterthwaite's
    margin = float(stdtrit(freedom, 0.975) * math.sqrt(sum(variances)) / size)
    return ratio, [max(0.0, ratio - margin), ratio + margin]


def _perplexity(loss: float) -> float | None:
    return math.exp(loss) if loss < 700 else None  # JSON has no infinity.
