"""Rows from JSON Lines and from JSON arrays, never with the whole file in memory."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from lm.data.rows import JSON, LONGEST_ROW, BrokenRow, Listener, Row, too_long
from lm.data.text import BLOCK
from lm.errors import UserError

_VALUE_START = re.compile(r"[^\s,\ufeff\x1a]")


def json_lines(path: Path, lines: Iterable[str], listener: Listener) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                value = JSON.decode(line)
            except (ValueError, RecursionError) as error:
                listener.broken(BrokenRow(_invalid(place, error)))
            else:
                yield from _as_row(value, place, listener)


def json_values(path: Path, text: str, file: TextIO, listener: Listener) -> Iterator[Row]:
    """The items of an array, or indented objects one after another. `text` is the file's start."""
    at, line, in_array = 0, 1, False

    def read_more() -> bool:
        nonlocal text, at
        more = file.read(max(BLOCK, len(text) - at))
        if more:
            text, at = text[at:] + more, 0
        return bool(more)

    while True:
        found = _VALUE_START.search(text, at)
        start = found.start() if found else len(text)
        line, at = line + text.count("\n", at, start), start
        place = f"{path}, line {line}"
        if not found:
            if read_more():
                continue
            if in_array:
                raise UserError(f"{place}: the file ends before its array does.")
            return
        if text[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = JSON.raw_decode(text, at)
        except RecursionError as error:
            raise UserError(_invalid(place, error)) from None
        except json.JSONDecodeError as error:
            maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if maybe_cut and len(text) - at > LONGEST_ROW:
                raise too_long(place) from None
            if maybe_cut and read_more():
                continue
            line += text.count("\n", at, error.pos)
            raise UserError(_invalid(f"{path}, line {line}", error)) from None
        yield from _as_row(value, place, listener)
        line, at = line + text.count("\n", at, end), end


def _invalid(place: str, error: Exception) -> str:
    reason = getattr(error, "msg", "nested too deeply").removesuffix(" at")
    return f"{place}: this is not valid JSON ({reason})."


def _as_row(value: object, place: str, listener: Listener) -> Iterator[Row]:
    if isinstance(value, dict):
        yield Row(value, place)
    else:
        listener.broken(
            BrokenRow(f'{place}: a row should be a JSON object, like {{"text": "..."}}.')
        )
