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
    limit: Annotated[
        int | None, Option(metavar="N", help="Only the first N documents of each source.")
    ] = None,
    column: reading.Column = None,
    template: reading.Template = None,
    extract: reading.Extract = False,
    encoding: reading.Encoding = None,
    split_on: reading.SplitOn = None,
    exclude: reading.Exclude = None,
    skip_broken: reading.SkipBroken = False,
    batch_size: reading.BatchSize = None,
    precision: reading.PrecisionName = "auto",
    devices: reading.Devices = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Measure a model's loss, perplexity and bits a byte on any text."""
    use_own_tpus_only()
    tune_process()
    settings = reading.data_settings(sources, context)
    options = {key.removeprefix("data."): value for key, value in settings.items()}
    result = lm.score(
        model, limit=limit, batch_size=batch_size, precision=precision, devices=devices, **options
    )
    show(json.dumps(result) if as_json else "\n".join(_lines(result)))


def _lines(result: dict[str, Any]) -> list[str]:
    lines = _block(result["model"], result)
    for source in result["sources"] if result["sources"][1:] else ():
        lines += ["", *_block(source["name"], source)]
    return [*lines, "", f"Scored: {result['protocol']['scoring']}."]


def _block(name: str, scores: dict[str, Any]) -> list[str]:
    lines = [
        f"{name}: {some(scores['tokens'], 'token')} in {some(scores['documents'], 'document')}"
    ]
    for key, (label, digits) in _SCORES.items():
        value, *ends = (
            "too large" if number is None else f"{number:,.{digits}f}"
            for number in (scores[key], *(scores["intervals"][key] or ()))
        )
        interval = (
            f"95% interval {' to '.join(ends)}" if ends else "too little text for an interval"
        )
        lines.append(f"  {label:<19}{value:>10}  ({interval})")
    return lines
