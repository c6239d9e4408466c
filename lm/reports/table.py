"""Results as rows: for the terminal, the page and the CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, fields, replace
from itertools import islice

from lm.evaluation.core.published import MODELS, published_figures
from lm.evaluation.results import (
    SUPERVISED,
    Result,
    ScoreSet,
    is_core_task,
    is_of_core,
    is_supervised,
)
from lm.evaluation.series import in_order, last_of_each, place_of, series_of
from lm.reports import core_notes

DEMO_NOTICE = "This is a smoke test on a few model-written examples, not a benchmark."
HEADINGS = ("model", "n", "metric", "score", "95% interval")
CORE_HEADINGS = ("core/", "model", "n", "acc", "95% interval", "chance", "GPT-2", "")
_SHORTENED = {
    "dropped_examples": "lost solved examples or earlier turns",
    "cut_text": "had their text cut",
    "cut_generation": "had less room to answer",
}


@dataclass(frozen=True)
class ScoreLine:
    model: str
    task: str
    kind: str  # score, baseline, difference, source, without_overlap or published
    detail: str
    examples: int | None
    metric: str
    value: float | None
    low: float | None
    high: float | None

    @property
    def label(self) -> str:
        return {
            "score": f"{self.model} ({self.detail})" if self.detail else self.model,
            "baseline": f"baseline: {self.detail}",
            "published": f"published: {self.detail}",
            "difference": f"{self.model} - {self.detail}",
            "source": f"{self.model} on {self.detail}",
            "without_overlap": f"{self.model} without overlap",
        }[self.kind]

    def cells(self) -> tuple[str, ...]:
        if self.examples is None:  # It was not measured here.
            return self.label, "", self.metric, f"{self.value:g}", ""
        interval = "n/a" if self.low is None else f"{number(self.low)} to {number(self.high)}"
        sign = "+" if self.kind == "difference" and (self.value or 0) > 0 else ""
        score = sign + number(self.value)
        return self.label, f"{self.examples:,}", self.metric, score, interval


def number(value: float | None) -> str:
    if value is None:
        return "overflow"
    return f"{value:.2f}" if abs(value) < 1e5 else f"{value:.2e}"


def lines(result: Result) -> Iterator[ScoreLine]:
    for kind, detail, scores in _score_sets(result):
        for metric, value in scores["metrics"].items():
            low, high = scores["intervals"][metric] or (None, None)
            examples = scores["examples"]
            yield ScoreLine(
                result["model"], result["task"], kind, detail, examples, metric, value, low, high
            )
    for name, value in result.get("published", {}).items():
        metric = next(iter(result["metrics"]))
        yield ScoreLine(
            result["model"], result["task"], "published", name, None, metric, value, None, None
        )


def _score_sets(result: Result) -> Iterator[tuple[str, str, ScoreSet]]:
    """Each with its lines' kind and detail."""
    yield "score", qualifier(result), result
    for other_model, scores in result.get("versus", {}).items():
        yield "difference", other_model, scores
    for method, scores in result.get("baselines", {}).items():
        yield "baseline", method, scores
    for source, scores in result.get("by_source", {}).items():
        yield "source", source, scores
    if overlap := result.get("overlap"):
        yield "without_overlap", "", overlap["without"]


def qualifier(result: Result) -> str:
    """What must be said wherever its score is."""
    if result.get("not_comparable"):
        return core_notes.NOT_COMPARABLE
    return SUPERVISED if is_supervised(result) else ""


def by_task(results: Sequence[Result]) -> dict[str, list[Result]]:
    tasks: dict[str, list[Result]] = {}
    for result in results:
        tasks.setdefault(result["task"], []).append(result)
    return {task: in_order(group) for task, group in tasks.items()}


def main_lines(results: Sequence[Result]) -> list[ScoreLine]:
    """For one task: all of each model's metrics, then the main metric of everything else.

    A run's earlier checkpoints get their main score alone, or a curve would fill many screens.
    """
    finals = {result["model"] for result in last_of_each([r for r in results if r["metrics"]])}
    everything = [line for result in results for line in lines(result)]
    main = [line for line in everything if line.metric == everything[0].metric]
    chosen = [x for x in everything if x.kind == "score" and (x.model in finals or x in main)]
    for kind in ("difference", "without_overlap", "baseline", "published"):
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
    if is_of_core(results[0]) and not is_core_task(results[0]):
        if any(result.get("published") for result in results):
            found.append(core_notes.PUBLISHED)
    elif shots := max(result["protocol"]["shots"] for result in results):
        found.append(f"few-shot, with {shots} solved examples in the prompt.")
    found += _model_notes(results)
    scores = [line for result in results for line in lines(result) if line.kind == "score"]
    if lacking := dict.fromkeys(x.metric for x in scores if x.low is None and x.value is not None):
        found.append(f"there are too few examples for an interval of {', '.join(lacking)}.")
    return [*found, *_overlap_notes(results)]


