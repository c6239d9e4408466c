"""Where the rows are in a JSON file that is one object, as pandas and many data sets write it."""

from collections.abc import Collection, Iterator
from typing import Any

from lm.errors import UserError
from lm.ingest.readers.chats import chat_columns
from lm.ingest.readers.rows import Number, Row, fold


def unwrap(table: dict[str, Any], place: str, wanted: Collection[str]) -> list[Any] | None:
    """Its rows, or None if it is one row itself."""
    whole = Row(table, place)
    names = {fold(name) for name in wanted}
    values = list(table.values())
    has_a_wanted_key = not names.isdisjoint(map(fold, table))
    are_columns = all(
        isinstance(v, dict) or (isinstance(v, list) and _holds_texts(v)) for v in values
    )
    if not values or (chat_columns(whole) and not are_columns):
        return None
    if _is_list_of(table.get("columns"), str) and _is_list_of(table.get("data"), list):
        return _zipped(table["columns"], table["data"], place)  # pandas' orient="split"
    if all(isinstance(value, dict) for value in values):
        keys = list(dict.fromkeys(key for value in values for key in value))
        is_numbered = bool(keys) and all(key.isdecimal() for key in keys)
        is_regular = all(len(value) == len(keys) for value in values)
        if is_numbered or (has_a_wanted_key and is_regular):
            return [{name: column.get(key) for name, column in table.items()} for key in keys]
    # Rows may be numbered, or go by their ids.
    are_rows = all(isinstance(value, dict) and names & set(map(fold, value)) for value in values)
    if are_rows or all(key.isdecimal() for key in table):
        return values
    if all(isinstance(value, list) for value in values) and any(map(_holds_texts, values)):
        if len(values) == 1 and not has_a_wanted_key:
            return values[0]  # type: ignore[no-any-return]
        if len({len(value) for value in values}) == 1:
            return _zipped(list(table), zip(*values, strict=True), place)
    if any(whole.has(name) and isinstance(whole.get(name), str) for name in wanted):
        return None
    lists = [key for key, value in table.items() if _is_list_of(value, dict)]
    fitting = [key for key in lists if any(Row(table[key][0], place).has(n) for n in wanted)]
    lists = fitting or lists
    if len(lists) > 1:
        raise UserError(
            f"{place}: it is ambiguous which of {' and '.join(lists):.200} holds the rows. Save "
            "each list as a file of its own."
        )
    return table[lists[0]] if lists else None


def spill(table: object) -> Iterator[Any]:
    """Takes the finished rows out of an object that is still being parsed, if it wraps a list."""
    rows = next(reversed(table.values()), None) if isinstance(table, dict) else None
    if isinstance(rows, list) and _is_list_of(rows, dict):
        finished = rows[:-1]
        del rows[:-1]
        yield from finished


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, kind) for x in value)


def _holds_texts(column: list[Any]) -> bool:
    return any(isinstance(cell, str) and not isinstance(cell, Number) for cell in column)


def _zipped(names: list[str], rows: Any, place: str) -> list[Any]:
    try:
        return [dict(zip(names, row, strict=True)) for row in rows]
    except ValueError:
        raise UserError(
            f"{place}: a row of data has not as many cells as there are columns."
        ) from None
