"""`metrics.jsonl`: a row for each step, each step once, however often a run is resumed."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class MetricsLog:
    def __init__(self, path: Path, last_step: int):
        """Drops the rows after `last_step`: those steps were never saved, and will be run again."""
        self._path, self._last_start = path, 0
        self.last: dict[str, Any] = {}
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

    def append(self, row: Mapping[str, Any]) -> None:
        self._last_start, self.last = self._path.stat().st_size, {}
        self.amend(row)

    def amend(self, values: Mapping[str, Any]) -> None:
        """Adds to the last row. A step is logged before it is saved, and evaluated after."""
        # JSON has no NaN.
        self.last |= {name: v if math.isfinite(v) else None for name, v in values.items()}
        with self._path.open("r+b") as file:
            file.seek(self._last_start)
            file.write(json.dumps(self.last).encode() + b"\n")
            file.truncate()

    def sync(self) -> None:
        with self._path.open("r+b") as file:
            os.fsync(file.fileno())
