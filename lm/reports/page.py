"""One HTML file with the scores, the figure, and every example's prompt, output and reference."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from lm.errors import some
from lm.evaluation.results import Result, is_core_task, is_of_core
from lm.evaluation.series import last_of_each, place_of, series_of
from lm.evaluation.task import Prediction
from lm.reports import core_notes, glossary, table
from lm.reports.figure import is_by_step
from lm.reports.panel import paper_scores
from lm.reports.rendering import page

CORE_EXAMPLES = 20  # of each task. All 90,000 prompts would be too much for a browser.
_GIST = 140  # characters of a prompt, by which its example is listed
_WORTH_FOLDING = 120  # characters of a prompt that repeat what is shown above it


@dataclass(frozen=True)
class _Turn:
    prompt: str
    output: str
    reference: str
    verdict: str
    continues: bool = False  # The prompt's start is left out, being the one shown before it.


@dataclass(frozen=True)
class _TaskSection:
    """All that the page says about one task."""

    task: str
    results: Sequence[Result]
    words: glossary.TaskWords
    measured: list[Result]
    metrics: dict[str, glossary.Metric]
    lines: dict[str, list[table.ScoreLine]]  # of the main metric, by kind
    notes: list[str]


def render_page(
    results: Sequence[Result],
    predictions_of: Callable[[Result], list[Prediction]],
    svg: bytes,
    narrow_svg: bytes,
) -> str:
    by_step = is_by_step(results)
    sections = [_section(task, group) for task, group in table.by_task(results).items()]
    core_sections = [section for section in sections if is_core_task(section.results[0])]
    of_core = [result for section in core_sections for result in last_of_each(section.results)]
    return page(
        "zeroshot.html",
        models=[_title(series) for series in series_of(results)],
        notice=table.DEMO_NOTICE if table.is_demo(results) else None,
        figure=svg,
        narrow_figure=narrow_svg,
        by_step=by_step,
        has_paper=not by_step and any(paper_scores(s.task) for s in sections if s.measured),
        sections=[section for section in sections if not is_core_task(section.results[0])],
        core_sections=core_sections,
        core_rows=table.core_rows,
        core_columns=core_notes.COLUMNS,
        core_key=list(core_notes.caveats_key(of_core)),
        is_of_core=is_of_core,
        glossary=glossary,
        some=some,
        number=table.number,
        verdict=_verdict,
        last_of_each=last_of_each,
        qualifier=table.qualifier,
        examples=lambda result: _examples(_listed(result, predictions_of(result))),
        gist=_gist,
    )


def _title(series: Sequence[Result]) -> str:
    first, last = place_of(series[0]), place_of(series[-1])
    if first and last and first != last:
        return f"{first.run} (steps {first.step:,} to {last.step:,})"
    return series[0]["model"]


def _section(task: str, results: Sequence[Result]) -> _TaskSection:
    measured = [result for result in results if result["metrics"]]
    first = (measured or results)[0]
    finals = {result["model"] for result in last_of_each(measured)}
    lines = defaultdict(list)
    for line in (line for result in measured for line in table.lines(result)):
        is_wanted = line.kind == "difference" or (line.kind != "baseline" and line.model in finals)
        if is_wanted and line.metric == glossary.main_metric(first):
            lines[line.kind].append(line)
    for kind in ("baseline", "published"):
        lines[kind] = [line for line in table.main_lines(measured) if line.kind == kind]
    metrics = {name: glossary.metric(name) for name in first["metrics"]}
    words = glossary.task_words(first)
    return _TaskSection(task, results, words, measured, metrics, lines, table.notes(results))


def _verdict(difference: table.ScoreLine) -> str:
    if difference.low is None or difference.high is None or difference.low <= 0 <= difference.high:
        return "unclear"
    is_better = (difference.high < 0) == glossary.metric(difference.metric).is_loss
    return "better" if is_better else "worse"


def _listed(result: Result, predictions: Sequence[Prediction]) -> Sequence[Prediction]:
    return predictions[:CORE_EXAMPLES] if is_core_task(result) else predictions


def _gist(result: Result, turn: _Turn) -> str:
    """Each of CORE's prompts starts with other rows, as solved examples, and ends with its own."""
    if is_core_task(result) and result["protocol"]["shots"]:
        return f"…{turn.prompt[-_GIST:]}"
    return (turn.prompt or turn.reference)[:_GIST]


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


def _turns(prediction: Prediction) -> Iterator[_Turn]:
    match prediction:
        case {"prompts": prompts, "generations": outputs, "references": accepted, "f1": list(f1)}:
            for prompt, output, references, score in zip(
                prompts, outputs, accepted, f1, strict=True
            ):
                shown = " | ".join(dict.fromkeys(references))
                yield _Turn(prompt, output, shown, f"F1 {100 * score:.0f}")
        case _:
            reference = prediction.get("reference", "")
            if isinstance(reference, list):
                reference = " | ".join(map(str, reference))
            output, verdict = _output_and_verdict(prediction)
            yield _Turn(str(prediction.get("prompt", "")), output, str(reference), verdict)


def _output_and_verdict(prediction: Prediction) -> tuple[str, str]:
    match prediction:
        case {"generation": str(text), "rougeLsum": float(score)}:
            return text, f"ROUGE-L {100 * score:.0f}"
        case {"generation": str(text), "f1": float(score)}:
            return text, f"F1 {100 * score:.0f}"
        case {"generation": str(text)}:
            return text, ""
        case {"choices": list(choices), "logprobs": list(logprobs), "choice": choice, "gold": gold}:
            ranked = sorted(zip(logprobs, choices, strict=True), reverse=True)
            lines = [f"{text}  (log-probability {logprob:.2f})" for logprob, text in ranked]
            return "\n".join(lines), "right" if choice == gold else "wrong"
        case {"choices": list(choices), "mean_losses": list(losses), "correct": is_correct}:
            pairs = zip(losses, choices, strict=True)
            lines = [
                f"{text}  ({'no loss' if loss is None else f'loss {loss:.2f} a token'})"
                for loss, text in sorted(pairs, key=lambda pair: (pair[0] is None, pair[0]))
            ]
            return "\n".join(lines), "right" if is_correct else "wrong"
        case {"logprob": float(logprob), "correct": is_correct}:
            return f"log-probability {logprob:.2f}", "right" if is_correct else "wrong"
        case {"logprob": float(logprob) | int(logprob)}:
            return f"log-probability {logprob:.2f}", ""
    # A plug-in's task may keep any keys.
    shown_elsewhere = ("row", "prompt", "reference", "shortened")
    rest = {key: value for key, value in prediction.items() if key not in shown_elsewhere}
    return json.dumps(rest, ensure_ascii=False), ""
