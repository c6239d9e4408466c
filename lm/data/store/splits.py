"""Which tokens are held out for validation."""

from collections.abc import Sequence
from typing import NamedTuple

from lm.data.store.tokens import Span, Tokens

ENOUGH_DOCUMENTS = 200
HELD_OUT = 0.01  # of the documents, by their `draw`


class Split(NamedTuple):
    train: list[Span]
    validation: list[Span]


class Placed(NamedTuple):
    """Where a document was written."""

    draw: float
    held_out: bool
    start: int


def draw(digest: bytes) -> float:
    """A number from 0 to 1 that depends on a document's text alone."""
    return int.from_bytes(digest[:6]) / 2**48


def last_tenth(tokens: Tokens) -> Split:
    cut = len(tokens) * 9 // 10
    return Split(tokens.between(0, cut), tokens.between(cut, len(tokens)))


def top_up(train: Tokens, held: Tokens, longest: tuple[int, int]) -> Split:
    """Beside one long text, 1% of the documents is next to nothing, so its end is held out too.

    `longest` has the start and the end of the longest document in `train`.
    """
    total, (start, end) = len(train) + len(held), longest
    if len(held) > HELD_OUT / 4 * total or end - start < HELD_OUT * 2 * total:
        return Split(train.spans, held.spans)
    cut = end - min(int(HELD_OUT * total), (end - start) // 2)
    kept = train.between(0, cut) + train.between(end, len(train))
    return Split(kept, held.spans + train.between(cut, end))


def redivide(train: Tokens, held: Tokens, placed: Sequence[Placed]) -> Split:
    """Divides a corpus that has too few documents to go by hash, or where the hash chose none.

    That is known only once all is written, so the spans are rearranged and the files stay.
    """
    documents, ends = [], {False: len(train), True: len(held)}
    for document in reversed(placed):
        source = held if document.held_out else train
        documents.append(source.between(document.start, ends[document.held_out]))
        ends[document.held_out] = document.start
    documents.reverse()

    if len(placed) < ENOUGH_DOCUMENTS:
        in_order = _joined([span for spans in documents for span in spans])
        return last_tenth(Tokens(in_order, train.vocab_size))
    lowest = documents.pop(placed.index(min(placed)))
    return Split(_joined([span for spans in documents for span in spans]), lowest)


def _joined(spans: Sequence[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in spans:
        if joined and joined[-1].part(joined[-1].count, joined[-1].count + span.count) == span:
            joined[-1] = joined[-1].part(0, joined[-1].count + span.count)
        else:
            joined.append(span)
    return joined
