"""Reading a table of any format, a row at a time."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from lm.data.compression import check_expansion, content_suffix, open_bytes
from lm.data.csv_rows import csv_rows
from lm.data.json_rows import json_lines, json_values
from lm.data.rows import STRICT, Listener, Row, bounded_lines
from lm.data.text import BLOCK, open_text
from lm.errors import UserError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def table_format(path: Path) -> str | None:
    suffix = content_suffix(path)
    return suffix if suffix in FORMATS else None


def read_rows(
    path: Path,
    columns: Collection[str],
    encoding: str | None = None,
    listener: Listener = STRICT,
    *,
    guessing: bool = False,
) -> Iterator[Row]:
    """`columns` are those wanted, or with `guessing`, those hoped for: they find a CSV's header."""
    kind = table_format(path)
    if kind is None:
        raise UserError(f"{path} is not a table that lm reads: {', '.join(FORMATS)}.")
    if kind == ".parquet":
        yield from _parquet_rows(path)
        return
    with open_text(path, encoding) as file:
        if kind in (".csv", ".tsv"):
            yield from csv_rows(path, bounded_lines(path, file), columns, listener, guessing)
            return
        head = file.readline(4096)
        while head.isspace() and (more := file.readline(4096)):
            head += more
        # An array, or an object that its first line leaves open, is not a row a line.
        if re.match(r"\s*(\[|\{\s*\n)", head) or (
            kind == ".json" and not head.rstrip().endswith("}")
        ):
            yield from json_values(path, head, file, listener)
        else:
            yield from json_lines(path, bounded_lines(path, file, head), listener)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            size = path.stat().st_size
            check_expansion(path, size, sum(group.total_byte_size for group in groups))
            number = unpacked = 0
            for batch in table.iter_batches(batch_size=64, use_threads=False):
                unpacked += batch.nbytes  # A dictionary's repeats do not show in the sizes above.
                check_expansion(path, size, unpacked)
                for values in batch.to_pylist():
                    number += 1
                    yield Row(values, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}).") from None
