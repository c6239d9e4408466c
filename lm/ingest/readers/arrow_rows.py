"""Rows from Parquet and from Arrow, a few at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

from lm.ingest.readers.compression import open_bytes, open_seekable, read_start
from lm.ingest.readers.members import File, check_expansion, size_of
from lm.ingest.readers.rows import Damaged, ReadOptions, Row
from lm.ingest.readers.text import BLOCK

ROWS_AT_ONCE = 64


def parquet_rows(path: File, _: ReadOptions) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with open_seekable(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            check_expansion(path, size_of(path), sum(group.total_byte_size for group in groups))
            yield from _rows(path, table.iter_batches(ROWS_AT_ONCE, use_threads=False))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Damaged(f"{path} is not a readable Parquet file ({error}).") from None


def arrow_rows(path: File, _: ReadOptions) -> Iterator[Row]:
    """`datasets` saves Arrow's stream format, and pandas its file format, as Feather."""
    import pyarrow.ipc

    try:
        if read_start(path, 6) == b"ARROW1":
            with open_seekable(path) as file:
                table = pyarrow.ipc.open_file(file)
                yield from _rows(path, map(table.get_batch, range(table.num_record_batches)))
        else:
            with open_bytes(path) as file:
                yield from _rows(path, pyarrow.ipc.open_stream(file))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Damaged(f"{path} is not a readable Arrow file ({error}).") from None


def _rows(path: File, batches: Iterable[Any]) -> Iterator[Row]:
    number = 0
    unpacked = 0
    size = size_of(path)
    for batch in batches:
        # A dictionary's repeats do not show in the sizes that a file gives.
        unpacked += batch.nbytes
        check_expansion(path, size, unpacked)
        for start in range(0, len(batch), ROWS_AT_ONCE):
            for values in batch.slice(start, ROWS_AT_ONCE).to_pylist():
                number += 1
                yield Row(values, f"{path}, row {number}")
