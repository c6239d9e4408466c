"""A model's loss on any amount of text, with its uncertainty, in flat memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lm.evaluation import intervals
from lm.evaluation.figures import Figures
from lm.evaluation.intervals import MOST_NATS, Statistics
from lm.inference.engine import Engine
from lm.inference.requests import ScoreRequest
from lm.tokenizer.base import Tokenizer, chunks_in_context

TOKENS_AT_ONCE = 1 << 17
FEWEST_AT_ONCE = 256  # windows
MOST_GROUPS = 4096
CUTS_IN_A_GROUP = 4
LOSS, TOKENS, BYTES = range(3)


class ScoredWindow(NamedTuple):
    request: ScoreRequest
    bytes: int  # of the text that it scores
    ends_document: bool = True


@dataclass
class Sums:
    """Of some units' losses, tokens and bytes. Past `MOST_GROUPS` units, several share a row."""

    count: int = 0
    _groups: Statistics = field(default_factory=lambda: np.zeros((1, 3)))

    def add(self, unit: Float[np.ndarray, " 3"]) -> None:
        if self.count == len(self._groups) < MOST_GROUPS:
            self._groups = np.vstack([self._groups, np.zeros_like(self._groups)])
        self._groups[self.count % MOST_GROUPS] += unit
        self.count += 1

    @property
    def groups(self) -> Statistics:
        return self._groups[: self.count]

    @property
    def total(self) -> Float[np.ndarray, " 3"]:
        return np.asarray(self._groups.sum(axis=0))


@dataclass
class Likelihood:
    windows: Sums = field(default_factory=Sums)
    documents: Sums = field(default_factory=Sums)


def document_windows(
    pieces: Iterable[str],
    tokenizer: Tokenizer,
    context: int,
    count: Callable[[int, int], None] | None = None,
) -> Iterator[ScoredWindow]:
    """Each token is scored once. The last window reaches back, so that it is full too.

    `count` hears of each stretch's bytes, and of how many of them the tokenizer lost.
    """
    tokens = list(tokenizer.encode_prompt(""))
    waiting = 0  # of the last tokens, those that no window has scored
    unassigned = 0  # bytes that no window has counted
    for before, text in chunks_in_context(pieces):
        ids = tokenizer.encode_chunks([text], [before])[0].tolist()
        tokens = tokens[-waiting - context - 1 :] + ids
        waiting += len(ids)
        size = len(text.encode())
        lost = tokenizer.lost_bytes(text, ids)
        unassigned += size - lost  # No loss is paid for what the model never sees.
        if count:
            count(size, lost)
        while waiting > context:
            waiting -= context
            window = tokens[-waiting - context - 1 : -waiting]
            size = int(tokenizer.byte_lengths[window[1:]].sum())
            unassigned -= size
            yield ScoredWindow(ScoreRequest(tuple(window), context), size, ends_document=False)
    if waiting:  # The bytes are the text's own, though a tokenizer may normalise it.
        yield ScoredWindow(ScoreRequest(tuple(tokens[-context - 1 :]), waiting), unassigned)


def grouped_by_document(
    windows: Iterable[ScoredWindow], end_of_text: int | None
) -> Iterator[ScoredWindow]:
    """For windows cut from a stream of documents: marks groups that share little, as documents.

    A window with a document's end inside it belongs to both sides, so a group has several such.
    """
    cuts = 0
    for window in windows:
        scored = window.request.tokens[-window.request.scored :]
        if end_of_text in scored:
            cuts += 1
        ends = scored[-1] == end_of_text or cuts == CUTS_IN_A_GROUP
        if ends:
            cuts = 0
        yield window._replace(ends_document=ends)


def measure(
    engine: Engine,
    windows: Iterable[ScoredWindow],
    batch_size: int | None,
    advance: Callable[[int], None],
) -> Likelihood:
    """`advance` hears of the bytes that are scored."""
    found = Likelihood()
    document = np.zeros(3)
    waiting = iter(windows)
    while some := list(islice(waiting, max(FEWEST_AT_ONCE, TOKENS_AT_ONCE // engine.context))):
        losses = np.zeros(len(some))
        for n, score in engine.score([window.request for window in some], batch_size):
            losses[n] = -score.logprob
            advance(some[n].bytes)
        for window, loss in zip(some, losses, strict=True):
            unit = np.array([loss, window.request.scored, window.bytes])
            found.windows.add(unit)
            document = document + unit
            if window.ends_document:
                found.documents.add(document)
                document = np.zeros(3)
    if document.any():
        found.documents.add(document)
    return found


def summarise(sources: Sequence[Likelihood], weights: Sequence[float] = ()) -> Figures:
    """With no weights, every token counts alike.

    Intervals are over documents. The windows of one are too much alike to tell of other text.
    """
    strata = [source.documents.groups for source in sources]
    totals = sum(source.windows.total for source in sources) + np.zeros(3)
    if weights:
        strata = [
            s * weight / s[:, TOKENS].sum()
            for s, weight in zip(strata, weights, strict=True)
            if weight
        ]
    elif not all(intervals.is_enough_for_loss(s[:, TOKENS]) for s in strata):
        strata = [np.vstack(strata)]  # Small sources may be enough as one sample.
    loss, around = _loss_per(TOKENS, strata, totals[TOKENS], are_weighted=bool(weights))
    per_byte, around_bytes = _loss_per(BYTES, strata, totals[BYTES], are_weighted=bool(weights))
    return {
        "loss": loss,
        "perplexity": _perplexity(loss),
        "bits_per_byte": per_byte / math.log(2),
        "tokens": int(totals[TOKENS]),
        "bytes": int(totals[BYTES]),
        "documents": sum(source.documents.count for source in sources),
        "intervals": {
            "loss": around,
            "perplexity": [_perplexity(end) for end in around] if around else None,
            "bits_per_byte": [end / math.log(2) for end in around_bytes] if around_bytes else None,
        },
    }


def _loss_per(
    column: int, strata: Sequence[Statistics], size: float, *, are_weighted: bool
) -> tuple[float, list[float] | None]:
    """A ratio of sums, with its interval by the stratified jackknife."""
    totals = np.vstack(strata).sum(axis=0)
    ratio = float(totals[LOSS] / totals[column])
    if not all(intervals.is_enough_for_loss(rows[:, TOKENS]) for rows in strata):
        return ratio, None
    influences = []
    for rows in strata:
        own = rows.sum(axis=0)
        others = own - rows
        # The rest of its source makes up for a document that is left out.
        scale = own[TOKENS] / others[:, [TOKENS]] if are_weighted else len(rows) / (len(rows) - 1)
        left_out = totals - own + scale * others
        influences.append(intervals.jackknife(left_out[:, LOSS] / left_out[:, column]))
    counts = [intervals.effective_count(rows[:, TOKENS]) for rows in strata]
    margins = intervals.student_margins(influences, counts)
    return ratio, intervals.listed(intervals.around_loss(ratio, margins, float(size)))


def _perplexity(loss: float) -> float | None:
    return math.exp(loss) if loss < MOST_NATS else None  # JSON has no infinity.
