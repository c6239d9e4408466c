"""The formats that hold rows. A new one is a function in a file of its own, and a line here."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from lm.errors import UserError
from lm.ingest.readers.arrow_rows import arrow_rows, parquet_rows
from lm.ingest.readers.compression import content_suffix, open_seekable, read_start, reading
from lm.ingest.readers.csv_rows import HEADER_LINES, csv_rows
from lm.ingest.readers.json_rows import json_rows
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import STRICT, Listener, ReadOptions, Row, fold, numbered_rows
from lm.ingest.readers.sheet_rows import sheet_rows
from lm.registry import Registry

FORMATS: dict[str, Callable[[File, ReadOptions], Iterator[Row]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows),
    **dict.fromkeys((".csv", ".tsv"), csv_rows),
    **dict.fromkeys((".arrow", ".feather"), arrow_rows),
    **dict.fromkeys((".xlsx", ".xlsm"), sheet_rows),
    ".parquet": parquet_rows,
}
CellReader = Callable[[BinaryIO], Iterable[Mapping[str, Any]]]  # a plug-in's
# No setting says which files a folder holds, so a run needs every format that was loaded.
_PLUGGED: Registry[object] = Registry(
    "table format",
    "data.sources",
    {suffix.removeprefix("."): read for suffix, read in FORMATS.items()},
    names_in=lambda settings: _PLUGGED,
)
SNIFFED_BYTES = 4096
_JSON_START = re.compile(r'\s*(\[\s*[{"]|\[\s*\[\s*\{|\{\s*"|(#|//|```).*\s+\{")')


def register_table_format(ending: str, read: CellReader) -> None:
    def rows(path: File, options: ReadOptions) -> Iterator[Row]:
        with open_seekable(path) as file, reading(path):
            yield from numbered_rows(read(file), str(path))

    _PLUGGED.register(ending, read)
    FORMATS[f".{ending}"] = rows


def plugged_formats() -> dict[str, str]:
    """The hash of each plug-in that adds one, by the files' ending."""
    return {ending: code for ending in _PLUGGED if (code := _PLUGGED.code_of(ending))}


def table_format(path: File) -> str | None:
    suffix = content_suffix(path)
    return suffix if suffix in FORMATS else None


def sniff_format(start: bytes, columns: Collection[str]) -> str | None:
    """By a file's first bytes, where its name says nothing. A CSV's header must have a column."""
    if start.startswith(b"PAR1\x15"):
        return ".parquet"
    if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")) and b"\0" in start[:12]:
        return ".arrow"
    if start.startswith(b"PK\x03\x04"):
        return ".xlsx" if b"xl/" in start[:SNIFFED_BYTES] else None
    # All that is looked for is ASCII, so no encoding need be known.
    head = start[:1024].replace(b"\0", b"").decode("ascii", "ignore")
    if _JSON_START.match(head):
        return ".json"
    if not (wanted := {name for name in map(fold, columns) if name in head.lower()}):
        return None
    for line in head.lower().splitlines()[:HEADER_LINES]:
        cells = {cell.strip().strip('"') for cell in re.split(r"[,;\t|]", line)}
        if cells & wanted and all(len(cell.split()) <= 4 for cell in cells):
            return ".csv"
    return None


def read_rows(
    path: File,
    columns: Collection[str],
    encoding: str | None = None,
    listener: Listener = STRICT,
    guessing: bool = False,
    kind: str | None = None,
) -> Iterator[Row]:
    kind = kind or table_format(path) or sniff_format(read_start(path, SNIFFED_BYTES), columns)
    if kind is None:
        raise UserError(f"{path} is not a table that lm reads: {', '.join(FORMATS)}.")
    return FORMATS[kind](path, ReadOptions(columns, encoding, listener, guessing))
