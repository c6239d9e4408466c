"""`lm report`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import lm
from lm.cli.process import show


def report(
    runs: Annotated[
        list[Path], Argument(metavar="RUN", help="Run folders, or folders that hold runs.")
    ],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="A page, report.html by default; or .png or .svg."),
    ] = None,
    against: Annotated[
        Literal["steps", "tokens", "time"], Option(help="The x axis; a page has all three.")
    ] = "steps",
) -> None:
    """Draw runs' curves, with the settings that differ and the samples. They may still be going."""
    show(f"The report is in {lm.report(runs, out=out, against=against)}")
