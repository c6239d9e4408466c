"""One task's panel: its main metric against model size, or against training step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation

from lm.errors import some
from lm.evaluation.core.published import MODELS
from lm.evaluation.results import Result, ScoreSet, is_of_core, is_supervised
from lm.evaluation.series import place_of, series_of
from lm.reports import core_notes, glossary
from lm.reports.glossary import OWN_BASELINE
from lm.reports.rendering import clipped, short

Style = dict[str, Any]
PAPER: Style = {"color": "#777777", "marker": "s", "markersize": 8, "linewidth": 1}
BASELINE: Style = {"color": "#8C6D31", "linestyle": ":", "linewidth": 1.4}
NO_HINT: Style = {"marker": "x", "markersize": 5, "linestyle": ""}
WARNING_COLOUR = "#B00020"
_POINT: Style = {"markeredgecolor": "white", "markeredgewidth": 0.5, "zorder": 4, "clip_on": False}
_BARE: Style = {"marker": ""}
_LARGEST = 1e100  # A logarithmic axis overflows on the way to its ticks.


def series_name(result: Result, by_step: bool) -> str:
    """What the legend calls a result's line or marker."""
    name = result["model"]
    if place := place_of(result):
        name = f"{place.run}, by step" if by_step else f"{place.run} at step {place.step:,}"
    return f"{name} (supervised)" if is_supervised(result) else name


def warn_if_not_comparable(axes: Axes, results: Sequence[Result]) -> None:
    """Under the axes, since a figure is passed on without the page's notes."""
    found = {departure for result in results for departure in result.get("not_comparable", ())}
    if reasons := [words for name, words in core_notes.DEPARTURES.items() if name in found]:
        is_all = all(result.get("not_comparable") for result in results)
        text = f"{'Not' if is_all else 'Some are not'} comparable\nwith published figures:\n"
        axes.annotate(
            text + ", ".join(reasons),
            (0.5, 0),
            (0, -4),
            axes.xaxis.label,
            "offset points",
            ha="center",
            va="top",
            color=WARNING_COLOUR,
            fontsize=8,
        )


