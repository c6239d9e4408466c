"""The part of a run report that draws each layer's sizes, and says which stand out."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from lm.errors import log
from lm.experiments.histories import Group
from lm.reports.rendering import COLOURS, figure_files
from lm.reports.spikes import (
    MOST_TROUBLES,
    SETTLING,
    STANDS_OUT,
    WINDOW,
    Rises,
    Trouble,
    rises_of,
    troubles_in,
)
from lm.runs.folder import RunFolder
from lm.runs.layer_log import FIGURES, LayerHistory, read_layer_history

MOST_COLUMNS = 200  # so that each is a few pixels wide
MOST_LABELS = 20
MOST_PICTURES = 8  # A sweep may have hundreds of runs.
HIGHEST_RISE = 30  # that has a colour of its own
MOST_DECADES = 6  # of sizes that have colours of their own
TITLES = {
    "activation": "Activation: root mean square of the output",
    "gradient": "Gradient: norm before clipping",
    "update": "Update: norm of the change in the weights",
}
NOT_FINITE = "#00e5ff"


class LayerSection(NamedTuple):
    name: str
    summary: list[str]
    picture: bytes | None


def layer_sections(groups: Sequence[Group]) -> list[LayerSection]:
    """One for each run that logged its layers. What stands out is also told, as a note."""
    sections: list[LayerSection] = []
    for run in (run for group in groups for run in group.runs):
        if (history := read_layer_history(RunFolder(run.path).layers)) is None:
            continue
        rises = rises_of(history)
        troubles = troubles_in(history, rises)
        for trouble in troubles:
            log.info("%s: %s", run.name, trouble.text)
        picture = None
        if len(sections) < MOST_PICTURES:
            picture = figure_files(partial(draw_layers, history, rises, troubles), "png")["png"]
        summary = [trouble.text for trouble in troubles] or [_calm(history)]
        if len(troubles) >= MOST_TROUBLES:
            summary.append(
                f"There may be more. A report names only {MOST_TROUBLES} spikes, and "
                f"the first {MOST_TROUBLES} places that were not finite."
            )
        sections.append(LayerSection(run.name, summary, picture))
    return sections


def _calm(history: LayerHistory) -> str:
    judged = history.steps[1:][history.steps[1:] > SETTLING]
    if not len(judged):
        return f"All was finite. Spikes are looked for only after step {SETTLING}."
    return (
        f"No layer stands out: from step {judged[0]} to step {judged[-1]}, no size that was logged "
        f"rose to {STANDS_OUT} times its usual one."
    )


def draw_layers(history: LayerHistory, rises: Rises, troubles: Sequence[Trouble]) -> Figure:
    """Heat maps of layers against steps: the sizes on the left, and their rises on the right."""
    height = float(np.clip(0.17 * len(history.layers), 1.5, 4))
    figure = Figure(figsize=(14, 1.9 + len(FIGURES) * (height + 0.35)), layout="constrained")
    ratios = [1.2] + [height] * len(FIGURES)
    top, *grid = figure.subplots(len(ratios), 2, sharex=True, height_ratios=ratios)
    edges = column_edges(history)
    for axes in top:
        loss = highest_in_columns(history, history.loss)
        axes.stairs(loss, edges, baseline=None, color=COLOURS[0])
        axes.set_title("Training loss", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    for n, (left, right) in enumerate(grid):
        is_bad = highest_in_columns(history, ~np.isfinite(history.sizes[:, n])) > 0
        sizes = highest_in_columns(history, history.sizes[:, n])
        _heat_map(left, edges, sizes, is_bad, "viridis", _scale_for(sizes))
        risen = highest_in_columns(history, rises[:, n])
        _heat_map(right, edges, risen, is_bad, "OrRd", LogNorm(1, HIGHEST_RISE))
        if edges[0] < SETTLING:  # What is not judged should not catch the eye.
            right.axvspan(edges[0], SETTLING + 0.5, color="white", alpha=0.6, linewidth=0)
        left.set_title(TITLES[FIGURES[n]], fontsize=10)
        right.set_title(f"Times its median over the {WINDOW} steps before", fontsize=10)
        _label_layers(left, history.layers)
        right.set_yticks(left.get_yticks(), [])
        for trouble in (each for each in troubles if each.figure == n):
            right.plot(trouble.step, trouble.layer, "ko", ms=14, fillstyle="none", clip_on=False)
    for axes in grid[-1]:
        axes.set_xlabel("steps")
        axes.set_xlim(edges[0], edges[-1])
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.xaxis.set_major_formatter("{x:,.0f}")
    return figure


def column_edges(history: LayerHistory) -> Float[np.ndarray, " columns+1"]:
    """Each column has the same number of whole steps."""
    first, span = history.steps[0], history.steps[-1] - history.steps[0] + 1
    width = math.ceil(span / MOST_COLUMNS)
    return np.asarray(first - 0.5 + width * np.arange(math.ceil(span / width) + 1))


def highest_in_columns(history: LayerHistory, values: np.ndarray) -> np.ndarray:
    """A mean would hide a spike of one step in a long run. A column with no value has NaN."""
    edges = column_edges(history)
    filled, starts = np.unique(np.searchsorted(edges, history.steps) - 1, return_index=True)
    highest = np.full((len(edges) - 1, *values.shape[1:]), np.nan)
    highest[filled] = np.fmax.reduceat(values, starts)
    return highest


def _scale_for(sizes: np.ndarray) -> LogNorm:
    """A few extreme sizes must not leave all the others in one colour."""
    known = sizes[sizes > 0]
    low, high = (np.quantile(known, 0.01), known.max()) if len(known) else (1, 1)
    return LogNorm(low, np.clip(high, 10 * low, 10**MOST_DECADES * low))


def _heat_map(
    axes: Axes,
    edges: np.ndarray,
    values: Float[np.ndarray, "columns layers"],
    is_bad: np.ndarray,
    colours: str,
    scale: LogNorm,
) -> None:
    rows = np.arange(values.shape[1] + 1) - 0.5
    shown = np.ma.masked_where(~(values > 0), values)
    mesh = axes.pcolormesh(edges, rows, shown.T, cmap=colormaps[colours], norm=scale)
    bad = np.ma.masked_where(~is_bad, np.ones(is_bad.shape))
    axes.pcolormesh(edges, rows, bad.T, cmap=ListedColormap([NOT_FINITE]))
    axes.set_facecolor("#d0d7de")
    axes.spines[:].set_visible(False)  # A frame would cover the last step.
    low, high = mesh.get_clim()
    ticks = LogLocator(subs=(1, 3) if high < 300 * low else (1,))
    bar = axes.figure.colorbar(mesh, pad=0.02, ticks=ticks, format="{x:g}")
    bar.minorticks_off()


def _label_layers(axes: Axes, layers: Sequence[str]) -> None:
    """Of a deep model, some are named, and always the two ends."""
    stride = math.ceil(len(layers) / MOST_LABELS)
    last = len(layers) - 1
    places = [*range(0, last - stride + 1, stride), last]
    axes.set_yticks(places, [layers[place] for place in places], fontsize=8)
