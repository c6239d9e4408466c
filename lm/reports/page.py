"""One HTML file with the scores, the figure, and every example's prompt, output and reference."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from lm.reports import table
from lm.reports.rendering import page
from lm.zeroshot.results import Result
from lm.zeroshot.task import Prediction

_WORTH_FOLDING = 120  # characters of a prompt that repeat what is shown above it


@dataclass(frozen=True)
class _Turn:
    prompt: str
    output: str
    reference: str
    verdict: str
    continues: bool = False  # The prompt's start is left out, being the one shown before it.


def render_page(
    results: Sequence[Result], predictions_of: Callable[[Result], list[Prediction]], svg: bytes
) -> str:
    return page(
        "zeroshot.html",
        models=list(dict.fromkeys(result["model"] for result in results)),
        notice=table.DEMO_NOTICE if table.is_demo(results) else None,
        figure=svg,
        tasks=table.by_task(results),
        table=table,
        examples=lambda result: _examples(predictions_of(result)),
    )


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
        output, verdict = p["generation"], f"{metric} {100 * p[metric]:.0f}" if metric else ""
    elif "choices" in p:
        ranked = sorted(zip(p["logprobs"], p["choices"], strict=True), reverse=True)
        output = "\n".join(f"{choice}  ({logprob:.2f})" for logprob, choice in ranked)
        verdict = "right" if p["choice"] == p["gold"] else "wrong"
    else:
        output = f"log-probability {p['logprob']:.2f}"
        verdict = {True: "right", False: "wrong", None: ""}[p.get("correct")]
    yield _Turn(p["prompt"], output, reference, verdict)
