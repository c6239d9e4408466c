"""Results as rows: for the terminal, the page and the CSV."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import Any

from lm.evaluation.results import SUPERVISED, Result, is_supervised
from lm.evaluation.series import in_order, last_of_each, place_of, series_of

DEMO_NOTICE = "This is a smoke test on a few model-written examples, not a benchmark."
HEADINGS = ("task", "model", "n", "metric", "score", "95% interval")
_SHORTENED = {
    "dropped_examples": "lost solved examples or earlier turns",
    "cut_text": "had their text cut",
    "cut_generation": "had less room to answer",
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
            "score": self.model + f" ({self.detail})" * bool(self.detail),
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
    groups: list[tuple[str, str, Mapping[str, Any]]] = [
        ("score", SUPERVISED * is_supervised(result), result)
    ]
    for kind, key in (("difference", "versus"), ("baseline", "baselines"), ("source", "by_source")):
        groups += [(kind, detail, scores) for detail, scores in result.get(key, {}).items()]
    if result.get("overlap"):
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
    return {task: in_order(group) for task, group in tasks.items()}


def main_lines(results: Sequence[Result]) -> list[Line]:
    """For one task: all of each model's metrics, then the main metric of everything else.

    A run's earlier checkpoints get their main score alone, or a curve would fill many screens.
    """
    finals = {result["model"] for result in last_of_each([r for r in results if r["metrics"]])}
    everything = [line for result in results for line in lines(result)]
    main = [line for line in everything if line.metric == everything[0].metric]
    chosen = [x for x in everything if x.kind == "score" and (x.model in finals or x in main)]
    for kind in ("difference", "without_overlap", "baseline"):
        of_kind = [line for line in main if line.kind == kind and line.model in finals]
        for line in of_kind:
            values = {x.value for x in of_kind if x.detail == line.detail}
            if kind == "baseline" and len(values) > 1:  # as "no hint", which depends on the model
                line = replace(line, detail=f"{line.detail}, {line.model}")
            if all(line.cells() != other.cells() for other in chosen):
                chosen.append(line)
    return chosen


def notes(results: Sequence[Result]) -> list[str]:
    """What a reader must know about one task's scores."""
    found = []
    if shots := max(result["protocol"]["shots"] for result in results):
        found.append(f"few-shot, with {shots} solved examples in the prompt.")
    cramped: dict[str, list[str]] = {}  # Models that lost the same share one note.
    for series in series_of(results):  # A run's checkpoints share a tokenizer and a context.
        result, place = series[-1], place_of(series[-1])
        name = place.run if place and len(series) > 1 else result["model"]
        if "not_run" in result:
            found.append(f"not run on {name}. {result['not_run']}")
        elif is_supervised(result):
            found.append(
                f"the score of {name} is supervised, not zero-shot: it is an encoder-decoder that "
                "was trained on translated pairs, and it gets the source alone."
            )
        if counts := result.get("shortened"):
            changes = ", ".join(f"{n:,} {_SHORTENED[kind]}" for kind, n in sorted(counts.items()))
            context = result["protocol"].get("context")
            cramped.setdefault(f"{context} tokens at once: {changes}", []).append(name)
    for loss, sharing in cramped.items():
        names = list(dict.fromkeys(sharing))
        verb = "sees" if len(names) == 1 else "see"
        found.append(f"some examples are too long for {', '.join(names)}, which {verb} {loss}.")
    shown = (line for result in results for line in lines(result) if line.kind == "score")
    if lacking := dict.fromkeys(x.metric for x in shown if x.low is None and x.value is not None):
        found.append(f"there are too few examples for an interval of {', '.join(lacking)}.")
    overlaps = {
        ", ".join(result["overlap"].get("sources", ())): (result["overlap"], result["examples"])
        for result in results
        if result.get("overlap")
    }
    for sources, (overlap, examples) in overlaps.items():
        if not overlap["ngrams"]:
            found.append("its rows are too short to have 8-grams, so overlap is unknown.")
            continue
        found.append(
            f"{overlap['percent_found']:.2f}% of its {overlap['ngrams']:,} 8-grams are in "
            f"{sources or 'the corpus'}, from {len(overlap['rows']):,} rows."
        )
        if len(overlap["rows"]) == examples:
            found.append("every row overlaps, so there is no score without them.")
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
    others = ("parameters", "setting", "data", "run", "step")
    writer.writerow([*(field.name for field in fields(Line)), *others])
    for result in results:
        about = (result["parameters"], result["protocol"]["setting"], result["protocol"]["data"])
        place = place_of(result) or (None, None)
        rows = [astuple(line) for line in lines(result)]
        if "not_run" in result:
            rows = [(result["model"], result["task"], "not_run", result["not_run"], 0, *[None] * 4)]
        writer.writerows(map(_inert, (*row, *about, *place)) for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_risky else cell
