"""One HTML file about runs: their curves, the settings that differ, and their samples."""

import json
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from lm.errors import UserError
from lm.experiments.comparison import compare_runs
from lm.experiments.histories import Group, differences, source_columns
from lm.reports import standings, verdict
from lm.reports.curves import AXES, MAX_POINTS, Axis, draw_curves
from lm.reports.layers import layer_sections
from lm.reports.rendering import figure_files, page
from lm.runtime.progress import duration

MARK = "lm report"  # by which such a page is known, and may be replaced


def runs_page(groups: Sequence[Group], against: Axis) -> str:
    firsts = [group.runs[0] for group in groups]
    differing = differences(firsts)
    return page(
        "runs.html",
        mark=MARK,
        now=time.strftime("%Y-%m-%d %H:%M %Z"),
        groups=groups,
        differing=differing,
        sources=source_columns(groups),
        shared={
            key: value
            for key, value in firsts[0].settings.items()
            if key not in differing and (value or key not in ("branch", "init_weights"))
        },
        figures={
            axis: figure_files(partial(draw_curves, groups, axis), "svg")["svg"] for axis in AXES
        },
        layers=layer_sections(groups),
        against=against,
        max_points=MAX_POINTS,
        duration=duration,
        setting=lambda v: v if isinstance(v, str) and v else json.dumps(v, ensure_ascii=False),
        **_comparison(groups),
    )


def _comparison(groups: Sequence[Group]) -> dict[str, Any]:
    """What comparison.html shows. Curves are drawn for runs that do not compare too."""
    runs = [run for group in groups for run in group.runs]
    if len(groups) < 2 or not any(run.has_finished for run in runs):
        return {"comparison": None, "no_comparison": None}
    try:
        comparison = compare_runs(runs)
    except UserError as error:
        return {"comparison": None, "no_comparison": str(error)}
    drawings = {"ends": standings.draw_ends}
    if comparison.standings[0].settings:
        drawings["standings"] = standings.draw_standings
    if comparison.recipes:
        drawings["laws"] = standings.draw_laws
    figures = {
        name: figure_files(partial(draw, comparison), "svg")["svg"]
        for name, draw in drawings.items()
    }
    return {"comparison": comparison, "comparison_figures": figures, "verdict": verdict}
