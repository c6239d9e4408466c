"""`lm fill`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import lm
from lm.cli import reading, standard_input
from lm.cli.process import show, typed_text
from lm.runtime.tuning import tune_for_inference


def fill(
    context: Context,
    model: reading.ModelName,
    text: Annotated[
        str, Argument(metavar="TEXT", help="With [MASK] for each hidden token; - reads stdin.")
    ],
    top_k: Annotated[int, Option(metavar="K", help="How many candidates to give.")] = 5,
    encoding: reading.Encoding = None,
    precision: reading.PrecisionName = "auto",
    as_json: Annotated[
        bool, Option("--json", help="Print a line of JSON for each [MASK].")
    ] = False,
) -> None:
    """Ask a BERT or an XLNet what each [MASK] in a text hides."""
    tune_for_inference()
    from lm.ingest.readers.prompts import read_whole

    advice = "To read it, give - as the TEXT."
    context.with_resource(standard_input.refusing_unread("a TEXT", advice, text == "-"))
    text = read_whole(Path("-"), encoding) if text == "-" else typed_text(text)
    blanks = lm.fill(model, text, top_k=top_k, precision=precision)
    for number, blank in enumerate(blanks, start=1):
        lines = [
            f"  {each['probability']:7.2%}  {json.dumps(each['token'], ensure_ascii=False)}"
            for each in blank["candidates"]
        ]
        show(json.dumps(blank) if as_json else "\n".join([f"[MASK] {number}:", *lines]))
