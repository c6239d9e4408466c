"""Training curves: a line for each group of runs, with the range of its seeds as a band."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from lm.errors import escape
from lm.experiments.histories import Group, source_columns
from lm.reports.rendering import COLOURS, short

Axis = Literal["steps", "tokens", "time"]
AXES: dict[Axis, str] = {"steps": "steps", "tokens": "tokens", "time": "seconds in training steps"}
MAX_POINTS = 200
FEWEST_UNMARKED = 25  # A line with fewer points shows each as a dot.
ACROSS = 4
MAX_GROUPS = 21  # Seven colours and three kinds of line tell no more apart.
LONGEST_NAME = 40
PANELS = {
    "loss": "Training loss, nats a token",
    "val_loss": "Validation loss, nats a token",
    "gradient_norm": "Gradient norm, before clipping",
    "learning_rate": "Learning rate of Adam",
    "bits_per_byte": "Training bits a byte",
    "val_bits_per_byte": "Validation bits a byte",
    "tokens_per_second": "Tokens a second",
    "muon_learning_rate": "Learning rate of Muon",
}


class Curve(NamedTuple):
    x: Float[np.ndarray, " points"]
    mean: Float[np.ndarray, " points"]
    lowest: Float[np.ndarray, " points"]
    highest: Float[np.ndarray, " points"]


def curve(group: Group, column: str, axis: Axis) -> Curve | None:
    """Neighbouring steps are averaged first. A point counts the seeds that have reached it."""
    runs = [(run, known) for run in group.runs if (known := np.isfinite(run.column(column))).any()]
    if not runs:
        return None
    steps = np.unique(np.concatenate([run.columns["step"][known] for run, known in runs]))
    starts = steps[:: math.ceil(len(steps) / MAX_POINTS)]
    xs, ys = np.full((2, len(runs), len(starts)), np.nan)
    for n, (run, known) in enumerate(runs):
        step = run.columns["step"]
        size = run.config.tokens_per_step
        tokens = run.record.tokens_by(0, size) + step * size
        x = {"steps": step, "tokens": tokens, "time": run.seconds}[axis]
        points = np.searchsorted(starts, step[known], side="right") - 1
        counts = np.bincount(points)
        filled = np.flatnonzero(counts)
        for means, values in ((xs, x), (ys, run.columns[column])):
            means[n, filled] = np.bincount(points, values[known])[filled] / counts[filled]
    return Curve(np.nanmean(xs, 0), np.nanmean(ys, 0), np.nanmin(ys, 0), np.nanmax(ys, 0))


def fork(
    group: Group, groups: Sequence[Group], column: str, axis: Axis
) -> tuple[float, float] | None:
    """The point on its parent's line at which a branch left it, if that line is drawn."""
    branch = group.runs[0]
    parent = branch.record.parent
    home = next((g for g in groups if any(run.is_parent_of(branch) for run in g.runs)), None)
    if parent is None or home is None or (line := curve(home, column, axis)) is None:
        return None
    x = {"steps": parent.step, "tokens": parent.tokens, "time": parent.seconds}[axis]
    return (x, float(np.interp(x, line.x, line.mean))) if x >= line.x[0] else None


def _source_title(column: str) -> str:
    name = escape(column.partition("/")[2])
    shown = name if len(name) <= LONGEST_NAME else f"…{name[1 - LONGEST_NAME :]}"
    return f"Validation loss of\n{shown}"


def _panels(groups: Sequence[Group]) -> dict[str, str]:
    has_bits = any(group.has_bits for group in groups)
    units = {group.unit for group in groups}
    return {
        column: title.replace("a token", " or ".join(sorted(units)))
        for column, title in PANELS.items()
        if has_bits or "bits" not in column
    } | {column: _source_title(column) for column in source_columns(groups)}


def drawn(groups: Sequence[Group]) -> list[Group]:
    """Of too many, those with the lowest validation loss so far."""

    def last_loss(group: Group) -> float:
        found = group.last("val_bits_per_byte") or group.last("val_loss")
        return found[1] if found else math.inf

    lowest = sorted(groups, key=last_loss)[:MAX_GROUPS]
    return [group for group in groups if any(group is each for each in lowest)]


def draw_curves(all_groups: Sequence[Group], axis: Axis) -> Figure:
    groups = drawn(all_groups)
    all_diverged = all(group.has_diverged for group in groups)
    panels = _panels(groups)
    rows = math.ceil(len(panels) / ACROSS)
    figure = Figure(figsize=(14, 3.4 * rows + 0.25 * (len(groups) // 3)), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": COLOURS[n % len(COLOURS)], "linestyle": ("-", "--", ":")[n // len(COLOURS)]}
        for n in range(len(groups))
    ]
    grid = figure.subplots(rows, ACROSS, sharex=True)
    for spare in grid.flat[len(panels) :]:
        spare.remove()
    for axes, (column, title) in zip(grid.flat, panels.items(), strict=False):
        styled = zip(groups, styles, strict=True)
        for group, style in sorted(styled, key=lambda pair: pair[0].has_diverged):
            if (line := curve(group, column, axis)) is None:
                continue
            if group.has_diverged and axes.lines and not all_diverged:
                axes.set_ylim(axes.get_ylim())  # Its losses would flatten the others' lines.
            marker = "." if len(line.x) < FEWEST_UNMARKED else ""
            axes.plot(line.x, line.mean, linewidth=1.3, marker=marker, **style)
            if start := fork(group, groups, column, axis):
                xs, ys = [start[0], line.x[0]], [start[1], line.mean[0]]
                axes.plot(xs, ys, linewidth=1.3, marker="o", markevery=[0], markersize=4, **style)
            if len(group.runs) > 1:
                band = axes.vlines if len(line.x) == 1 else axes.fill_between
                band(line.x, line.lowest, line.highest, color=style["color"], alpha=0.25)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel(AXES[axis])
        axes.tick_params(labelbottom=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short(value)))
        if not axes.lines:
            axes.text(0.5, 0.5, "none logged", ha="center", color="#666", transform=axes.transAxes)
            axes.set_yticks([])
        elif column in PANELS and column.endswith(("rate", "second", "norm")):
            axes.set_ylim(bottom=0)
    grid[0, 0].set_xlim(left=0)
    keys = [Line2D([], [], **style) for style in styles]
    # Matplotlib would hide a name that starts with an underscore.
    names = [f" {group.name}{', diverged' if group.has_diverged else ''}" for group in groups]
    figure.legend(keys, names, loc="outside upper center", ncols=min(3, len(keys)), frameon=False)
    notes = []
    if len(groups) < len(all_groups):
        notes.append(f"Of {len(all_groups)} settings, those with the lowest loss are drawn.")
    if any(len(group.runs) > 1 for group in groups):
        notes.append("Seeds are drawn as their mean, within their range.")
    if len({group.runs[0].settings["corpus"] for group in groups}) > 1:
        notes.append("These runs' tokens differ, so their losses may not compare.")
    if notes:
        figure.supxlabel(" ".join(notes), fontsize=10)
    return figure
