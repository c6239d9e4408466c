"""A panel for each task that ran, as in the GPT-2 paper's first figure."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from lm.evaluation.results import Result, is_core_task
from lm.evaluation.series import in_order, place_of, series_of
from lm.reports import core_panel, glossary
from lm.reports.panel import (
    BASELINE,
    NO_HINT,
    PAPER,
    PARAMETERS,
    WARNING_COLOUR,
    Panel,
    Style,
    known_scores,
    paper_scores,
    series_name,
)
from lm.reports.rendering import COLOURS, clipped
from lm.reports.table import DEMO_NOTICE, by_task, is_demo

PANEL_WIDTH, PANEL_HEIGHT, LEGEND_ROW = 3.3, 3.6, 0.22  # in inches
MOST_COLUMNS = 4
_SHAPES = "oD^vPX"
Legend = list[tuple[str, Style]]


def is_by_step(results: Sequence[Result]) -> bool:
    """Whether some run has scores at more than one step."""
    return any(len(set(map(place_of, series))) > 1 for series in series_of(results))


def draw_figure(results: Sequence[Result], *, narrow: bool = False) -> Figure:
    """`narrow` is for the page on a phone: one column, under the legend."""
    measured = in_order([result for result in results if result["metrics"]])
    if not measured:
        figure = Figure(figsize=(PANEL_WIDTH, 0.6))
        figure.text(0.5, 0.5, "No task could be run.", ha="center", va="center")
        return figure
    by_step = is_by_step(measured)
    styles: dict[str, Style] = {
        name: {"color": COLOURS[n % len(COLOURS)], "marker": _SHAPES[n % len(_SHAPES)]}
        for n, name in enumerate(dict.fromkeys(series_name(r, by_step) for r in measured))
    }
    tasks = by_task([result for result in measured if not is_core_task(result)])
    core_tasks = by_task([result for result in measured if is_core_task(result)])
    layout = ConstrainedLayoutEngine(hspace=0.06, wspace=0.04)
    figure = Figure(layout=layout)
    grid, core_axes = _arrange(figure, len(tasks), core_tasks, narrow)

    panels = []
    for axes, group in zip(grid, tasks.values(), strict=True):
        panel = Panel(axes, group, styles)
        panels.append(panel)
        if by_step:
            panel.draw_by_step()
        else:
            sizes = [result["parameters"] for result in measured]
            if known_scores(group[0]):
                sizes += PARAMETERS
            panel.draw_by_size(min(sizes), max(sizes))
    legend = [*_models(measured, styles, by_step), *_references(panels, by_step)]
    if core_axes:
        core_panel.draw_tasks(core_axes, core_tasks, styles, by_step)
        legend.append(("chance", core_panel.CHANCE))
    if any(result.get("published") for result in measured):
        legend.append(("GPT-2, published (124M for a task)", PAPER | {"linestyle": ""}))
    _add_legend(figure, legend, above=narrow)
    if is_demo(results) and not narrow:  # The page has the notice too.
        figure.suptitle(DEMO_NOTICE, color=WARNING_COLOUR, fontsize=10)
        figure.set_figheight(figure.get_figheight() + 0.3)

    layout.execute(figure)
    figure.set_layout_engine("none")
    for panel in panels:
        label_levels(panel.axes, panel.levels, color=BASELINE["color"], fontsize=9)
    return figure


def _arrange(
    figure: Figure, count: int, core_tasks: Mapping[str, Sequence[Result]], narrow: bool
) -> tuple[list[Axes], Axes | None]:
    """Sizes the figure, and gives it axes for `count` panels, and for any of CORE's tasks."""
    rows = count if narrow else math.ceil(count / MOST_COLUMNS)
    columns = math.ceil(count / max(1, rows))
    width = PANEL_WIDTH * (1 if narrow else max(columns, 2.4))  # The legend needs room too.
    height = rows * PANEL_HEIGHT
    home: FigureBase = figure
    core_axes = None
    if core_tasks:
        needed = core_panel.height_of(core_tasks)
        core_home: FigureBase = figure
        if count == 1 and not narrow:  # The aggregate and its tasks stand side by side.
            home, core_home = figure.subfigures(1, 2, squeeze=False).flat
            width, height = 3 * PANEL_WIDTH, max(height, needed)
        elif count:
            heights = [height, needed]
            home, core_home = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
            height += needed
        else:
            height = needed
        core_axes = core_home.add_subplot()
    figure.set_size_inches(width, height)
    return [home.add_subplot(rows, columns, n + 1) for n in range(count)], core_axes


