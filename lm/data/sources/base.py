"""What a source of text is. A text file is one document, and so is a row of a table."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from lm.config.schema import DataConfig
from lm.data.readers.rows import LONGEST_ROW, Listener
from lm.data.store.tally import Tally
from lm.errors import UserError


@dataclass(frozen=True)
class Document:
    place: str  # for messages, such as "a.csv, line 7"
    pieces: Callable[[], Iterable[str]]  # reads it from the start; a file may outgrow memory

    @staticmethod
    def of(text: str, place: str) -> "Document":
        return Document(place, lambda: (text,))

    def digest(self) -> bytes | None:
        """A hash of the text, or None if it is blank."""
        hasher, blank = hashlib.sha256(), True
        for piece in self.pieces():
            hasher.update(piece.encode())
            blank = blank and (not piece or piece.isspace())
        return None if blank else hasher.digest()[:16]


# A file, or a shard of a data set. It is read when called, so a resumed build skips it for free.
Part = Callable[[], Iterator[Document]]


class TextSource(ABC):
    is_remote = False

    @abstractmethod
    def parts(self, config: DataConfig, tally: Tally) -> Iterator[Part]:
        """Always in the same order."""

    @abstractmethod
    def identity(self) -> object:
        """Anything that JSON can hold, and that changes with the text. It keys the token store."""

    def by_split(self, listener: Listener) -> tuple["TextSource", "TextSource | None"]:
        """What to train on, and what its own names set aside for validation, if anything."""
        return self, None

    def walk(self, listener: Listener) -> Iterator[str]:
        """Its local files, if it has any."""
        return iter(())


def parts(sources: Sequence[TextSource], config: DataConfig, tally: Tally) -> Iterator[Part]:
    for source in sources:
        for part in source.parts(config, tally):
            yield part if config.split_on is None else partial(_split, part, config.split_on, tally)


def documents(
    sources: Sequence[TextSource], config: DataConfig, tally: Tally
) -> Iterator[Document]:
    return (document for part in parts(sources, config, tally) for document in part())


def _split(part: Part, marker: str, tally: Tally) -> Iterator[Document]:
    for document in part():
        rest = ""
        for piece in document.pieces():
            *texts, rest = (rest + piece).split(marker)
            tally.summary.found_split_marker |= bool(texts)
            yield from (Document.of(text, document.place) for text in texts)
            if len(rest) > LONGEST_ROW:
                raise UserError(
                    f"{document.place} runs for over {LONGEST_ROW:,} characters without "
                    f"{marker!r}, which is the limit with --split-on."
                )
        yield Document.of(rest, document.place)
