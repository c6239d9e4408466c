"""`lm attention`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lm
from lm.cli import reading, standard_input
from lm.cli.process import show, typed_text
from lm.runtime.tuning import tune_for_inference


def attention(
    model: reading.ModelName,
    text: Annotated[
        str, Argument(metavar="TEXT", help="Up to 256 tokens, or the context; - reads stdin.")
    ],
    out: Annotated[
        Path, Option(metavar="FILE", help="A page (.html), or a static figure (.png or .svg).")
    ],
    layer: Annotated[int, Option(metavar="N", help="Of the head shown large, from 0.")] = 0,
    head: Annotated[int, Option(metavar="N", help="That head, from 0.")] = 0,
    target: Annotated[
        str | None,
        Option(metavar="TEXT", help="For an encoder-decoder: this translation, and not its own."),
    ] = None,
    encoding: reading.Encoding = None,
    precision: reading.PrecisionName = "float32",
) -> None:
    """Draw what each head attends to, with each token's surprise and top predictions."""
    tune_for_inference()
    from lm.ingest.readers.prompts import read_whole

    reading.refuse_file_name(text, "- <")
    if target is not None:
        target = typed_text(target)
    with standard_input.refusing_unread("a TEXT", "To read it, give - as the TEXT.", text == "-"):
        text = read_whole(Path("-"), encoding) if text == "-" else typed_text(text)
        maps = lm.attention(
            model, text, out=out, layer=layer, head=head, precision=precision, target=target
        )
    show(f"{out} shows {maps}")
