"""The demo's results for a newcomer: a row for each task, with one number for each model.

So few examples cannot support decimals, intervals or comparisons. The files and the page have them.
"""

from collections.abc import Sequence

from lm.evaluation.results import Result, is_supervised
from lm.evaluation.series import last_of_each
from lm.reports import glossary
from lm.reports.table import aligned, by_task

CAVEAT = (
    "This is a smoke test on a few model-written examples, not a benchmark,\n"
    "and a tiny model is expected to score near 0."
)


def format_demo_table(results: Sequence[Result]) -> str:
    """Of a run's checkpoints, it shows the last."""
    tasks = [last_of_each(group) for group in by_task(results).values()]
    models = list(dict.fromkeys(_column(result) for group in tasks for result in group))
    titles = [glossary.task_words(group[0]).title for group in tasks]
    rows = [["Task", "Examples", *models, "Points out of 100, for"]]
    for title, group in zip(titles, tasks, strict=True):
        if titles.count(title) > 1:
            title = glossary.task_words(group[0]).heading
        scores = {_column(result): _score(result) for result in group}
        examples = max(result["examples"] for result in group)
        cells = [scores.get(model, "") for model in models]
        rows.append([title, str(examples or ""), *cells, _meaning(group)])
    table = aligned(rows, "<>" + ">" * len(models) + "<")
    refusals = [f"{r['model']}: {r['not_run']}" for group in tasks for r in group if "not_run" in r]
    return "\n".join([*table, "", *dict.fromkeys(refusals), CAVEAT])


def _column(result: Result) -> str:
    return f"{result['model']} (supervised)" if is_supervised(result) else result["model"]


def _score(result: Result) -> str:
    value = result["metrics"].get(glossary.main_metric(result))
    return "not run" if value is None else f"{value:.0f}"


def _meaning(results: Sequence[Result]) -> str:
    """A low score that is not 0 would pass for skill, so it says what takes none."""
    measured = next((result for result in results if result["metrics"]), None)
    if measured is None:
        return ""
    metric = glossary.main_metric(measured)
    meaning = glossary.COUNTS.get(metric, glossary.metric(metric).label)
    floors = [
        (round(scores["metrics"].get(metric) or 0), glossary.BASELINES[name][0])
        for name, scores in measured.get("baselines", {}).items()
        if name in glossary.BASELINES and name != glossary.OWN_BASELINE
    ]
    floor, method = min(floors, default=(0, ""))
    return f"{meaning} ({method}: {floor})" if floor else meaning