class Panel:
    def __init__(self, axes: Axes, results: Sequence[Result], styles: Mapping[str, Style]):
        self.axes = axes
        self.results = results
        self.styles = styles
        self.task = results[0]["task"]
        self.metric = glossary.main_metric(results[0])
        self.levels: list[tuple[str, float]] = []  # the baselines, which are yet to be labelled

    def draw_by_size(self, smallest: int, largest: int) -> None:
        axes = self.axes
        axes.set(xscale="log", xlim=(smallest / 1.6, largest * 1.6))
        axes.set_xlabel("model size, in parameters")
        spread = largest / smallest
        axes.xaxis.set_major_locator(LogLocator(subs=_ticks_in_a_decade(spread), numticks=6))
        self._draw_paper()
        for result in self.results:
            style = self.styles[series_name(result, by_step=False)]
            size = result["parameters"]
            # Models of one size stand side by side, or one would hide the others.
            twins = [r["model"] for r in self.results if r["parameters"] == size]
            points = (twins.index(result["model"]) - (len(twins) - 1) / 2) * min(7, 28 / len(twins))
            shift = ScaledTranslation(points / 72, 0, axes.figure.dpi_scale_trans)
            self._draw_point(result, size, style | {"transform": axes.transData + shift})
        self._finish()

    def draw_by_step(self) -> None:
        axes = self.axes
        axes.set_xlabel("training step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        for series in series_of(self.results):
            style = self.styles[series_name(series[0], by_step=True)]
            steps = [place.step for place in map(place_of, series) if place]
            band: Style = {"color": style["color"], "alpha": 0.11, "linewidth": 0}
            if len(steps) > 1:
                values = [self._value(result) for result in series]
                size = 6 if len(steps) < 16 else 4
                axes.plot(steps, values, markersize=size, **style | _POINT)
                lows, highs = zip(*map(self._interval, series), strict=True)
                axes.fill_between(steps, lows, highs, **band)
                self._draw_own_baseline(series, steps, style)
            elif steps:
                self._draw_point(series[0], steps[0], style)
            elif not np.isnan(value := self._value(series[0])):
                axes.axhline(value, color=style["color"], linestyle="--", linewidth=1.3)
                if not np.isnan(interval := self._interval(series[0])).any():
                    axes.axhspan(*interval, **band | {"alpha": 0.06})
        self._draw_published_levels()
        self._finish()

    def _value(self, scores: ScoreSet) -> float:
        value = scores["metrics"].get(self.metric)
        return np.nan if value is None or value > _LARGEST else float(value)

    def _interval(self, result: Result) -> tuple[float, float]:
        low, high = result["intervals"].get(self.metric) or (np.nan, np.nan)
        return (low, high) if high <= _LARGEST else (np.nan, np.nan)

    def _draw_point(self, result: Result, x: int, style: Style) -> None:
        size = 6 if style["marker"] == "D" else 7  # A diamond looks larger than the others.
        self.axes.plot([x], [self._value(result)], markersize=size, **style | _POINT)
        self.axes.plot([x, x], self._interval(result), zorder=3, **style | _BARE)
        self._draw_own_baseline([result], [x], style)
        # Matplotlib leaves what is shifted out of the limits.
        self.axes.update_datalim([(x, y) for y in (self._value(result), *self._interval(result))])

    def _draw_own_baseline(self, series: Sequence[Result], xs: Sequence[int], style: Style) -> None:
        found = [result.get("baselines", {}).get(OWN_BASELINE) for result in series]
        if any(found):
            values = [self._value(scores) if scores else np.nan for scores in found]
            self.axes.plot(xs, values, clip_on=False, **style | NO_HINT)
            self.axes.update_datalim(list(zip(xs, values, strict=True)))

    def _draw_published_levels(self) -> None:
        """Up to the first that no model has reached, or the rest would flatten the curves."""
        for name, value in self.results[0].get("published", {}).items():
            self.axes.axhline(value, **BASELINE)
            self.levels.append((f"{name}, published", value))
            if value > max(map(self._value, self.results)):
                break

    def _draw_paper(self) -> None:
        scores = known_scores(self.results[0])
        if len(scores) == len(PARAMETERS):  # A line would suggest scores for the sizes left out.
            self.axes.plot(PARAMETERS, [s.value for s in scores], "--", **PAPER | _BARE)
        for size, value, is_stated in scores:
            face = PAPER["color"] if is_stated else "white"
            self.axes.plot(size, value, markerfacecolor=face, **PAPER)

    def _finish(self) -> None:
        axes = self.axes
        first = self.results[0]
        baselines = {n: s for r in self.results for n, s in r.get("baselines", {}).items()}
        for name, scores in baselines.items():
            if name != OWN_BASELINE and not np.isnan(value := self._value(scores)):
                axes.axhline(value, **BASELINE)
                self.levels.append((name, value))

        words = glossary.task_words(first)
        metric = glossary.metric(self.metric)
        shots = first["protocol"]["shots"]
        about = some(first["examples"], "example")
        if not is_of_core(first):  # whose tasks differ in that
            about = f"{shots or 'zero'}-shot, {about}"
        values = np.array([self._value(result) for result in self.results])
        if hidden := int(np.isnan(values).sum()):
            about += f"\n{some(hidden, 'score')} too large to draw"
        axes.set_title(
            "\n".join(filter(None, [clipped(words.title, 30), words.dataset, about])), fontsize=10
        )
        axes.set_ylabel(f"{clipped(metric.label, 22)} ({metric.direction})")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: short(count)))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        warn_if_not_comparable(axes, self.results)
        self._scale(values[~np.isnan(values)], metric.is_loss)

    def _scale(self, values: Float[np.ndarray, " scores"], is_loss: bool) -> None:
        axes = self.axes
        if not is_loss:
            highest = max([axes.dataLim.y1, *(value for _, value in self.levels), 1])
            lowest = min(0, 1.1 * axes.dataLim.y0)  # CORE is negative below chance.
            axes.set_ylim(lowest, min(1.1 * highest, max(105, highest)))
            if lowest < 0:
                axes.axhline(0, color="#BBBBBB", linewidth=0.8, zorder=0)
            return
        # Perplexity falls by orders of magnitude in training.
        if values.size and 0 < 5 * values.min() < values.max():
            axes.set_yscale("log")
            axes.autoscale(axis="y")
            low, high = axes.get_ylim()
            subs = (1, 2, 5) if high < 300 * low else (1,)
            axes.yaxis.set_major_locator(LogLocator(subs=subs, numticks=8))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(0, 1.08 * max(axes.dataLim.y1, 1))
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda y, _: short(y) if y < 1e15 else f"{y:g}")
        )


def _ticks_in_a_decade(spread: float) -> tuple[int, ...]:
    """`spread` is an axis's largest value over its smallest."""
    if spread < 8:
        return (1, 2, 5)
    return (1, 3) if spread < 100 else (1,)


class PaperScore(NamedTuple):
    parameters: int
    value: float
    is_stated: bool  # in the paper's text or tables, and not approximate


# The paper says 117M, 345M, 762M and 1542M; these count the same, public models.
PARAMETERS = (124_439_808, 354_823_168, 774_030_080, 1_557_611_200)
# LAMBADA is left out for its stop-word filter, and WikiText-2 for its unstated detokenizer.
_SCORES = {
    "coqa": (25.5, 42.5, 50, 55),
    "wmt14_fr_en": (0.8, 2.5, 6.8, 11.5),
    "cnn_dailymail": (16.9, 20.8, 21.5, 21.40),
    "nq_open": (1.0, None, None, 4.1),
    "wmt14_en_fr": (None, None, None, 5),
    "wsc273": (None, None, None, 70.70),
}


def paper_scores(task: str) -> list[PaperScore]:
    pairs = zip(PARAMETERS, _SCORES.get(task, ()), strict=False)
    return [PaperScore(size, x, size == PARAMETERS[-1]) for size, x in pairs if x is not None]


def known_scores(result: Result) -> list[PaperScore]:
    """GPT-2's on a result's task: from its paper, or for CORE, as nanochat publishes them."""
    if published := result.get("published"):
        sizes = dict(zip(MODELS, PARAMETERS, strict=True))
        return [PaperScore(sizes[name], value, True) for name, value in published.items()]
    return paper_scores(result["task"])
