"""From a table's rows to documents, in the way that a `Reading` chooses from the first few."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from lm.errors import UserError
from lm.ingest.readers import chats
from lm.ingest.readers.rows import BrokenRow, Row
from lm.ingest.sources.base import Document, Reading
from lm.ingest.summary import Tally

TEXT_COLUMNS = ("text", "content", "contents", "body", "document", "article", "story", "page")
ROWS_TO_GUESS_FROM = 20
PROSE_CHARACTERS = 30  # A cell of settings is usually shorter.
OR_EXCLUDE = "or leave the file out with --exclude."


class NoWords(UserError):
    """A table of nothing but numbers, dates and ids."""


def row_documents(
    rows: Iterator[Row], reading: Reading, tally: Tally, place: str
) -> Iterator[Document]:
    first = list(islice(rows, ROWS_TO_GUESS_FROM))
    if not first:
        tally.skipped("empty tables", place)
        return
    reader = reading.row_reader(first, tally, place)
    tally.used_columns(reader.columns)
    for row in chain(first, rows):
        try:
            found = reader.read(row)
        except BrokenRow as error:
            tally.broken(error)
        else:
            yield from found


def hold_text(rows: Sequence[Row], named: Sequence[str]) -> bool:
    """Whether JSON that might be a program's settings is a table of text."""
    names = [*named, *TEXT_COLUMNS]
    cells = [row.get(name) for row in rows if row.is_named for name in names if row.has(name)]
    if any(isinstance(cell, str) for cell in cells) or any(map(chats.chat_columns, rows)):
        return True
    texts = [value for row in rows for value in row.values.values() if isinstance(value, str)]
    prose = [text for text in texts if len(text) >= PROSE_CHARACTERS and " " in text]
    return 1 < len(rows) < 2 * len(prose)