def _models(results: Sequence[Result], styles: Mapping[str, Style], by_step: bool) -> Legend:
    legend = []
    for name, result in {series_name(r, by_step): r for r in results}.items():
        line: Style = {"linestyle": ""}
        if by_step:
            line = {} if place_of(result) else {"linestyle": "--", "marker": ""}
        legend.append((clipped(name, 36), styles[name] | line))
    grey: Style = {"color": "#777777"}
    band = grey | {"linewidth": 8, "alpha": 0.2, "solid_capstyle": "butt"}
    bar = grey | {"linestyle": "", "marker": "|", "markersize": 11, "markeredgewidth": 1.5}
    return [*legend, ("95% interval", band if by_step else bar)]


def _references(panels: Sequence[Panel], by_step: bool) -> Legend:
    legend = []
    paper = PAPER | {"linestyle": ""}
    stated = {s.is_stated for panel in panels for s in paper_scores(panel.task) if not by_step}
    if True in stated:
        legend.append(("GPT-2 paper, stated", paper))
    if False in stated:
        legend.append(("GPT-2 paper, approximate", paper | {"markerfacecolor": "white"}))
    names = [n for panel in panels for r in panel.results for n in r.get("baselines", {})]
    for name in dict.fromkeys(names):
        style = NO_HINT | {"color": "#777777"} if name == glossary.OWN_BASELINE else BASELINE
        meaning, _ = glossary.BASELINES.get(name, ("a baseline", ""))
        legend.append((clipped(f"{name}: {meaning}", 40), style))
    return legend


def _add_legend(figure: Figure, entries: Legend, *, above: bool) -> None:
    """In as few rows as fit."""
    place: Any = f"outside {'upper' if above else 'lower'} center"
    labels = [label for label, _ in entries]
    handles = [Line2D([], [], **style) for _, style in entries]
    for rows in range(math.ceil(len(entries) / 6), len(entries) + 1):
        columns = math.ceil(len(entries) / rows)
        if columns > 1 and columns > figure.get_figwidth() / 1.7:
            continue
        legend = figure.legend(handles, labels, loc=place, ncols=columns, frameon=False, fontsize=9)
        if columns == 1 or legend.get_window_extent().width < 0.98 * figure.bbox.width:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW * rows + 0.1)


_ALONG = ((0.99, "right"), (0.02, "left"), (0.5, "center"), (0.7, "center"), (0.3, "center"))
_NEAR = ((2, "bottom"), (-3, "top"))  # in points from the line
_FARTHER = ((13, "bottom"), (-14, "top"))
# What a place for a label costs, where each line that crosses it costs 1.
_COST_OF_DISTANCE = 1.5
_COST_OF_A_MARKER = 3
_COST_OF_BEING_UNREADABLE = 100
_MARKER_RADIUS = 6  # in pixels


def label_levels(axes: Axes, levels: Sequence[tuple[str, float]], **style: Any) -> None:
    """Names each level line where that hides least. The layout must be final, as it measures."""
    paths = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]
    markers = [
        Bbox([point, point]).padded(_MARKER_RADIUS)
        for line, path in zip(axes.lines, paths, strict=True)
        if line.get_marker() not in ("None", "")
        for point in np.asarray(path.vertices)
    ]
    labels: list[Bbox] = []
    for name, value in levels:
        text = axes.annotate(
            name, (0, value), (0, 0), axes.get_yaxis_transform(), "offset points", **style
        )
        tried = []
        for (up, va), (along, ha) in product(_NEAR + _FARTHER, _ALONG):
            place = {"position": (0, up), "ha": ha, "va": va}
            text.set(**place)
            text.xy = along, value
            box = text.get_window_extent()
            is_inside = axes.bbox.y0 <= box.y0 and box.y1 <= axes.bbox.y1
            cost: float = sum(path.intersects_bbox(box, filled=False) for path in paths)
            cost += _COST_OF_A_MARKER * box.count_overlaps(markers)
            cost += _COST_OF_BEING_UNREADABLE * box.count_overlaps(labels)
            if not is_inside:
                cost += _COST_OF_BEING_UNREADABLE
            if (up, va) in _FARTHER:
                cost += _COST_OF_DISTANCE
            tried.append((cost, along, place, box))
            if not cost:
                break
        _, along, place, box = min(tried, key=lambda attempt: attempt[0])
        text.set(**place)
        text.xy = along, value
        labels.append(box)
