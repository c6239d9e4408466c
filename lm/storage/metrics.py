"""`metrics.jsonl`: a row for each step, each step once, however often a run is resumed."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


class MetricsLog:
    """With no path, as on all hosts but the first, it only remembers the last row."""

    def __init__(self, path: Path | None, last_step: int):
        """Drops the rows after `last_step`: those steps were never saved, and will be run again."""
        self._path, self._last_start = path, 0
        self.last: dict[str, Any] = {}
        if path is None:
            return
        with path.open("a+b") as file:
            file.seek(0)
            end = 0
            for line in file:
                try:
                    row = json.loads(line)
                    if row["step"] > last_step or not line.endswith(b"\n"):
                        break
                    self.last, self._last_start = row, end
                except (ValueError, KeyError, TypeError):
                    if not line.endswith(b"\n"):  # cut short by a kill
                        break
                end += len(line)
            file.truncate(end)

    def record(self, row: Mapping[str, Any]) -> None:
        """Starts a step's row, or adds to it: it is logged before it is saved, evaluated after."""
        if self._path and row["step"] != self.last.get("step"):
            self._last_start = self._path.stat().st_size
        earlier = self.last if row["step"] == self.last.get("step") else {}
        self.last = earlier | {name: _storable(value) for name, value in row.items()}
        if self._path:
            with self._path.open("r+b") as file:
                file.seek(self._last_start)
                file.write(json.dumps(self.last).encode() + b"\n")
                file.truncate()

    def sync(self) -> None:
        if self._path:
            with self._path.open("r+b") as file:
                os.fsync(file.fileno())


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows, also of a run that is still going."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and "step" in row:
                    yield row


def _storable(value: object) -> object:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
