"""`lm compare`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lm.cli.process import show


def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN", help="Run folders, or folders that hold runs.")
    ],
    as_json: Annotated[bool, Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Say which settings gave the lowest validation loss, and whether the difference is real."""
    from lm.experiments.comparison import compare_runs
    from lm.experiments.histories import read_histories
    from lm.reports import verdict

    comparison = compare_runs(read_histories(runs))
    show(json.dumps(verdict.as_json(comparison)) if as_json else verdict.as_text(comparison))
