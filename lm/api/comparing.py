"""`lm.compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm.experiments.comparison import compare_runs
from lm.experiments.histories import read_histories
from lm.reports import verdict


def compare(runs: str | Path | Sequence[str | Path]) -> dict[str, Any]:
    """Ranks runs, or the runs in folders, by validation loss, with those of like settings as one.

    It returns what `lm compare --json` prints.
    """
    return verdict.as_json(compare_runs(read_histories(runs)))
