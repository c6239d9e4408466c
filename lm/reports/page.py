"""One HTML file with the scores, the figure, and every example's prompt, output and reference."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from lm.errors import some
from lm.evaluation.results import Result, is_supervised
from lm.evaluation.series import last_of_each, place_of, series_of
from lm.evaluation.task import Prediction
from lm.reports import glossary, table
from lm.reports.figure import is_by_step
from lm.reports.panel import paper_scores
from lm.reports.rendering import page

_WORTH_FOLDING = 120  # characters of a prompt that repeat what is shown above it


@dataclass(frozen=True)
class _Turn:
    prompt: str
    output: str
    reference: str
    verdict: str
    continues: bool = False  # The prompt's start is left out, being the one shown before it.


@dataclass(frozen=True)
class _Section:
    """All that the page says about one task."""

    task: str
    words: glossary.TaskWords
    measured: list[Result]
    metrics: dict[str, glossary.Metric]
    lines: dict[str, list[table.Line]]  # of the main metric, by kind
    notes: list[str]


def render_page(
    results: Sequence[Result],
    predictions_of: Callable[[Result], list[Prediction]],
    svg: bytes,
    narrow_svg: bytes,
) -> str:
    by_step, tasks = is_by_step(results), table.by_task(results)
    sections = [_section(task, group) for task, group in tasks.items()]
    return page(
        "zeroshot.html",
        models=[_title(series) for series in series_of(results)],
        notice=table.DEMO_NOTICE if table.is_demo(results) else None,
        figure=svg,
        narrow_figure=narrow_svg,
        by_step=by_step,
        has_paper=not by_step and any(paper_scores(s.task) for s in sections if s.measured),
        sections=sections,
        glossary=glossary,
        some=some,
        number=table.number,
        verdict=_verdict,
        last_of_each=last_of_each,
        is_supervised=is_supervised,
        examples=lambda result: _examples(predictions_of(result)),
    )


def _title(series: Sequence[Result]) -> str:
    first, last = place_of(series[0]), place_of(series[-1])
    if first and last and first != last:
        return f"{first.run} (steps {first.step:,} to {last.step:,})"
    return str(series[0]["model"])


def _section(task: str, results: Sequence[Result]) -> _Section:
    measured = [result for result in results if result["metrics"]]
    first = (measured or results)[0]
    finals = {result["model"] for result in last_of_each(measured)}
    lines = defaultdict(list)
    for line in (line for result in measured for line in table.lines(result)):
        is_wanted = line.kind == "difference" or (line.kind != "baseline" and line.model in finals)
        if is_wanted and line.metric == glossary.main_metric(first):
            lines[line.kind].append(line)
    lines["baseline"] = [line for line in table.main_lines(measured) if line.kind == "baseline"]
    metrics = {name: glossary.metric(name) for name in first["metrics"]}
    words = glossary.task_words(first)
    return _Section(task, words, measured, metrics, lines, table.notes(results))


def _verdict(difference: table.Line) -> str:
    if difference.low is None or difference.high is None or difference.low <= 0 <= difference.high:
        return "unclear"
    is_better = (difference.high < 0) == glossary.metric(difference.metric).is_loss
    return "better" if is_better else "worse"


def _examples(predictions: Sequence[Prediction]) -> tuple[str, list[tuple[int, list[_Turn]]]]:
    """The start that all prompts share, and each row's turns. Repeats would swamp the page."""
    rows = [(prediction["row"], list(_turns(prediction))) for prediction in predictions]
    prompts = [turns[0].prompt for _, turns in rows]
    common = os.path.commonprefix(prompts) if len(rows) > 1 else ""  # noqa: RUF071 (no paths)
    common = common[: common.rfind("\n") + 1] if len(common) > _WORTH_FOLDING else ""
    for _, turns in rows:
        for n, before in enumerate([common, *(turn.prompt for turn in turns[:-1])]):
            if len(before) > _WORTH_FOLDING / 2 and turns[n].prompt.startswith(before):
                turns[n] = replace(turns[n], prompt=turns[n].prompt[len(before) :], continues=True)
    return common, rows


def _turns(p: Prediction) -> Iterator[_Turn]:
    if "generations" in p:
        for prompt, output, references, f1 in zip(
            p["prompts"], p["generations"], p["references"], p["f1"], strict=True
        ):
            yield _Turn(prompt, output, " | ".join(dict.fromkeys(references)), f"F1 {100 * f1:.0f}")
        return

    reference = p["reference"] if isinstance(p["reference"], str) else " | ".join(p["reference"])
    if "generation" in p:
        metric = next((key for key in ("rougeLsum", "f1") if key in p), None)
        verdict = f"{glossary.metric(metric).label} {100 * p[metric]:.0f}" if metric else ""
        output = p["generation"]
    elif "choices" in p:
        ranked = sorted(zip(p["logprobs"], p["choices"], strict=True), reverse=True)
        output = "\n".join(
            f"{choice}  (log-probability {logprob:.2f})" for logprob, choice in ranked
        )
        verdict = "right" if p["choice"] == p["gold"] else "wrong"
    else:
        output = f"log-probability {p['logprob']:.2f}"
        verdict = {True: "right", False: "wrong", None: ""}[p.get("correct")]
    yield _Turn(p["prompt"], output, reference, verdict)
