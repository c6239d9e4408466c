"""Files of rows that are grouped in cells, so that each task of the next stage reads only its own.

A file starts with each cell's first row, and with the number of rows. The rows follow.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Int, UInt64

from lm.errors import UserError
from lm.network.storage import ByteRange, Storage

CellRows = UInt64[np.ndarray, "rows width"]
ROWS_IN_MEMORY = 1 << 18
FILES_AT_ONCE = 64
_NUMBER = np.dtype("<u8")


class CellWriter:
    """Rows wait in a nameless file, so their number does not matter."""

    def __init__(self, cells: int, width: int, cell_of: Callable[[CellRows], CellRows]):
        self._width = width
        self._cell_of = cell_of
        self._counts = np.zeros(cells, np.int64)
        self._waiting = tempfile.TemporaryFile()  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.close()

    def __len__(self) -> int:
        return int(self._counts.sum())

    def add(self, rows: CellRows) -> None:
        self._counts += np.bincount(self._cells(rows), minlength=len(self._counts))
        self._waiting.write(rows.astype(_NUMBER).tobytes())

    def save(self, path: Path) -> None:
        starts = np.append(0, np.cumsum(self._counts))
        places, size = starts[:-1].copy(), self._width * _NUMBER.itemsize  # of each cell's next row
        self._waiting.seek(0)
        with path.open("wb") as file:
            header = file.write(starts.astype(_NUMBER).tobytes())
            while block := self._waiting.read(ROWS_IN_MEMORY * size):
                rows = np.frombuffer(block, _NUMBER).reshape(-1, self._width)
                rows = rows[np.argsort(self._cells(rows), kind="stable")]
                cells, firsts = np.unique(self._cells(rows), return_index=True)
                for cell, own in zip(cells, np.split(rows, firsts[1:]), strict=True):
                    if file.tell() != (place := header + int(places[cell]) * size):
                        file.seek(place)
                    file.write(own.tobytes())
                    places[cell] += len(own)

    def _cells(self, rows: CellRows) -> Int[np.ndarray, " rows"]:
        return self._cell_of(rows).astype(np.int64)


def read_cells(
    folder: Storage, names: Sequence[str], cells: int, width: int, wanted: range
) -> Iterator[CellRows]:
    """The rows that those files have in the `wanted` cells, from a few files at a time."""
    size = _NUMBER.itemsize
    header, row = (cells + 1) * size, width * size
    for first in range(0, len(names), FILES_AT_ONCE):
        some = names[first : first + FILES_AT_ONCE]
        bounds = [ByteRange(name, wanted.start * size, (wanted.stop + 1) * size) for name in some]
        ranges = [
            ByteRange(name, header + int(starts[0]) * row, header + int(starts[-1]) * row)
            for name, starts in zip(some, _numbers(folder, bounds), strict=True)
            if starts[0] < starts[-1]
        ]
        for numbers in _numbers(folder, ranges):
            yield numbers.reshape(-1, width)


def _numbers(folder: Storage, ranges: Sequence[ByteRange]) -> Iterator[UInt64[np.ndarray, " _"]]:
    for (name, start, stop), data in zip(ranges, folder.read_ranges(ranges), strict=True):
        if len(data) != stop - start:
            raise UserError(
                f"{folder / name} is cut short. Delete {folder}, and repeat the command."
            )
        yield np.frombuffer(data, _NUMBER)
