"""From a table's rows to documents: which column holds the text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from lm.config.schema import DataConfig
from lm.data.readers.rows import BrokenRow, Row, fold
from lm.data.sources.base import Document
from lm.data.store.summary import Tally
from lm.errors import UserError

TEXT_COLUMNS = ("text", "content", "contents", "body", "document", "article", "story", "page")
ROWS_TO_GUESS_FROM = 20
_NOT_TEXT_NAME = re.compile(r"(.*[ _-])?(id|idx|index|url|date|time|timestamp|label|lang(uage)?)|")
_NOT_TEXT_VALUE = re.compile(r"[\d\s.,:/+%eE-]*")


def row_documents(
    rows: Iterator[Row], config: DataConfig, tally: Tally, place: str
) -> Iterator[Document]:
    first = list(islice(rows, ROWS_TO_GUESS_FROM))
    if not first:
        tally.skipped("empty tables", place)
        return
    column = _text_column(first, config.column)
    if column not in tally.summary.columns:
        tally.summary.columns.append(column)
    for row in chain(first, rows):
        try:
            text = row.text(column, may_be_empty=True)
        except BrokenRow as error:
            tally.broken(error)
        else:
            yield Document.of(text, row.place)


def _text_column(rows: Sequence[Row], named: str | None) -> str:
    """`text`; else the only column of words with a usual name; else the only one of words."""
    lengths: Counter[str] = Counter()
    for name, value in (cell for row in rows for cell in row.values.items()):
        lengths[fold(name)] += 0 if _NOT_TEXT_NAME.fullmatch(fold(name)) else _text_length(value)
    if named and (fold(named) in lengths or any(row.has(named) for row in rows)):
        return named
    if not named:
        if "text" in lengths:
            return "text"
        is_text = {fold(n) for row in rows for n, v in row.values.items() if isinstance(v, str)}
        wordy = [name for name in lengths if lengths[name] and name in is_text]
        candidates = [name for name in wordy if name in TEXT_COLUMNS] or wordy
        # A usual name does not settle it if another column has far more text, as beside "p. 4".
        if len(candidates) == 1 and 2 * lengths[candidates[0]] >= max(lengths.values()):
            return candidates[0]
    problem = f"there is no column {named}" if named else "it is ambiguous which column is the text"
    lists = [name for name, value in rows[0].values.items() if isinstance(value, list)]
    wrapped = len(rows) == 1 and lists
    raise UserError(
        f"{rows[0].place}: {problem} (it has {', '.join(lengths):.200}). Name one with --column, "
        "or leave the file out with --exclude."
        + (f" If {lists[0]} holds the rows, save that list as the whole file." if wrapped else "")
    )


def _text_length(value: object) -> int:
    """Counts words inside lists and mappings too, as in a chat's messages."""
    if isinstance(value, dict | list):
        return sum(map(_text_length, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) and not _NOT_TEXT_VALUE.fullmatch(value) else 0
