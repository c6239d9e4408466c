"""One HTML file about runs: their curves, the settings that differ, and their samples."""

import json
import time
from collections.abc import Sequence
from functools import partial

from lm.reports.curves import AXES, MAX_POINTS, Axis, draw_curves
from lm.reports.histories import Group, differences, source_columns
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
            if key not in differing and (value or key != "branch")
        },
        figures={
            axis: figure_files(partial(draw_curves, groups, axis), "svg")["svg"] for axis in AXES
        },
        layers=layer_sections(groups),
        against=against,
        max_points=MAX_POINTS,
        duration=duration,
        setting=lambda v: v if isinstance(v, str) and v else json.dumps(v, ensure_ascii=False),
    )
