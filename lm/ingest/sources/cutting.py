"""Cutting keys and markers out of a text that comes in pieces, and may outgrow memory."""

import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO

from lm.ingest.readers import secrets
from lm.ingest.readers.secrets import Extent
from lm.ingest.readers.text import BLOCK
from lm.ingest.summary import Tally
from lm.tokenizer.base import END_OF_TEXT

Pieces = Callable[[], Iterable[str]]  # reads a text from its start
Find = Callable[[str, int], Iterable[Extent]]  # the places to cut out, from some index on

HELD_IN_MEMORY = 1 << 20  # characters of one document
_CONTEXT = 500  # characters before a piece that a `Find` may look at
_SPACES = 80  # the most on either side of a marker that has its line to itself
_MARKER_ENDS_LINE = re.compile(rf"{re.escape(END_OF_TEXT)}[ \t\r]{{0,{_SPACES}}}(\n|\Z)")
_STARTS_LINE = re.compile(rf"(\A|\r?\n)[ \t]{{0,{_SPACES}}}\Z")
LONGEST_MARKER_LINE = 2 * _SPACES + len(END_OF_TEXT) + 3


def marker_lines(text: str, after: int) -> Iterator[Extent]:
    """The lines that hold only an end-of-text marker, each with the newlines around it."""
    if "|" not in text:  # One character is found far sooner than several.
        return
    for marker in _MARKER_ENDS_LINE.finditer(text, after):
        start = marker.start()
        if before := _STARTS_LINE.search(text, max(0, start - _SPACES - 2), start):
            yield max(after, before.start()), marker.end()
            after = marker.end()


def occurrences(marker: str, text: str, after: int) -> Iterator[Extent]:
    while (start := text.find(marker, after)) >= 0:
        after = start + len(marker)
        yield start, after


def cut(pieces: Iterable[str], find: Find, longest: int) -> Iterator[str | None]:
    """The text, with None for each place that is cut out. None of them is over `longest`."""
    text = ""
    at = 0
    for piece in chain(pieces, [None]):
        kept = max(0, at - _CONTEXT)
        text = text[kept:] + (piece or "")
        at -= kept
        # What starts beyond this may run on into the next piece, so it waits.
        settled = len(text) if piece is None else len(text) - longest
        if settled <= at:
            continue
        for start, end in find(text, at):
            if start >= settled:
                break
            if at < start:
                yield text[at:start]
            yield None
            at = end
        if at < settled:
            yield text[at:settled]
            at = settled


class MaskedPieces:
    """A long text is read several times. Its secrets are counted once."""

    def __init__(self, pieces: Pieces, place: str, tally: Tally):
        self._pieces = pieces
        self._place = place
        self._tally = tally
        self._counted = 0
        self._is_clean = False

    def __call__(self) -> Iterable[str]:
        return self._pieces() if self._is_clean else self._masking()

    def _masking(self) -> Iterator[str]:
        count = 0
        for piece in cut(self._pieces(), secrets.find, secrets.LONGEST):
            if piece is not None:
                yield piece
                continue
            count += 1
            if count > self._counted:
                self._counted = count
                self._tally.masked(1, self._place)
            yield secrets.MASK
        self._is_clean = not count


def split(pieces: Pieces, find: Find, longest: int, tally: Tally) -> Iterator[str | Pieces]:
    """The texts between the cuts. A long one can be read until the next is asked for."""
    rest = cut(pieces(), find, longest)
    is_first = True
    has_ended = False
    has_no_cut = False

    def up_to_a_cut() -> Iterator[str]:
        nonlocal has_ended
        for piece in rest:
            if piece is None:
                return
            yield piece
        has_ended = True

    def first_again() -> Iterator[str]:
        nonlocal has_no_cut
        for piece in pieces() if has_no_cut else cut(pieces(), find, longest):
            if piece is None:
                return
            yield piece
        has_no_cut = True

    while not (has_ended or has_no_cut):
        current = up_to_a_cut()
        held = []
        size = 0
        while size <= HELD_IN_MEMORY and (piece := next(current, None)):
            held.append(piece)
            size += len(piece)
        if size <= HELD_IN_MEMORY:
            yield "".join(held)
        elif is_first:  # Most files have no marker, and are read where they lie.
            if tally.muted:  # This text was counted before a resume, so it must not be again.
                deque(current, maxlen=0)
            yield first_again
            if not has_no_cut:
                deque(current, maxlen=0)
        else:  # Finding it in the file again would mean reading all that comes before it.
            with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as file:
                file.writelines(chain(held, current))
                yield partial(_from_the_start, file)
        is_first = False


def _from_the_start(file: IO[str]) -> Iterator[str]:
    file.seek(0)
    return iter(partial(file.read, BLOCK), "")
