"""Where a table's text comes from: a template, one column, or a conversation."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import partial

from lm.config.data import DataConfig
from lm.errors import UserError
from lm.ingest.readers import chats
from lm.ingest.readers.rows import Row, fold
from lm.ingest.readers.templates import columns_of, fill
from lm.ingest.sources.base import Document, RowReader
from lm.ingest.sources.columns import OR_EXCLUDE, TEXT_COLUMNS, NoWords
from lm.ingest.summary import Tally

CHATS_READ_WHOLE = "Chat rows were read whole; to learn only the replies, add --answers-only"
_NOT_TEXT_NAME = re.compile(r"(.*[ _-])?(id|idx|index|url|date|time|timestamp|label|lang(uage)?)|")
_NOT_TEXT_VALUE = re.compile(r"[\d\s.,:/+%eE-]*")
_NEARLY_THE_SAME = 0.8  # of two names, by difflib's measure


def names_in(column: str | None) -> list[str]:
    """What --column may name. A list of columns counts too, so that it is found and refused."""
    names = [column, *re.split(r"[,;\t|]", column)] if column else []
    return [name for name in names if name]


def advice(data: DataConfig, column: str = "NAME") -> str:
    """For a table that the options do not fit."""
    if data.column:
        return f"If tables differ, name each one's column, as in --column '{data.column}|{column}'"
    if data.template:
        return f"For tables that the template does not fit, add --column {column}"
    return "Name one with --column, join several with --template, or give --prompt and --answer"


def several_columns(names: Sequence[str]) -> UserError:
    template = "\\n".join(f"{{{name}}}" for name in names)
    return UserError(f"--column takes one column. To join several, use --template '{template}'.")


class TextColumns:
    """Chooses how to read one table, by its `first` rows."""

    def __init__(self, first: Sequence[Row], data: DataConfig, tally: Tally, place: str):
        self._rows = first
        self._data = data
        self._tally = tally
        self._place = place
        self._lengths = _text_lengths(first)
        self._guess = _guess(first, self._lengths)

    def reader(self) -> RowReader:
        template, column = self._data.template, self._data.column
        missing = column
        if template:
            used = columns_of(template)
            missing = next(filter(self._lacks, used), None)
            if missing is None:
                return RowReader(used, partial(_filled, template, used))
        reader = self._of_named(column) if column else self._of_unnamed(missing)
        if reader is None:
            raise self._refusal(missing)
        return reader

    def _of_named(self, option: str) -> RowReader | None:
        for column in (option, *option.split("|")):
            if self._lacks(column):
                continue
            if any(chats.has_conversation(row, column) for row in self._rows):
                return self._of_chats((column,))
            cells = [row.get(column) for row in self._rows if row.has(column)]
            holds_lists = bool(cells) and all(isinstance(cell, list) for cell in cells)
            return RowReader([column], partial(_each_item if holds_lists else _cell, column))
        listed = [name.strip() for name in re.split(r"[,;\t]", option)]
        if not any(map(self._lacks, listed)):
            raise several_columns(listed)
        return None

    def _of_unnamed(self, missing: str | None) -> RowReader | None:
        """`missing` is a column of --template that the table lacks."""
        chat = next(filter(None, map(chats.chat_columns, self._rows)), None)
        is_mistyped = missing is not None and self._nearest(missing) is not None
        if chat and self._guess != "text" and not is_mistyped:
            return self._of_chats(chat)
        if self._guess and not self._data.template:
            return RowReader([self._guess], partial(_cell, self._guess))
        return None

    def _of_chats(self, columns: tuple[str, ...]) -> RowReader:
        self._tally.note(CHATS_READ_WHOLE, self._place)
        return RowReader(columns, partial(self._transcript, columns))

    def _transcript(self, columns: tuple[str, ...], row: Row) -> list[Document]:
        """All of a document is learned, so it cannot hold a reply that must not be."""
        found = chats.conversation(row, columns, self._data.ignore_columns)
        if found.unlearned:
            reason = "rows with a reply not to learn; to use them, add --answers-only"
            self._tally.skipped(reason, row.place)
            return []
        return [Document.of(chats.transcript(found.messages), row.place)]

    def _lacks(self, column: str) -> bool:
        return all(row.lacks(column) for row in self._rows)

    def _nearest(self, name: str) -> str | None:
        return next(iter(get_close_matches(name, self._lengths, 1, _NEARLY_THE_SAME)), None)

    def _refusal(self, missing: str | None) -> UserError:
        problem = "it is ambiguous which column is the text"
        way_on = advice(self._data, "text" if self._guess == "text" else "NAME")
        if missing:
            problem = f"there is no column {missing}"
        if nearest := self._nearest(fold(missing or "")):
            way_on = f"Did you mean {nearest}? {way_on}"
        error = UserError if missing or any(self._lengths.values()) else NoWords
        present = f"it has {', '.join(self._lengths):.200}"
        return error(f"{self._rows[0].place}: {problem} ({present}). {way_on}; {OR_EXCLUDE}")


def _cell(column: str, row: Row) -> list[Document]:
    return [Document.of(row.text(column, may_be_empty=True), row.place)]


def _each_item(column: str, row: Row) -> list[Document]:
    """Each text in a list is a document, as are SQuAD's `paragraphs.context`."""

    def items(value: object) -> Iterator[Document]:
        if isinstance(value, list):
            for item in value:
                yield from items(item)
        else:
            yield from _cell(column, Row({column: value}, row.place))

    return list(items(row.get(column)))


def _filled(template: str, used: Sequence[str], row: Row) -> list[Document]:
    is_blank = not "".join(row.text(column, may_be_empty=True) for column in used).strip()
    return [Document.of("" if is_blank else fill(template, row), row.place)]


def _text_lengths(rows: Sequence[Row]) -> Counter[str]:
    """The characters of words in each column, with an entry for every column."""
    lengths: Counter[str] = Counter()
    for row in rows:
        for name, value in row.values.items():
            may_be_text = not _NOT_TEXT_NAME.fullmatch(fold(name))
            lengths[fold(name)] += _text_length(value) if may_be_text else 0
    return lengths


def _guess(rows: Sequence[Row], lengths: Counter[str]) -> str | None:
    """`text`; else the only column of words with a usual name; else the only one of words."""
    if "text" in lengths:
        return "text"
    cells = (cell for row in rows for cell in row.values.items())
    is_text = {fold(name) for name, value in cells if isinstance(value, str)}
    wordy = [name for name in lengths if lengths[name] and name in is_text]
    candidates = [name for name in wordy if name in TEXT_COLUMNS] or wordy
    # A usual name does not settle it if another column has far more text, as beside "p. 4".
    if len(candidates) == 1 and 2 * lengths[candidates[0]] >= max(lengths.values()):
        return candidates[0]
    return None


def _text_length(value: object) -> int:
    """Counts words inside lists and mappings too, as in a chat's messages."""
    if isinstance(value, dict | list):
        return sum(map(_text_length, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) and not _NOT_TEXT_VALUE.fullmatch(value) else 0
