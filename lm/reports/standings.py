"""A comparison's figures: the last loss against settings and compute, and the curves' ends."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, PercentFormatter

from lm.experiments.comparison import Comparison, Standing, name_of
from lm.experiments.grid import spelled
from lm.experiments.histories import History
from lm.reports.rendering import COLOURS, clipped
from lm.reports.verdict import recipe_name

MOST_PANELS = 6
ACROSS = 3
MOST_IN_A_LEGEND = len(COLOURS)
WIDE_RANGE = 4  # Values that span this factor get a logarithmic axis.
END_SHARE = 0.25  # of a run's steps
END_POINTS = 10
_GREY = "#666666"


def draw_standings(comparison: Comparison) -> Figure:
    keys = list(comparison.standings[0].settings)[:MOST_PANELS]
    columns = min(ACROSS, len(keys))
    rows = math.ceil(len(keys) / columns)
    figure = Figure(figsize=(max(7, 4.7 * columns), 4 * rows + 0.4), layout="constrained")
    for n, key in enumerate(keys, 1):
        _draw_against(figure.add_subplot(rows, columns, n), comparison, key)
    dot: dict[str, Any] = {"color": _GREY, "linestyle": ""}
    legend = {
        "mean": Line2D([], [], marker="o", **dot),
        "one seed": Line2D([], [], marker=".", alpha=0.5, **dot),
        "95% interval of the gap to the lowest": Line2D([], [], marker="|", markersize=12, **dot),
    }
    if any(each.has_diverged for each in comparison.left_out):
        legend["diverged"] = Line2D([], [], marker="x", **dot)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _draw_against(axes: Axes, comparison: Comparison, key: str) -> None:
    diverged = [each.settings for each in comparison.left_out if each.has_diverged]
    values = [each[key] for each in (*(s.settings for s in comparison.standings), *diverged)]
    is_numeric = all(type(value) in (int, float) for value in values)
    if is_numeric:
        places = {spelled(value): float(value) for value in sorted(values)}
        if min(values) > 0 and max(values) >= WIDE_RANGE * min(values):
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
    else:
        places = {name: float(n) for n, name in enumerate(dict.fromkeys(map(spelled, values)))}
        axes.set_xlim(-0.5, len(places) - 0.5)
    labels = [clipped(name, 20) for name in places]
    is_crowded = len(labels) * max(map(len, labels)) > 45
    axes.set_xticks(list(places.values()), labels, rotation=30 if is_crowded else 0)

    best = comparison.standings[0].losses.mean
    axes.axhline(best, color=_GREY, linewidth=0.8, linestyle=":")
    lines = _lines(comparison.standings, key)
    for n, (name, standings) in enumerate(lines.items()):
        colour = COLOURS[n % len(COLOURS)]
        standings.sort(key=lambda each: places[spelled(each.settings[key])])
        xs = [places[spelled(each.settings[key])] for each in standings]
        means = [each.losses.mean for each in standings]
        style = "-" if is_numeric else ""
        axes.plot(xs, means, marker="o", linestyle=style, color=colour, label=f" {name}")
        for x, each in zip(xs, standings, strict=True):
            axes.plot([x] * len(each.group.runs), each.losses.losses, ".", color=colour, alpha=0.4)
            if each.interval:
                low, high = each.interval
                axes.vlines(x, best + low, best + high, color=colour, linewidth=1)
    on_top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    for settings in diverged:
        axes.plot([places[spelled(settings[key])]], [1], "x", color=_GREY, **on_top)
    if 1 < len(lines) <= MOST_IN_A_LEGEND:
        axes.legend(frameon=False, fontsize=8)
    axes.set(xlabel=key, ylabel=f"validation loss, {comparison.unit}")
    axes.spines[["top", "right"]].set_visible(False)


def _lines(standings: Sequence[Standing], key: str) -> dict[str, list[Standing]]:
    """A line joins the groups that differ only in this setting, and in those that follow it."""
    count = len({spelled(each.settings[key]) for each in standings})

    def follows(other: str) -> bool:
        return (
            len({(spelled(s.settings[key]), spelled(s.settings[other])) for s in standings})
            == count
        )

    others = [other for other in standings[0].settings if not follows(other)]
    lines: dict[str, list[Standing]] = {}
    for each in standings:
        name = clipped(name_of({other: each.settings[other] for other in others}), 60)
        lines.setdefault(name, []).append(each)
    return lines


def draw_ends(comparison: Comparison) -> Figure:
    """Of the best few, since a poor one would stretch the axis."""
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    training, validation = figure.subplots(1, 2, sharex=True)
    column, shown = comparison.yardstick.column, comparison.standings[: len(COLOURS)]
    for each, colour in zip(shown, COLOURS, strict=False):
        runs = each.group.runs
        training.plot(*_end_of(runs, column.removeprefix("val_")), color=colour)
        validation.plot(*_end_of(runs, column), marker=".", color=colour)
        validation.plot(
            [1], [each.losses.mean], "D", color=colour, label=f" {clipped(each.name, 60)}"
        )
    training.set_title(f"Training loss, {comparison.unit}", fontsize=10)
    validation.set_title("Validation loss; the last is a diamond", fontsize=10)
    for axes in (training, validation):
        axes.set(xlabel="share of the run's steps", xlim=(1 - END_SHARE, 1.01))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=min(2, len(shown)), frameon=False)
    return figure


def _end_of(runs: Sequence[History], column: str) -> Float[np.ndarray, "2 points"]:
    """Shares of the steps, and the seeds' mean value there.

    The last validation is left out. It scores more text than the others, so the line would jump.
    """
    points = [
        (step / run.step, value)
        for run in runs
        for step, value in run.values(column).items()
        if (1 - END_SHARE) * run.step <= step < run.step
    ]
    table = np.reshape(points, (-1, 2))
    bins = np.floor((1 - table[:, 0]) / END_SHARE * END_POINTS).clip(max=END_POINTS - 1)
    return np.reshape([table[bins == n].mean(axis=0) for n in np.unique(bins)], (-1, 2)).T


def draw_laws(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for n, recipe in enumerate(comparison.recipes):
        colour, ladder = COLOURS[n % len(COLOURS)], recipe.ladder
        label = f" {clipped(recipe_name(recipe), 60)}"
        axes.plot(ladder.flops, ladder.means, "o", color=colour, label=label)
        for rung in recipe.beaten:
            axes.plot(rung.flops, rung.losses.mean, "o", color=colour, markerfacecolor="none")
        if ladder.law:
            flops = np.geomspace(ladder.flops[0], ladder.flops[-1])
            fitted = ladder.law(flops)
            axes.plot(flops, fitted, color=colour, linewidth=1.2)
            if (half := ladder.band(flops)) is not None:
                band: dict[str, Any] = {"color": colour, "alpha": 0.15, "linewidth": 0}
                axes.fill_between(flops, fitted - half, fitted + half, **band)
    axes.set(xscale="log", xlabel="FLOPs of training", ylabel=f"validation loss, {comparison.unit}")
    axes.xaxis.set_major_formatter("{x:.0e}")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
