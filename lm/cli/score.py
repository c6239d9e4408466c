"""`lm score`."""

import json
from typing import Annotated, Any

from typer import Argument, Context, Option

import lm
from lm.cli import reading, standard_input
from lm.cli.process import show
from lm.errors import some
from lm.runtime.tuning import tune_for_inference

_SCORES = {  # each one's label, and its digits
    "loss": ("Loss, nats a token", 4),
    "perplexity": ("Perplexity", 2),
    "bits_per_byte": ("Bits a byte", 4),
    "bleu": ("BLEU", 2),
    "chrf": ("chrF", 2),
    "exact_match": ("Exact match, %", 2),
    "ended": ("Answers that end, %", 2),
}


def score(
    context: Context,
    model: reading.ModelName,
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="[SOURCE]...",
            help="Whatever `lm prepare` reads. By default, the run's validation set.",
        ),
    ] = None,
    generate: Annotated[
        bool, Option("--generate", help="Also score the model's own answers: BLEU, chrF and so on.")
    ] = False,
    beams: Annotated[int | None, Option(metavar="K", help="Search for them; else, greedy.")] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="The longest answer; by default, from the references.")
    ] = None,
    limit: Annotated[
        int | None,
        Option(metavar="N", help="Only the first N documents or prompts of each source."),
    ] = None,
    column: reading.Column = None,
    second_column: reading.SecondColumn = None,
    label: reading.Label = None,
    template: reading.TemplateOption = None,
    extract: reading.Extract = None,
    prompt: reading.PromptOption = None,
    answer: reading.AnswerOption = None,
    pairs: reading.PairsOption = None,
    answers_only: reading.AnswersOnly = False,
    ignore_columns: reading.IgnoreColumns = None,
    encoding: reading.Encoding = None,
    split_on: reading.SplitOn = None,
    exclude: reading.Exclude = None,
    skip_broken: reading.SkipBroken = False,
    batch_size: reading.BatchSize = None,
    precision: reading.PrecisionName = "auto",
    devices: reading.Devices = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Measure loss, perplexity and bits a byte on text or answers, or a classifier's accuracy."""
    tune_for_inference()
    settings = reading.data_settings(sources, context)
    options = {key.removeprefix("data."): value for key, value in settings.items()}
    names = ("generate", "beams", "max_tokens", "limit", "batch_size", "precision", "devices")
    is_read = any(map(standard_input.is_named_by, [*(sources or ()), *(pairs or ())]))
    advice = "lm score reads a text more than once, so save it, and name the file."
    with standard_input.refusing_unread("a SOURCE" if sources else "the model", advice, is_read):
        result = lm.score(model, **options | {name: context.params[name] for name in names})
        show(json.dumps(result) if as_json else "\n".join(_lines(result)))


def _lines(result: dict[str, Any]) -> list[str]:
    protocol = result["protocol"]
    parts = {"": result}
    if result["seen"]:
        parts = {", on what it has not seen": result, ", on what it was trained on": result["seen"]}
    lines: list[str] = []
    if not result["sources"]:
        lines += ["The model was trained on all of this, so there is no score on unseen text.", ""]
    names = {source["name"] for part in parts.values() for source in part["sources"]}
    for which, part in parts.items():
        if not part["sources"]:
            continue
        for scores in [part, *part["sources"]] if len(names) > 1 else [part]:
            title = scores.get("name", result["model"]) + which
            if "accuracy" in scores:
                lines += [*_label_block(title, scores), ""]
            else:
                lines += [*_block(title, scores, protocol["documents_are"]), ""]
    lines.append(f"Scored: {protocol['scoring']}.")
    if "f1" in protocol:
        lines[-1] += f" F1 is {protocol['f1']}."
    if "decoding" in protocol:
        lines.append(f"Generated: {protocol['decoding']}.")
        lines.append(f"BLEU: sacreBLEU's {protocol['signatures']['bleu']}")
    return [*lines, f"Training text: {protocol['training_text']}."]


def _label_block(title: str, scores: dict[str, Any]) -> list[str]:
    lines = [f"{title}: {some(scores['examples'], 'example')}"]
    commonest = scores["commonest"]
    for key, name in {"accuracy": "Accuracy, %", "f1": "F1", "matthews": "Matthews"}.items():
        lines.append(
            f"  {name:<12}{scores[key]:>7.2f}  ({_interval(scores['intervals'][key], 2)}); "
            f"always answering {commonest['label']} gives {commonest[key]:.2f}"
        )
    if commonest["accuracy"] == 100:
        lines.append("  All have one label, so there is no correlation, and it is given as 0.")
    return lines


def _block(title: str, scores: dict[str, Any], unit: str) -> list[str]:
    lines = [f"{title}: {some(scores['tokens'], 'token')}"]
    if unit != "group":  # A validation set's windows are grouped only for the interval.
        lines[0] += f", {some(scores['documents'], unit)}"
    for key, (name, digits) in _SCORES.items():
        if key not in scores:
            continue
        interval = _interval(scores["intervals"][key], digits)
        lines.append(f"  {name:<19}{_number(scores[key], digits):>10}  ({interval})")
    return lines


def _interval(ends: list[float | None] | None, digits: int) -> str:
    if not ends:
        return "too little for an interval"
    return "95% interval " + " to ".join(_number(end, digits) for end in ends)


def _number(value: float | None, digits: int) -> str:
    return "too large" if value is None else f"{value:,.{digits}f}"
