"""`lm score`."""

import json
from typing import Annotated, Any

from typer import Argument, Context, Option

import lm
from lm.cli import reading
from lm.cli.process import show
from lm.errors import some
from lm.runtime.machine import use_own_tpus_only
from lm.runtime.tuning import tune_process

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
    template: reading.Template = None,
    extract: reading.Extract = None,
    prompt: reading.Prompt = None,
    answer: reading.Answer = None,
    pairs: reading.Pairs = None,
    answers_only: reading.AnswersOnly = False,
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
    use_own_tpus_only()
    tune_process()
    settings = reading.data_settings(sources, context)
    options = {key.removeprefix("data."): value for key, value in settings.items()}
    names = ("generate", "beams", "max_tokens", "limit", "batch_size", "precision", "devices")
    result = lm.score(model, **options | {name: context.params[name] for name in names})
    lines = _label_lines if "accuracy" in result else _lines
    show(json.dumps(result) if as_json else "\n".join(lines(result)))


def _label_lines(result: dict[str, Any]) -> list[str]:
    lines, protocol = [], result["protocol"]
    for scores in [result, *(result["sources"] if result["sources"][1:] else ())]:
        name, commonest = scores.get("name", result["model"]), scores["commonest"]
        lines.append(f"{name}: {some(scores['examples'], 'example')}")
        for key, title in {"accuracy": "Accuracy, %", "f1": "F1", "matthews": "Matthews"}.items():
            low, high = scores["intervals"][key]
            lines.append(
                f"  {title:<12}{scores[key]:>7.2f}  (95% interval {low:.2f} to {high:.2f}); "
                f"always answering {commonest['label']} gives {commonest[key]:.2f}"
            )
        if commonest["accuracy"] == 100:
            lines.append("  All have one label, so there is no correlation, and it is given as 0.")
        lines.append("")
    return [*lines, f"Scored: {protocol['scoring']}. F1 is {protocol['f1']}."]


def _lines(result: dict[str, Any]) -> list[str]:
    protocol, unit = result["protocol"], result["protocol"]["documents_are"]
    lines = _block(result["model"], result, unit)
    for source in result["sources"] if result["sources"][1:] else ():
        lines += ["", *_block(source["name"], source, unit)]
    lines += ["", f"Scored: {protocol['scoring']}."]
    return lines + [f"Generated: {protocol[key]}." for key in ["decoding"] if key in protocol]


def _block(name: str, scores: dict[str, Any], unit: str) -> list[str]:
    lines = [f"{name}: {some(scores['tokens'], 'token')}, {some(scores['documents'], unit)}"]
    for key in (key for key in _SCORES if key in scores):
        label, digits = _SCORES[key]
        value, *ends = (
            "too large" if number is None else f"{number:,.{digits}f}"
            for number in (scores[key], *(scores["intervals"][key] or ()))
        )
        interval = f"95% interval {' to '.join(ends)}" if ends else "too little for an interval"
        lines.append(f"  {label:<19}{value:>10}  ({interval})")
    return lines
