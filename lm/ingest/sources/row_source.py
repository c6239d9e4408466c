"""A source that a plug-in adds, such as a database: it gives rows, and lm does the rest."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lm.ingest.readers.rows import numbered_rows
from lm.ingest.sources.base import Document, Part, Reading, TextSource
from lm.ingest.sources.columns import row_documents
from lm.ingest.summary import Tally


class RowSource(ABC):
    """`address` is what follows the prefix: `notes.db`, for `--data sqlite:notes.db`.

    Its rows are read as a table's are, so --column, --prompt and --label all work on them.
    """

    def __init__(self, address: str):
        self.address = address

    @abstractmethod
    def rows(self) -> Iterable[Mapping[str, Any]]:
        """Each one's cells, by column. They are read several times, and must come in one order."""

    def identity(self) -> object:
        """Anything that JSON can hold, and that changes with the rows. It keys the token store.

        This one reads them all, on every command. A version or a checksum would be quicker.
        """
        hasher = hashlib.sha256()
        for cells in self.rows():
            hasher.update(ascii(cells).encode())
        return hasher.hexdigest()


@dataclass(frozen=True)
class PluggedSource(TextSource):
    name: str  # as the user typed it
    source: RowSource
    code: str | None  # a hash of the plug-in, since other code may give other rows

    can_travel = False  # Its address may hold a password.

    def parts(self, reading: Reading, tally: Tally) -> Iterator[Part]:
        def documents() -> Iterator[Document]:
            rows = numbered_rows(self.source.rows(), self.name)
            return row_documents(rows, reading, tally, self.name)

        yield documents

    def part_sizes(self, first: int = 0, stop: int | None = None) -> list[int | None]:
        return [None]

    def identity(self) -> object:
        return [self.name, self.code, self.source.identity()]
