"""Rows from JSON Lines and from JSON arrays, never with the whole file in memory."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from ijson import IncompleteJSONError, JSONError, ObjectBuilder, sendable_list
from ijson.backends.python import basic_parse_coro  # The C one garbles half a surrogate pair.

from lm.data.readers.compression import content_suffix
from lm.data.readers.rows import JSON, LONGEST_ROW, BrokenRow, Listener, ReadOptions, Row, too_long
from lm.data.readers.text import BLOCK, bounded_lines, find_encoding, open_text
from lm.errors import UserError

MAX_DEPTH = 200
_PIECE = re.compile(r"[^}\n]*[}\n]|.+")


def json_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    with open_text(path, find_encoding(path, options.encoding, options.listener)) as file:
        head = file.readline(4096)
        while head.isspace() and (more := file.readline(4096)):
            head += more
        # An array, or an object that its first line leaves open, is not a row a line.
        is_open = content_suffix(path) == ".json" and not head.rstrip().endswith("}")
        if is_open or re.match(r"\s*(\[|\{\s*\n)", head):
            blocks = chain([head], iter(lambda: file.read(BLOCK), ""))
            yield from json_values(path, blocks, options.listener)
        else:
            yield from json_lines(path, bounded_lines(path, file, head), options.listener)


def json_lines(path: Path, lines: Iterable[str], listener: Listener) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                value = JSON.decode(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply").removesuffix(" at")
                listener.broken(BrokenRow(f"{place}: this is not valid JSON ({reason})."))
            else:
                yield from _as_row(value, place, listener)


def json_values(path: Path, blocks: Iterable[str], listener: Listener) -> Iterator[Row]:
    """The items of an array, or indented objects one after another."""
    line, length, depth, in_array = 1, 0, 0, False
    parser = basic_parse_coro(events := sendable_list(), multiple_values=True)
    try:
        # The parser counts no lines, and lets go of its input only between two pieces.
        for piece in (found[0] for text in chain(blocks, " ") for found in _PIECE.finditer(text)):
            if (length := length + len(piece)) > LONGEST_ROW:
                raise too_long(f"{path}, line {line}")
            parser.send(piece.encode())
            for event, value in events:
                if depth == 0:
                    builder, place = ObjectBuilder(), f"{path}, line {line}"
                    if event == ("end_array" if in_array else "start_array"):
                        in_array = not in_array
                        continue
                builder.event(event, str(value) if event == "number" else value)
                depth += event.startswith("start_") - event.startswith("end_")
                if depth == 0:
                    length = 0
                    yield from _as_row(builder.value, place, listener)
                elif depth > MAX_DEPTH:
                    raise UserError(f"{place}: the row is nested more than {MAX_DEPTH} deep.")
            events.clear()
            line += piece.endswith("\n")
        parser.close()
    except IncompleteJSONError:
        raise UserError(f"{path}, line {line}: the file ends before its JSON does.") from None
    except (JSONError, json.JSONDecodeError) as error:
        raise UserError(f"{path}, line {line}: this is not valid JSON ({error!s:.80}).") from None
    finally:
        with suppress(JSONError):  # Left open, it would print that error when it is collected.
            parser.close()


def _as_row(value: object, place: str, listener: Listener) -> Iterator[Row]:
    if isinstance(value, dict):
        yield Row(value, place)
    else:
        problem = 'a row should be a JSON object, like {"text": "..."}'
        listener.broken(BrokenRow(f"{place}: {problem}."))
