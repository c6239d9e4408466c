"""Results as rows: for the terminal, the page and the CSV."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import Any

from lm.zeroshot.results import Result

DEMO_NOTICE = "This is a smoke test on a few model-written examples, not a benchmark."
HEADINGS = ("task", "model", "n", "metric", "score", "95% interval")
_SHORTENED = {
    "dropped_examples": "lost solved examples or earlier turns",
    "cut_text": "had their text cut",
    "cut_generation": "had a shorter generation budget",
}


@dataclass(frozen=True)
class Line:
    model: str
    task: str
    kind: str  # score, baseline, difference, source or without_overlap
    detail: str
    examples: int
    metric: str
    value: float | None
    low: float | None
    high: float | None

    @property
    def label(self) -> str:
        return {
            "score": self.model,
            "baseline": f"baseline: {self.detail}",
            "difference": f"{self.model} - {self.detail}",
            "source": f"{self.model} on {self.detail}",
            "without_overlap": f"{self.model} without overlap",
        }[self.kind]

    def cells(self) -> tuple[str, ...]:
        interval = "n/a" if self.low is None else f"{number(self.low)} to {number(self.high)}"
        sign = "+" if self.kind == "difference" and (self.value or 0) > 0 else ""
        score = sign + number(self.value)
        return self.task, self.label, f"{self.examples:,}", self.metric, score, interval


def number(value: float | None) -> str:
    if value is None:
        return "overflow"
    return f"{value:.2f}" if abs(value) < 1e5 else f"{value:.2e}"


def lines(result: Result) -> Iterator[Line]:
    groups: list[tuple[str, str, Mapping[str, Any]]] = [("score", "", result)]
    for kind, key in (("difference", "versus"), ("baseline", "baselines"), ("source", "by_source")):
        groups += [(kind, detail, scores) for detail, scores in result.get(key, {}).items()]
    if "overlap" in result:
        groups.append(("without_overlap", "", result["overlap"]["without"]))
    for kind, detail, scores in groups:
        for metric, value in scores["metrics"].items():
            low, high = scores["intervals"][metric] or (None, None)
            name, task, examples = result["model"], result["task"], scores["examples"]
            yield Line(name, task, kind, detail, examples, metric, value, low, high)


def by_task(results: Sequence[Result]) -> dict[str, list[Result]]:
    tasks: dict[str, list[Result]] = {}
    for result in results:
        tasks.setdefault(result["task"], []).append(result)
    return tasks


def main_lines(results: Sequence[Result], *, sources: bool = False) -> list[Line]:
    """For one task: all of each model's metrics, then the main metric of everything else."""
    everything = [line for result in results for line in lines(result)]
    chosen = [line for line in everything if line.kind == "score"]
    for kind in ("difference", "without_overlap", "baseline", *(["source"] if sources else [])):
        main = [x for x in everything if x.kind == kind and x.metric == chosen[0].metric]
        for line in main:
            values = {x.value for x in main if x.detail == line.detail}
            if (
                kind == "baseline" and len(values) > 1
            ):  # It depends on the model, as "no hint" does.
                line = replace(line, detail=f"{line.detail}, {line.model}")
            if all(line.cells() != other.cells() for other in chosen):
                chosen.append(line)
    return chosen


def notes(results: Sequence[Result]) -> list[str]:
    """What a reader must know about one task's scores."""
    found = []
    if shots := results[0]["protocol"]["shots"]:
        found.append(f"few-shot, with {shots} solved examples in the prompt.")
    for result in results:
        if "not_run" in result:
            found.append(f"not run on {result['model']}. {result['not_run']}")
        if counts := result.get("shortened"):
            changes = ", ".join(
                f"{count:,} {_SHORTENED[change]}" for change, count in counts.items()
            )
            context = f"{result['model']}'s context of {result['protocol']['context']}"
            found.append(f"{context} is too short for some rows: {changes}.")
    overlap = next((result["overlap"] for result in results if "overlap" in result), None)
    if overlap and overlap["ngrams"]:
        found.append(
            f"{overlap['percent_found']:.2f}% of its {overlap['ngrams']:,} 8-grams are in the "
            f"corpus, from {len(overlap['rows']):,} rows."
        )
        if len(overlap["rows"]) == results[0]["examples"]:
            found.append("every row overlaps, so there is no score without them.")
    elif overlap:
        found.append("its rows are too short to have 8-grams, so overlap is unknown.")
    return found


def is_demo(results: Sequence[Result]) -> bool:
    return any(result["protocol"]["demo"] for result in results)


def format_table(results: Sequence[Result]) -> str:
    tasks = by_task(results)
    # Each task is a heading, not a column, so that the table fits a terminal.
    rows = {task: [line.cells()[1:] for line in main_lines(group)] for task, group in tasks.items()}
    everything = [HEADINGS[1:], *(row for group in rows.values() for row in group)]
    widths = [max(map(len, column)) for column in zip(*everything, strict=True)]

    def aligned(row: Sequence[str]) -> str:
        cells = zip(row, "<><><", widths, strict=True)
        return "".join(f"  {cell:{side}{width}}" for cell, side, width in cells)

    text = [aligned(HEADINGS[1:])]
    for task, group in rows.items():
        text += [task, *map(aligned, group)]
    remarks = [f"{task}: {note}" for task, group in tasks.items() for note in notes(group)]
    remarks += [DEMO_NOTICE] if is_demo(results) else []
    return "\n".join([*map(str.rstrip, text), "", *remarks]).rstrip()


def format_csv(results: Sequence[Result]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*(field.name for field in fields(Line)), "parameters", "setting", "data"])
    for result in results:
        about = (result["parameters"], result["protocol"]["setting"], result["protocol"]["data"])
        rows = [astuple(line) for line in lines(result)]
        if "not_run" in result:
            rows = [(result["model"], result["task"], "not_run", result["not_run"], 0, *[None] * 4)]
        writer.writerows(map(_inert, (*row, *about)) for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_risky else cell
