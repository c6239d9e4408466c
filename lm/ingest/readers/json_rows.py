"""Rows from JSON Lines and from JSON arrays, never with a long file in memory."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from ijson import IncompleteJSONError, JSONError, ObjectBuilder, sendable_list
from ijson.backends.python import basic_parse_coro  # The C one garbles half a surrogate pair.

from lm.errors import UserError
from lm.ingest.readers import json_shapes
from lm.ingest.readers.chats import is_conversation
from lm.ingest.readers.compression import content_suffix
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import (
    JSON,
    LONGEST_ROW,
    BrokenRow,
    Listener,
    Number,
    ReadOptions,
    Row,
    too_long,
)
from lm.ingest.readers.text import BLOCK, bounded_lines, find_encoding, open_text

MAX_DEPTH = 200
_CHANGE_OF_DEPTH = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_PIECE = re.compile(r"[^}\n]*[}\n]|.+")


class Value(NamedTuple):
    value: Any
    place: str
    is_item: bool = False  # of an array; or else it stands at the top of the file


def json_rows(path: File, options: ReadOptions) -> Iterator[Row]:
    values = read_json_values(path, options)
    first = list(islice(values, 1 if _is_by_line(path) else 2))
    is_alone = len(first) == 1 and not (first[0].is_item or _is_by_line(path))
    if is_alone and isinstance(table := first[0].value, dict):
        rows = json_shapes.unwrap(table, str(path), options.columns)
        if rows is not None:
            first = [Value(row, f"{path}, row {n}", True) for n, row in enumerate(rows, start=1)]
    return as_rows(chain(first, values), options)


def read_json_values(path: File, options: ReadOptions) -> Iterator[Value]:
    with open_text(path, find_encoding(path, options.encoding, options.listener)) as file:
        head = file.readline(LONGEST_ROW)
        while head.isspace() and len(head) < LONGEST_ROW and (more := file.readline(LONGEST_ROW)):
            head += more
        line = head.strip()
        if _is_by_line(path):  # whatever its name says, unless it opens an array or an object
            is_whole = line != "{" and (not line.startswith("[") or _parses(line))
        else:
            is_whole = not line.startswith("[") and _parses(line)
        if is_whole:
            yield from json_lines(path, bounded_lines(path, file, head), options.listener)
        else:
            starts = (head[n : n + BLOCK] for n in range(0, len(head), BLOCK))
            yield from json_values(path, chain(starts, iter(lambda: file.read(BLOCK), "")))


def json_lines(path: File, lines: Iterable[str], listener: Listener) -> Iterator[Value]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                yield Value(JSON.decode(line), place)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply").removesuffix(" at")
                listener.broken(BrokenRow(f"{place}: this is not valid JSON ({reason})."))


def json_values(path: File, blocks: Iterable[str]) -> Iterator[Value]:
    """The items of an array, or indented objects one after another."""
    line = 1
    length = 0  # of the value that is being built, in characters
    depth = 0
    in_array = False
    has_spilled = False  # Some rows of that value have been given out already.
    events = sendable_list()
    parser = basic_parse_coro(events, multiple_values=True)
    builder = ObjectBuilder()
    place = ""
    rest = list[Any]()
    try:
        # The parser counts no lines, and lets go of its input only between two pieces.
        for piece in (found[0] for text in chain(blocks, " ") for found in _PIECE.finditer(text)):
            length += len(piece)
            if length > LONGEST_ROW:
                # Too long for a row, it may still be a wrapper such as {"data": [...]}.
                rows = list(json_shapes.spill(builder.value)) if depth and not in_array else []
                if not rows or (has_spilled and rest is not next(reversed(builder.value.values()))):
                    raise too_long(f"{path}, line {line}")
                yield from (Value(row, f"{path}, before line {line + 1}", True) for row in rows)
                length = 0
                has_spilled = True
                rest = next(reversed(builder.value.values()))
            parser.send(piece.encode())
            for event, value in events:
                if depth == 0:
                    builder = ObjectBuilder()
                    place = f"{path}, line {line}"
                    if event == ("end_array" if in_array else "start_array"):
                        in_array = not in_array
                        continue
                builder.event(event, Number(value) if event == "number" else value)
                depth += _CHANGE_OF_DEPTH.get(event, 0)
                if depth == 0 and has_spilled:
                    json_shapes.unwrap(builder.value, place, ())  # which refuses a second list
                    yield from (Value(row, f"{path}, before line {line + 1}", True) for row in rest)
                    length = 0
                    has_spilled = False
                elif depth == 0:
                    length = 0
                    yield Value(builder.value, place, in_array)
                elif depth > MAX_DEPTH:
                    raise UserError(f"{place}: the row is nested more than {MAX_DEPTH} deep.")
            events.clear()
            if piece.endswith("\n"):
                line += 1
        parser.close()
    except IncompleteJSONError:
        raise UserError(f"{path}, line {line}: the file ends before its JSON does.") from None
    except (JSONError, json.JSONDecodeError) as error:
        advice = " Write null for NaN, or save it as JSON Lines." if "NaN" in piece else ""
        raise UserError(
            f"{path}, line {line}: this is not valid JSON ({error!s:.80}).{advice}"
        ) from None
    finally:
        with suppress(JSONError):  # Left open, it would print that error when it is collected.
            parser.close()


def as_rows(values: Iterable[Value], options: ReadOptions) -> Iterator[Row]:
    """A bare text is a row of one column, and a bare conversation a row of `messages`."""
    column = next(iter(options.columns)) if len(options.columns) == 1 else "text"
    for value, place, is_item in values:
        if isinstance(value, dict):
            yield Row(value, place)
        elif isinstance(value, str) and not isinstance(value, Number):
            inner = Row({column: value}, place).nested(column)  # A row may be encoded twice.
            is_row = isinstance(inner, dict)
            yield Row(inner if is_row else {column: value}, place, is_named=is_row)
        elif is_conversation(value):
            yield Row({"messages": value}, place)
        elif isinstance(value, list) and not is_item and all(isinstance(v, dict) for v in value):
            yield from (Row(row, place) for row in value)
        else:
            problem = 'a row should be a text, or a JSON object like {"text": "..."}'
            options.listener.broken(BrokenRow(f"{place}: {problem}."))


def _is_by_line(path: File) -> bool:
    return content_suffix(path) in (".jsonl", ".ndjson")


def _parses(line: str) -> bool:
    try:
        JSON.decode(line)
    except (ValueError, RecursionError):
        return False
    return True
