"""What a source of text is. A text file is one document, and so is a row of a table."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import ClassVar, NamedTuple

from lm.config.data import DataConfig
from lm.errors import UserError
from lm.ingest.readers import secrets
from lm.ingest.readers.kinds import FileKind
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import STRICT, Listener, Row
from lm.ingest.sources import cutting
from lm.ingest.summary import Tally
from lm.tokenizer.base import END_OF_TEXT


@dataclass(frozen=True)
class Document:
    place: str  # for messages, such as "a.csv, line 7"
    pieces: Callable[[], Iterable[str]]  # reads it from the start; a file may outgrow memory
    text: str | None = field(default=None, kw_only=True)  # all of it, if it is in memory

    @staticmethod
    def of(text: str, place: str) -> "Document":
        return Document(place, lambda: (text,), text=text)

    def without_secrets(self, tally: Tally) -> "Document":
        if self.text is None:
            return Document(self.place, cutting.MaskedPieces(self.pieces, self.place, tally))
        text, count = secrets.mask_and_count(self.text)
        if not count:
            return self
        tally.masked(count, self.place)
        return Document.of(text, self.place)

    def digest(self) -> bytes | None:
        """A hash of the text, or None if it is blank."""
        hasher = hashlib.sha256()
        blank = True
        for piece in self.pieces():
            hasher.update(piece.encode())
            blank = blank and (not piece or piece.isspace())
        return None if blank else hasher.digest()[:16]


class RowReader(NamedTuple):
    """What to make of the rows of one table."""

    columns: Sequence[str]  # that the text comes from
    read: Callable[[Row], Sequence[Document]]  # It may raise `BrokenRow`.


class OtherFile(NamedTuple):
    """A file that is no table."""

    path: File
    start: bytes  # its first bytes
    kind: FileKind | None  # None for plain text
    is_named: bool  # The user gave it by name.


@dataclass(frozen=True)
class Reading(ABC):
    """What the sources are handed: the options, and what to make of a row or of a file."""

    data: DataConfig

    usual_columns: ClassVar[Sequence[str]] = ()  # to look for, if the options name none

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """Those that a table must have. With none, they are guessed."""

    @property
    def wanted_columns(self) -> Sequence[str]:
        """Those by which a table's header is found."""
        return self.columns or self.usual_columns

    @abstractmethod
    def check(self) -> None:
        """Refuses options that it cannot honour, or that do not go together."""

    @property
    @abstractmethod
    def advice(self) -> str:
        """What to do about a table that lacks a column, as a sentence with no full stop."""

    @abstractmethod
    def row_reader(self, first: Sequence[Row], tally: Tally, place: str) -> RowReader:
        """For the table at `place`, which begins with these rows."""

    @abstractmethod
    def read_other_file(self, file: OtherFile, tally: Tally) -> Iterable[Document]: ...

    @abstractmethod
    def divide(self, document: Document, tally: Tally) -> Iterable[Document]:
        """Those that one becomes, once its secrets are masked."""

    def meet_unclear_table(self, path: File, error: UserError, tally: Tally) -> None:
        """For a table in a folder that may be no part of the corpus, such as a budget."""
        raise error


# A file, or a shard of a data set. It is read when called, so a resumed build skips it for free.
Part = Callable[[], Iterator[Document]]


class TextSource(ABC):
    is_remote = False
    can_travel = True  # to another machine, as a pickle that may be written to a disk

    @abstractmethod
    def parts(self, reading: Reading, tally: Tally) -> Iterator[Part]:
        """Always in the same order."""

    @abstractmethod
    def identity(self) -> object:
        """Anything that JSON can hold, and that changes with the text. It keys the token store."""

    def by_split(self, listener: Listener) -> tuple["TextSource", "TextSource | None"]:
        """What to train on, and what its own names set aside for validation, if anything."""
        return self, None

    def walk(self, listener: Listener) -> Iterator[str]:
        """Its files, if it has any. Each is then one of its parts."""
        return iter(())

    def size_of(self, path: str) -> int:
        """Of one of those, in bytes."""
        return os.stat(path).st_size

    def part_sizes(self, first: int = 0, stop: int | None = None) -> list[int | None]:
        """The bytes of each of those parts, or None where they are not known."""
        return [self.size_of(path) for path in islice(self.walk(STRICT), first, stop)]

    def has_match(self, pattern: str) -> bool:
        """Whether a pattern of --exclude matches anything in it, be that read or left out."""
        return False


def some_parts(
    source: TextSource, first: int, stop: int | None, reading: Reading, tally: Tally
) -> Iterator[Part]:
    for part in islice(source.parts(reading, tally), first, stop):
        yield partial(_cleaned, part, reading, tally)


def parts(sources: Sequence[TextSource], reading: Reading, tally: Tally) -> Iterator[Part]:
    for source in sources:
        yield from some_parts(source, 0, None, reading, tally)


def documents(sources: Sequence[TextSource], reading: Reading, tally: Tally) -> Iterator[Document]:
    return (document for part in parts(sources, reading, tally) for document in part())


def _cleaned(part: Part, reading: Reading, tally: Tally) -> Iterator[Document]:
    """Secrets go first, since a marker could cut one in two."""
    try:
        for document in part():
            yield from reading.divide(document.without_secrets(tally), tally)
    except UserError as error:  # It may quote a row.
        error.args = (secrets.masked(str(error)),)
        raise


def at_markers(document: Document, marker: str | None, tally: Tally) -> Iterable[Document]:
    """The documents between the user's marker, and between lines that only say end-of-text."""
    if marker is None:
        return _at_marker_lines(document, tally)
    between = _at_marker(document, marker, tally)
    return (each for part in between for each in _at_marker_lines(part, tally))


def _at_marker(document: Document, marker: str, tally: Tally) -> Iterator[Document]:
    find = partial(cutting.occurrences, marker)
    for n, each in enumerate(_split(document, find, len(marker), tally)):
        if n > 0:
            tally.summary.found_split_marker = True
        yield each


def _at_marker_lines(document: Document, tally: Tally) -> Iterable[Document]:
    # One character is found far sooner than the whole marker.
    if document.text is not None and not ("|" in document.text and END_OF_TEXT in document.text):
        return [document]
    found = _split(document, cutting.marker_lines, cutting.LONGEST_MARKER_LINE, tally)
    return _without_blanks(found, document.place)


def _without_blanks(found: Iterable[Document], place: str) -> Iterator[Document]:
    """A marker at a file's start or end makes no empty document. A file may still be one."""
    is_empty = True
    for document in found:
        if document.text is None or document.text.strip():
            is_empty = False
            yield document
    if is_empty:
        yield Document.of("", place)


def _split(
    document: Document, find: cutting.Find, longest: int, tally: Tally
) -> Iterator[Document]:
    place = document.place
    for text in cutting.split(document.pieces, find, longest, tally):
        yield Document.of(text, place) if isinstance(text, str) else Document(place, text)
