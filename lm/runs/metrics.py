"""`metrics.jsonl`: a row for each step, each step once, however often a run is resumed."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Required

import numpy as np
from jaxtyping import Float
from pydantic import ConfigDict, NonNegativeInt, with_config
from typing_extensions import TypedDict

from lm.errors import UserError, log
from lm.files import check_lock, open_guarded, sync_open_file
from lm.records import numbered_lines, read_line


@with_config(ConfigDict(extra="allow"))
class _Row(TypedDict, total=False):
    """The keys that lm reads back, of the metrics and of the samples. Null is not finite."""

    step: Required[NonNegativeInt]
    loss: float | None
    bits_per_byte: float | None
    tokens_per_second: float | None
    gradient_norm: float | None
    learning_rate: float | None
    muon_learning_rate: float | None
    val_loss: float | None
    val_bits_per_byte: float | None
    val_tokens: NonNegativeInt
    prompt: str
    text: str
    best_step: int


class MetricsLog:
    """With no path, as on all hosts but the first, it only remembers the last row."""

    def __init__(self, path: Path | None, last_step: int, *, every_step: bool = True):
        """Drops the rows after `last_step`: those steps were never saved, and will be run again.

        They are the file's last ones. A row that is merely odd, or out of place, stays.
        """
        self._path, self._last_start = path, 0
        self._file: BinaryIO | None = None
        self.last: dict[str, Any] = {}
        if path is None:
            return
        with open_guarded(path, "a+") as file:
            file.seek(0)
            end = 0  # of the whole lines so far
            last_end = 0  # of the last row that stays
            cut = None  # where the rows begin that are to be dropped
            for number, line in enumerate(file, 1):
                try:
                    row = _parse(line, path, number)
                except UserError:
                    row = None
                if row is None and _is_cut_short(line):
                    break
                if row and row["step"] <= last_step:
                    self.last, self._last_start, cut = row, end, None
                    last_end = end + len(line)
                elif row and cut is None:
                    follows = row["step"] == last_step + 1 or self.last.get("step") == last_step
                    cut = end if follows or not every_step else None
                end += len(line)
            check_lock(path)
            end = file.truncate(end if cut is None else cut)
            file.seek(max(0, end - 1))
            if file.read(1) not in (b"", b"\n"):  # as some editors leave it
                file.write(b"\n")
        if self.last and last_end != end:  # Only the very last row can be added to.
            self._last_start = path.stat().st_size

    def record(self, row: Mapping[str, Any]) -> None:
        """Starts a step's row, or adds to it: it is logged before it is saved, evaluated after."""
        is_new = row["step"] != self.last.get("step")
        earlier = {} if is_new else self.last
        self.last = earlier | {name: _storable(value) for name, value in row.items()}
        if self._path:
            check_lock(self._path)
            # It stays open, because a mounted bucket uploads a file each time that it is closed.
            file = self._file = self._file or open_guarded(self._path, "r+")
            if is_new:
                self._last_start = file.seek(0, os.SEEK_END)
            else:
                file.seek(self._last_start)
            file.write(json.dumps(self.last).encode() + b"\n")
            file.flush()
            if not is_new:
                file.truncate()

    def sync(self) -> None:
        """Any thread may call it."""
        if self._path:
            with self._path.open("r+b") as file:
                sync_open_file(file.fileno())

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def read_metrics(path: Path, *, quiet: bool = False) -> Iterator[dict[str, Any]]:
    """The whole rows, also of a run that is still going. The first bad one is named."""
    with suppress(FileNotFoundError):
        for number, line in numbered_lines(path):
            try:
                yield _parse(line, path, number)
            except UserError as error:
                if not (_is_cut_short(line) or quiet):
                    log.warning("Warning: %s Such rows are left out.", error)
                    quiet = True


def seconds_by_step(speeds: Any, tokens_per_step: int) -> Float[np.ndarray, " rows"]:
    """From tokens a second. A step with no known speed counts as a typical one."""
    speeds = np.array(speeds, float)
    known = speeds > 0
    typical = np.median(speeds[known]) if known.any() else np.inf
    return tokens_per_step / np.where(known, speeds, typical)


def _is_cut_short(line: bytes) -> bool:
    """By a kill, which leaves part of one row. Many rows on one line are someone's edit."""
    return not line.endswith(b"\n") and line.count(b'"step":') <= 1


def _parse(line: bytes, path: Path, number: int) -> dict[str, Any]:
    return dict(read_line(line, _Row, path, number))


def _storable(value: object) -> object:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
