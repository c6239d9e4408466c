"""The GPT-2 paper's first figure: four tasks' scores against parameter count."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from lm.reports.paper import PANELS, PARAMETERS, Panel
from lm.reports.rendering import COLOURS, figure_files, short
from lm.reports.table import DEMO_NOTICE, is_demo
from lm.zeroshot.results import Result

_SHAPES = "oD^vPX"
_PAPER: dict[str, Any] = {"color": "#777777", "marker": "s", "markersize": 6}
_BASELINE: dict[str, Any] = {"color": "#8C6D31", "linestyle": ":", "linewidth": 1.4}


def render_figure(results: Sequence[Result]) -> dict[str, bytes]:
    """The figure as "png" and as "svg"."""
    return figure_files(lambda: draw_figure(results), "png", "svg")


def draw_figure(results: Sequence[Result]) -> Figure:
    names = dict.fromkeys(result["model"] for result in results)
    styles: dict[str, dict[str, Any]] = {
        name: {"color": COLOURS[n % len(COLOURS)], "marker": _SHAPES[n % len(_SHAPES)]}
        for n, name in enumerate(names)
    }
    figure = Figure(figsize=(13, 4.3), layout="constrained")
    sizes = [*PARAMETERS, *(result["parameters"] for result in results)]
    for axes, panel in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        measured = [r for r in results if r["task"] == panel.task and "not_run" not in r]
        _draw_frame(axes, panel, measured, min(sizes), max(sizes))
        _draw_paper(axes, panel)
        _draw_baselines(axes, panel, measured, styles)
        for result in measured:
            value = result["metrics"][panel.metric]
            style = styles[result["model"]]
            axes.plot(
                [result["parameters"]], [value], markersize=7, zorder=4, clip_on=False, **style
            )
            if interval := result["intervals"][panel.metric]:
                axes.vlines(result["parameters"], *interval, color=style["color"], zorder=3)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)

    key = {
        f"{name}, measured": Line2D([], [], linestyle="", **style) for name, style in styles.items()
    }
    key["paper, stated"] = Line2D([], [], linestyle="--", **_PAPER)
    key["paper, approximate"] = Line2D([], [], linestyle="--", markerfacecolor="white", **_PAPER)
    key["baseline on the same rows"] = Line2D([], [], **_BASELINE)
    figure.legend(
        key.values(), key, loc="outside lower center", ncols=min(6, len(key)), frameon=False
    )
    if is_demo(results):
        figure.suptitle(DEMO_NOTICE, color="#B00020")
    return figure


def _draw_frame(
    axes: Axes, panel: Panel, measured: Sequence[Result], smallest: int, largest: int
) -> None:
    about = "not run"
    if measured:
        shots = measured[0]["protocol"]["shots"]
        about = f"{shots or 'zero'}-shot, {measured[0]['examples']:,} rows, 95% intervals"
    axes.set_title(f"{panel.title}\n{about}", fontsize=10)
    axes.set(
        xscale="log", xlim=(smallest / 1.6, largest * 1.6), xlabel="parameters", ylabel=panel.axis
    )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if largest < 200 * smallest else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: short(count)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)


def _draw_paper(axes: Axes, panel: Panel) -> None:
    points = [(x, y) for x, y in zip(PARAMETERS, panel.paper, strict=True) if y is not None]
    axes.plot(*zip(*points, strict=True), "--", linewidth=1, markerfacecolor="white", **_PAPER)
    axes.plot(*points[-1], **_PAPER)


def _draw_baselines(
    axes: Axes, panel: Panel, measured: Sequence[Result], styles: dict[str, dict[str, Any]]
) -> None:
    for name in measured[0]["baselines"] if measured else ():
        values = [result["baselines"][name]["metrics"][panel.metric] for result in measured]
        if name == "no hint":  # It belongs to a model, so it is a short line at that model's size.
            for result, value in zip(measured, values, strict=True):
                size, colour = result["parameters"], styles[result["model"]]["color"]
                axes.hlines(value, size / 1.25, size * 1.25, **_BASELINE | {"color": colour})
            size, value = max(zip((r["parameters"] for r in measured), values, strict=True))
            axes.text(size * 1.3, value, name, va="center", fontsize=8, color=_BASELINE["color"])
        else:
            axes.axhline(values[0], **_BASELINE)
            across = axes.get_yaxis_transform()
            axes.text(
                0.45,
                values[0],
                name,
                transform=across,
                va="bottom",
                fontsize=8,
                color=_BASELINE["color"],
            )
