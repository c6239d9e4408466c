"""Which tokens are held out for validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from lm.data.store.tokens import Span, Tokens, merged

TRAIN, VALIDATION = 0, 1  # the two sides, as places in pairs
ENOUGH_DOCUMENTS = 200
HELD_OUT = 0.01  # of the documents, by their `draw`
ENOUGH_TOKENS = 3000  # If that share has fewer, a larger one is held out, for WANTED_TOKENS.
WANTED_TOKENS = 8000
LARGER_SHARES = (0.02, 0.04, 0.1)  # They are few, so that adding documents seldom moves any.


class SplitSpans(NamedTuple):
    train: list[Span]
    validation: list[Span]


class Placed(NamedTuple):
    """Where a document was written."""

    draw: float
    held_out: bool
    start: int


@dataclass
class WrittenSource:
    """Where one source's documents lie. Places count from its own first token on each side."""

    starts: tuple[int, int]  # in the training shards, and the held-out ones
    # Every document's place, until it is clear that the split by hash will stand.
    placed: list[Placed] | None
    current: int = 0  # where its latest training document starts
    longest: tuple[int, int] = (0, 0)  # where its longest one starts and ends

    def add(self, side: int, tokens: int, counts: tuple[int, int], draw: float | None) -> None:
        """Tokens that follow `counts` in the shards. With a `draw`, they begin a document."""
        start = counts[side] - self.starts[side]
        if draw is not None and self.placed is not None:
            self.placed.append(Placed(draw, side == VALIDATION, start))
            self._forget_if_enough(held_out=counts[VALIDATION] - self.starts[VALIDATION])
        if side == TRAIN:
            if draw is not None:
                self.current = start
            self._note_document(self.current, start + tokens)

    def extend(self, more: "WrittenSource", counts: tuple[int, int]) -> None:
        """Documents that were written apart, and that follow so many of its own tokens."""
        self._note_document(counts[TRAIN] + more.longest[0], counts[TRAIN] + more.longest[1])
        self._forget_if_enough(held_out=counts[VALIDATION])
        if more.placed is None:
            self.placed = None
        elif self.placed is not None:
            self.placed += [p._replace(start=p.start + counts[p.held_out]) for p in more.placed]

    def divide(self, train: Tokens, held: Tokens, is_by_hash: bool) -> SplitSpans:
        if self.placed is not None:
            return redivide(train, held, self.placed, self.longest)
        if is_by_hash:
            return top_up(train, held, self.longest)
        return SplitSpans(train.spans, held.spans)

    def _forget_if_enough(self, held_out: int) -> None:
        if len(self.placed or ()) >= ENOUGH_DOCUMENTS and held_out >= ENOUGH_TOKENS:
            self.placed = None

    def _note_document(self, start: int, end: int) -> None:
        if end - start > self.longest[1] - self.longest[0]:
            self.longest = start, end


def draw(digest: bytes) -> float:
    """A number from 0 to 1 that depends on a document's text alone."""
    return int.from_bytes(digest[:6]) / 2**48


def last_tenth(tokens: Tokens) -> SplitSpans:
    cut = len(tokens) * 9 // 10
    return SplitSpans(tokens.between(0, cut), tokens.between(cut, len(tokens)))


def top_up(train: Tokens, held: Tokens, longest: tuple[int, int]) -> SplitSpans:
    """Beside one long text, 1% of the documents is next to nothing, so its end is held out too.

    `longest` has the start and the end of the longest document in `train`.
    """
    total = len(train) + len(held)
    start, end = longest
    has_enough = len(held) > HELD_OUT / 4 * total
    is_dominant = end - start >= HELD_OUT * 2 * total
    if has_enough or not is_dominant:
        return SplitSpans(train.spans, held.spans)
    cut = end - min(int(HELD_OUT * total), (end - start) // 2)
    kept = train.between(0, cut) + train.between(end, len(train))
    return SplitSpans(kept, held.spans + train.between(cut, end))


def redivide(
    train: Tokens, held: Tokens, placed: Sequence[Placed], longest: tuple[int, int]
) -> SplitSpans:
    """Divides a corpus that has too few documents to go by hash, or where the hash chose little.

    That is known only once all is written, so the spans are rearranged and the files stay.
    """
    documents = []
    ends = {False: len(train), True: len(held)}
    for document in reversed(placed):
        source = held if document.held_out else train
        documents.append(source.between(document.start, ends[document.held_out]))
        ends[document.held_out] = document.start
    documents.reverse()

    if len(placed) < ENOUGH_DOCUMENTS:
        return last_tenth(Tokens(merged(chain(*documents)), train.vocab_size))
    usual = top_up(train, held, longest)
    if _count(usual.validation) >= ENOUGH_TOKENS:
        return usual
    return _larger_share(documents, [document.draw for document in placed], train.vocab_size)


def _larger_share(documents: list[list[Span]], draws: list[float], vocab_size: int) -> SplitSpans:
    """A document that is a large part of the corpus gives only its end."""
    sizes = list(map(_count, documents))
    tenth = sum(sizes) // 10
    short = [n for n, size in enumerate(sizes) if size <= tenth / 2]
    for share in LARGER_SHARES:
        chosen = {n for n in short if draws[n] < share} or {min(short, key=draws.__getitem__)}
        if (count := sum(sizes[n] for n in chosen)) >= WANTED_TOKENS:
            break
    validation = [documents[n] for n in sorted(chosen)]
    longest = sizes.index(max(sizes))
    missing = min(WANTED_TOKENS, tenth) - count
    if sizes[longest] > tenth / 2 and missing > 0:
        tokens = Tokens(documents[longest], vocab_size)
        cut = len(tokens) - min(missing, len(tokens) // 2)
        documents[longest] = tokens.between(0, cut)
        validation.append(tokens.between(cut, len(tokens)))
    train = [spans for n, spans in enumerate(documents) if n not in chosen]
    return SplitSpans(merged(chain(*train)), merged(chain(*validation)))


def _count(spans: Sequence[Span]) -> int:
    return sum(span.count for span in spans)
