"""`lm.report`."""

from collections.abc import Sequence
from pathlib import Path

from lm.config.addresses import local_output
from lm.errors import UserError
from lm.experiments.histories import by_seed, read_histories
from lm.files import output_kind, write_bytes, write_text
from lm.reports.curves import AXES, Axis, draw_curves
from lm.reports.rendering import figure_files
from lm.reports.runs import MARK, runs_page

DEFAULT = Path("report.html")


def report(
    runs: str | Path | Sequence[str | Path],
    *,
    out: str | Path | None = None,
    against: Axis = "steps",
) -> Path:
    """Writes a page about runs (.html), or only its figure (.png or .svg), and returns its path.

    `against` is "steps", "tokens" or "time". Runs that differ only by seed are drawn as one.
    """
    path = DEFAULT if out is None else local_output(out, "--out")
    kind = output_kind(path, ("html", "png", "svg"))
    if out is None and path.exists() and MARK.encode() not in path.read_bytes()[:1000]:
        raise UserError(f"{path} exists, and is no run report. Choose a file with --out.")
    if against not in AXES:
        raise UserError(f"Curves are drawn against {', '.join(AXES)}; not against {against}.")
    groups = by_seed(read_histories(runs))
    if kind == "html":
        write_text(path, runs_page(groups, against))
    else:
        write_bytes(path, figure_files(lambda: draw_curves(groups, against), kind)[kind])
    return path
