"""Rows from Parquet, a few at a time."""

from collections.abc import Iterator
from pathlib import Path

from lm.data.readers.compression import check_expansion, open_bytes
from lm.data.readers.rows import ReadOptions, Row
from lm.data.readers.text import BLOCK
from lm.errors import UserError


def parquet_rows(path: Path, _: ReadOptions) -> Iterator[Row]:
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