def _model_notes(results: Sequence[Result]) -> Iterator[str]:
    cramped: dict[str, list[str]] = {}  # Models that lost the same share one note.
    departed: dict[str, list[str]] = {}
    for series in series_of(results):  # A run's checkpoints share a tokenizer and a context.
        result = series[-1]
        place = place_of(result)
        name = place.run if place and len(series) > 1 else result["model"]
        if "not_run" in result:
            yield f"not run on {name}. {result['not_run']}"
        elif is_supervised(result):
            yield (
                f"the score of {name} is supervised, not zero-shot: it is an encoder-decoder that "
                "was trained on translated pairs, and it gets the source alone."
            )
        if reasons := core_notes.why_not_comparable(result):
            departed.setdefault(reasons, []).append(name)
        if counts := result.get("shortened"):
            changes = ", ".join(f"{n:,} {_SHORTENED[kind]}" for kind, n in sorted(counts.items()))
            context = result["protocol"].get("context")
            cramped.setdefault(f"{context} tokens at once: {changes}", []).append(name)
    for loss, sharing in cramped.items():
        names = list(dict.fromkeys(sharing))
        verb = "sees" if len(names) == 1 else "see"
        yield f"some examples are too long for {', '.join(names)}, which {verb} {loss}."
    for reasons, names in departed.items():
        yield (
            f"the score of {' and of '.join(dict.fromkeys(names))} is not comparable with "
            f"published figures: {reasons}."
        )


def _overlap_notes(results: Sequence[Result]) -> Iterator[str]:
    by_corpus = {", ".join(r["overlap"].get("sources", ())): r for r in results if "overlap" in r}
    for corpus, result in by_corpus.items():
        overlap = result["overlap"]
        if not overlap["ngrams"]:
            yield "its rows are too short to have 8-grams, so overlap is unknown."
            continue
        yield (
            f"{overlap['percent_found']:.2f}% of its {overlap['ngrams']:,} 8-grams are in "
            f"{corpus or 'the corpus'}, from {len(overlap['rows']):,} rows."
        )
        if len(overlap["rows"]) == result["examples"]:
            yield "every row overlaps, so there is no score without them."
        elif not overlap["without"]["metrics"]:
            yield "every row of one of its tasks overlaps, so there is no score without them."


def is_demo(results: Sequence[Result]) -> bool:
    return any(result["protocol"]["demo"] for result in results)


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Rows of cells as lines. `sides` has < or > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = [
        [f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)]
        for row in rows
    ]
    return ["  ".join(row).rstrip() for row in padded]


def format_table(results: Sequence[Result]) -> str:
    """CORE's tasks come first, in a table of their own, so that the aggregate stays in view."""
    parts = []
    if of_core := [result for result in results if is_core_task(result)]:
        parts.append(_format_core_tasks(of_core))
    if others := [result for result in results if not is_core_task(result)]:
        parts.append(_format_tasks(others))
    return "\n\n".join(parts)


def core_rows(results: Sequence[Result]) -> Iterator[tuple[str, ...]]:
    """Under `CORE_HEADINGS`, for one of CORE's tasks. Of a run, they are its last checkpoint's."""
    finals = {result["model"]: result for result in last_of_each(results)}
    rows = [(name, "", "not run", "", "") for name in finals if "not_run" in finals[name]]
    for line in main_lines(results):
        if line.model in finals and line.kind != "published":
            is_score = line.kind == "score"
            label, examples, _, score, interval = line.cells()
            caveats = core_notes.caveats(finals[line.model]) if is_score else ""
            rows.append((line.model if is_score else label, examples, score, interval, caveats))
    task = results[0]["task"]
    published = published_figures(task).get(MODELS[0], "")
    about = task.partition("/")[2], core_notes.chance_of(task), str(published)
    for *cells, caveats in rows:
        yield about[0], *cells, *about[1:], caveats
        about = "", "", ""


def _format_core_tasks(results: Sequence[Result]) -> str:
    tasks = by_task(results)
    rows = [row for group in tasks.values() for row in core_rows(group)]
    finals = [result for group in tasks.values() for result in last_of_each(group)]
    refusals: dict[str, list[str]] = {}  # One reason may hold for all 22.
    for result in finals:
        if "not_run" in result:
            note = f"not run on {result['model']}. {result['not_run']}"
            refusals.setdefault(note, []).append(result["task"])
    remarks = [f"{', '.join(names)}: {note}" for note, names in refusals.items()]
    remarks += [f"{task}: {note}" for task in tasks for note in _overlap_notes(tasks[task])]
    remarks += [core_notes.COLUMNS, *core_notes.caveats_key(finals)]
    return "\n".join([*aligned([CORE_HEADINGS, *rows], "<<>><>><"), "", *remarks]).rstrip()


def _format_tasks(results: Sequence[Result]) -> str:
    tasks = by_task(results)
    rows = {task: [line.cells() for line in main_lines(group)] for task, group in tasks.items()}
    cells = [HEADINGS, *(row for group in rows.values() for row in group)]
    indented = (f"  {line}" for line in aligned(cells, "<><><"))
    text = [next(indented)]
    for task, group in rows.items():  # A task is a heading, so that the table fits a terminal.
        text += [task, *islice(indented, len(group))]
    remarks = [f"{task}: {note}" for task, group in tasks.items() for note in notes(group)]
    if is_demo(results):
        remarks.append(DEMO_NOTICE)
    return "\n".join([*text, "", *remarks]).rstrip()


def format_csv(results: Sequence[Result]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    others = ("parameters", "setting", "data", "run", "step")
    writer.writerow([*(field.name for field in fields(ScoreLine)), *others])
    for result in results:
        about = (result["parameters"], result["protocol"]["setting"], result["protocol"]["data"])
        place = place_of(result) or (None, None)
        rows = [astuple(line) for line in lines(result)]
        if reasons := core_notes.why_not_comparable(result):
            rows.append((result["model"], result["task"], "not_comparable", reasons, *[None] * 5))
        if "not_run" in result:
            rows = [(result["model"], result["task"], "not_run", result["not_run"], 0, *[None] * 4)]
        for row in rows:  # A published figure is of another model, on other data.
            ours = (None,) * len(others) if row[2] == "published" else (*about, *place)
            writer.writerow(map(_inert, (*row, *ours)))
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_risky else cell
