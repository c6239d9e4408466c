"""The formats that hold rows. A new one is a function in a file of its own, and a line here."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from lm.data.readers.compression import content_suffix
from lm.data.readers.csv_rows import csv_rows
from lm.data.readers.json_rows import json_rows
from lm.data.readers.parquet_rows import parquet_rows
from lm.data.readers.rows import STRICT, Listener, ReadOptions, Row
from lm.errors import UserError

FORMATS: dict[str, Callable[[Path, ReadOptions], Iterator[Row]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows),
    **dict.fromkeys((".csv", ".tsv"), csv_rows),
    ".parquet": parquet_rows,
}


def table_format(path: Path) -> str | None:
    suffix = content_suffix(path)
    return suffix if suffix in FORMATS else None


def read_rows(
    path: Path,
    columns: Collection[str],
    encoding: str | None = None,
    listener: Listener = STRICT,
    guessing: bool = False,
) -> Iterator[Row]:
    if (kind := table_format(path)) is None:
        raise UserError(f"{path} is not a table that lm reads: {', '.join(FORMATS)}.")
    return FORMATS[kind](path, ReadOptions(columns, encoding, listener, guessing))
