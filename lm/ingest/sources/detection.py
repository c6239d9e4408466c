"""Whether a file is a table, where its name does not settle that."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from lm.errors import UserError
from lm.ingest.readers.compression import content_suffix, read_start
from lm.ingest.readers.json_rows import Value, read_json_values
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import BrokenRow, Damaged, ReadOptions, Row
from lm.ingest.readers.tables import FORMATS, read_rows, sniff_format
from lm.ingest.sources import columns
from lm.ingest.sources.base import Reading
from lm.ingest.summary import Tally

# Any other ending, such as .py or .ipynb, says that the file is no table.
_SAYS_NOTHING = re.compile(
    r"|\.(te?xt|data?|raw|train|test|valid|val|dev|out|bak|orig|jl|jsonlines|tab)|.*[\d_-].*"
)
OTHER_JSON = "other JSON"
T = TypeVar("T")
_JSON_OF_PROGRAMS = (".har", ".geojson", ".gltf", ".excalidraw", ".webmanifest")
_ONLY_TEXT = re.compile(rb"(?i)\W*text\W*[\r\n]")
_USUALLY_PROSE = (".txt", ".text", ".raw")
_TEXT_IN_A_SENTENCE = re.compile(rb"(?i)[^\r\n]*(, text|text, )")


def table_kind(path: File, suffix: str, start: bytes, named: bool, reading: Reading) -> str | None:
    """A key of FORMATS, or OTHER_JSON for such as package.json, or None for text."""
    if suffix in FORMATS:
        if suffix != ".json" or named or _has_json_rows(path, reading):
            return suffix
        return suffix if _is_json_table(path, reading) else OTHER_JSON
    if suffix in _JSON_OF_PROGRAMS:
        return OTHER_JSON
    if suffix not in _USUALLY_PROSE and not _SAYS_NOTHING.fullmatch(suffix):
        return None
    names = reading.columns
    kind = sniff_format(start, names or (() if suffix in _USUALLY_PROSE else ["text"]))
    if kind == ".csv":
        return kind if _is_csv(path, reading) else None
    if kind != ".json" or _is_json_table(path, reading):
        return kind
    values, is_clean = _first_values(path, reading, columns.ROWS_TO_GUESS_FROM)
    if not suffix and len(values) > 1 and all(isinstance(v.value, dict) for v in values):
        return kind
    if is_clean:
        return OTHER_JSON
    lines = start.split(b"\n")[: columns.ROWS_TO_GUESS_FROM]
    if 2 * sum(line.startswith(b'{"') for line in lines) > max(2, len(lines)):
        raise BrokenRow(
            f"{path} is mostly JSON Lines, but not all of it is. Name it .jsonl to read its rows, "
            "or .md to read it as text."
        )
    return None


def _has_json_rows(path: File, reading: Reading) -> bool:
    values, _ = _first_values(path, reading, 2)
    rows = [Row(found.value, found.place) for found in values if isinstance(found.value, dict)]
    wanted = reading.columns or columns.TEXT_COLUMNS
    return len(rows) > 1 or any(row.has(column) for row in rows for column in wanted)


def _first_values(path: File, reading: Reading, count: int) -> tuple[list[Value], bool]:
    options = ReadOptions((), reading.data.encoding, Tally(False), False)
    return _first(read_json_values(path, options), count)


def _first(items: Iterator[T], count: int) -> tuple[list[T], bool]:
    """With whether they came without an error."""
    first: list[T] = []
    try:
        first.extend(islice(items, count))
    except Damaged:
        raise
    except UserError:
        return first, False
    return first, True


def _first_rows(path: File, kind: str, reading: Reading, skips: bool) -> tuple[list[Row], bool]:
    def rows() -> Iterator[Row]:
        wanted, guessing = reading.wanted_columns, not reading.columns
        yield from read_rows(path, wanted, reading.data.encoding, Tally(skips), guessing, kind)

    return _first(rows(), columns.ROWS_TO_GUESS_FROM)


def _is_json_table(path: File, reading: Reading) -> bool:
    """A note may quote a row of JSON, so one row is no proof unless it is all that there is."""
    rows, is_clean = _first_rows(path, ".json", reading, content_suffix(path) not in _USUALLY_PROSE)
    return (is_clean or len(rows) > 1) and columns.hold_text(rows, reading.columns)


def _is_csv(path: File, reading: Reading) -> bool:
    """Prose has commas too, so most lines must be rows. Reading a broken one says how."""
    rows, _ = _first_rows(path, ".csv", reading, skips=True)
    wide = sum(len(row.values) > 1 for row in rows)
    if reading.columns:
        return wide > 0 or not rows or content_suffix(path) not in _USUALLY_PROSE
    start = read_start(path, 200)
    is_regular = 2 * wide > len(rows) or (len(rows) > 1 and _ONLY_TEXT.match(start))
    is_a_sentence = _TEXT_IN_A_SENTENCE.match(start)
    return bool(is_regular) and not is_a_sentence and columns.hold_text(rows, reading.columns)
