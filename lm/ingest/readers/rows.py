"""One row of a table, whose values are read by column name and checked as they are."""

import ast
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm.errors import UserError, log
from lm.tokenizer.bpe import without_surrogates

LONGEST_ROW = 16_000_000  # characters
_ABSENT = object()


class Number(str):
    """A number in JSON, kept as it was written: 1.10 is not 1.1."""


JSON = json.JSONDecoder(parse_float=Number, parse_int=Number)


class NoSuchColumn(UserError):
    """A table that lacks a column that was asked for."""


class BrokenRow(UserError):
    """A row that cannot be used, in a file that may otherwise be fine."""


class Damaged(BrokenRow):
    """A file that cannot be read to its end. Only the whole of what is left can be skipped."""


class Unusable(NamedTuple):
    """A cell with no value, which breaks its row only if its column is used."""

    content: str


class Listener:
    """Hears of what a reader leaves out or guesses. This one stops at a broken row."""

    def broken(self, error: BrokenRow) -> None:
        raise error

    def skipped(self, reason: str, place: str) -> None:
        pass

    def guessed(self, encoding: str, place: str) -> None:
        log.info("Note: %s is read as %s. If that guess is wrong, use --encoding.", place, encoding)


STRICT = Listener()


class ReadOptions(NamedTuple):
    columns: Collection[str]  # those that are wanted, by which a CSV's header is found
    encoding: str | None
    listener: Listener
    guessing: bool  # The user named no column, so `columns` are only the usual names.
    keeps_blank_rows: bool = False  # so that answers stay in step; an empty line has no values


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: the row is longer than {LONGEST_ROW:,} characters, or never ends. Split it, or "
        "save it as a text file, which may have any size."
    )


def fold(name: object) -> str:
    """Column names match whatever their letter case and surrounding space."""
    return str(name).strip().casefold()


@dataclass(frozen=True)
class Row:
    """A column is named as `question`, or as `choices.text` where values are nested."""

    values: Mapping[str, Any]
    place: str  # such as "test.csv, line 7"
    typed: bool = True  # Its format has lists of its own, so a text such as "[1, 2]" is a text.
    is_named: bool = True  # or else it was a bare text, and its one column's name is made up

    def error(self, problem: str) -> BrokenRow:
        return BrokenRow(f"{self.place}: {problem}.")

    def lacks(self, column: str) -> bool:
        """Unlike `has`, it counts a null as present."""
        return self._find(self.values, column) is _ABSENT

    def has(self, column: str) -> bool:
        return self._find(self.values, column) not in (_ABSENT, None)

    def get(self, column: str) -> Any:
        """The value as it is stored."""
        value = self._find(self.values, column)
        if value is _ABSENT:
            present = ", ".join(map(str, self.values)) or "none"
            raise self.error(f"there is no column {column} (it has {present:.200})")
        return value

    def nested(self, column: str) -> Any:
        """The value, or the list or mapping that its text spells."""
        return _parsed(self.get(column))

    def text(self, column: str, *, may_be_empty: bool = False) -> str:
        text = self._as_text(self.get(column), column)
        if not may_be_empty and not text.strip():
            raise self.error(f"{column} is empty")
        return text

    def texts(self, column: str) -> list[str]:
        """A list of texts, which a table cell may hold as JSON. One text is a list of one."""
        value = self.get(column)
        lists_texts = isinstance(value, str) and value.lstrip().startswith(("['", '["'))
        items = _parsed(value) if lists_texts or not self.typed else value
        if not isinstance(items, list):
            if lists_texts:
                raise self.error(f'{column} is no valid list; write it as JSON, like ["a", "b"]')
            return [self.text(column)]
        if not items:
            raise self.error(f"{column} is an empty list")
        return [self._as_text(item, column) for item in items]

    def keys(self, column: str) -> list[str]:
        """The names nested under a column, if there are any."""
        value = _parsed(self._find(self.values, column))
        if isinstance(value, Mapping):
            return [str(key) for key in value]
        nested = [fold(key).split(".") for key in self.values]
        return sorted({parts[1] for parts in nested if len(parts) > 1 and parts[0] == fold(column)})

    def index(self, column: str, count: int) -> int:
        """A whole number from 0 to `count` - 1."""
        text = self.text(column).strip().removesuffix(".0")
        if not (text.isdecimal() and len(text) < 10 and int(text) < count):
            raise self.error(f"{column} is {text!r:.40}, but it should be from 0 to {count - 1}")
        return int(text)

    def _as_text(self, value: object, column: str) -> str:
        if value is None or value != value:  # pandas writes a missing value as NaN
            return ""
        if isinstance(value, Unusable):
            raise self.error(f"{column} holds {value.content}")
        if isinstance(value, bool):
            return json.dumps(value)
        if not isinstance(value, str | int | float):
            raise self.error(f"{column} holds a {type(value).__name__}, but it should be text")
        text = str(value)
        if len(text) > LONGEST_ROW:
            raise too_long(self.place)
        try:
            text.encode()
        except UnicodeEncodeError:  # JSON can spell half a surrogate pair; no tokenizer can.
            return without_surrogates(text)
        return text

    def _find(self, table: object, column: str) -> Any:
        table = _parsed(table)
        if isinstance(table, list) and table:  # `answers.0` is one, and `answers.text` each one's
            place, _, inner = column.partition(".")
            if place.isdecimal() and len(place) < 10:
                item = table[int(place)] if int(place) < len(table) else _ABSENT
                return self._find(item, inner) if inner else item
            each = [self._find(item, column) for item in table]
            return _ABSENT if any(value is _ABSENT for value in each) else each
        if not isinstance(table, Mapping):
            return _ABSENT
        if column in table:
            return table[column]
        matches = [value for key, value in table.items() if fold(key) == fold(column)]
        if len(matches) > 1:
            raise self.error(f"more than one column is named {column}")
        if matches:
            return matches[0]
        outer, dot, inner = column.partition(".")
        return self._find(self._find(table, outer), inner) if dot else _ABSENT


def numbered_rows(rows: Iterable[Mapping[str, Any]], table: str) -> Iterator[Row]:
    """From the cells that a plug-in gives."""
    for number, cells in enumerate(rows, start=1):
        place = f"{table}, row {number}"
        if not isinstance(cells, Mapping):
            raise UserError(
                f"{place}: the plug-in gave a {type(cells).__name__}, and a row must be a dict of "
                'cells, such as {"text": "..."}.'
            )
        yield Row(cells, place)


def _parsed(value: Any) -> Any:
    """A list or mapping that a table cell holds as JSON, or as pandas writes it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return JSON.decode(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy writes ['a' 'b'], which Python would read as ['ab'].
            if repr(literal := ast.literal_eval(value.strip())) == value.strip():
                return literal
    return value
