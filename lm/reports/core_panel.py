"""CORE's tasks in one panel, a row each, so that they leave the aggregate its place."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes

from lm.evaluation.core.published import MODELS
from lm.evaluation.core.suite import CORE, CORE_TASKS
from lm.evaluation.results import Result
from lm.evaluation.series import last_of_each
from lm.reports.panel import BASELINE, PAPER, Style, series_name, warn_if_not_comparable

CHANCE: Style = {"color": BASELINE["color"], "marker": "|", "markersize": 9, "linestyle": ""}
_PUBLISHED: Style = PAPER | {"markersize": 5}
_ROW_SHARE = 0.7  # of a row's height, over which its models are spread


def height_of(tasks: Mapping[str, Sequence[Result]]) -> float:
    """In inches."""
    models = max(len(last_of_each(results)) for results in tasks.values())
    return 1.2 + len(tasks) * min(0.4, 0.12 + 0.04 * models)


def draw_tasks(
    axes: Axes, tasks: Mapping[str, Sequence[Result]], styles: Mapping[str, Style], by_step: bool
) -> None:
    """Of a run's checkpoints, it shows the last."""
    shown = []
    for row, (task, results) in enumerate(tasks.items()):
        finals = last_of_each(results)
        shown += finals
        if row % 2:
            axes.axhspan(row - 0.5, row + 0.5, color="#F3F4F6", linewidth=0, zorder=0)
        if chance := CORE_TASKS[task].chance:
            axes.plot([chance], [row], **CHANCE)
        if published := finals[0].get("published", {}).get(MODELS[0]):
            axes.plot([published], [row], **_PUBLISHED)
        for n, result in enumerate(finals):
            style = styles[series_name(result, by_step)]
            y = row + (n - (len(finals) - 1) / 2) * _ROW_SHARE / len(finals)
            axes.plot([result["metrics"]["acc"] or 0], [y], markersize=4, clip_on=False, **style)
            if interval := result["intervals"]["acc"]:
                axes.plot(interval, [y, y], color=style["color"], linewidth=1)
    axes.set_yticks(range(len(tasks)), [task.removeprefix(f"{CORE}/") for task in tasks], size=8)
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(0, 100), ylim=(len(tasks) - 0.5, -0.5), xlabel="Accuracy")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("CORE's tasks" + (", at the last step" if by_step else ""), fontsize=10)
    warn_if_not_comparable(axes, shown)
