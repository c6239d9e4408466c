"""`lm export`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lm
from lm.cli import reading
from lm.cli.process import show
from lm.runtime.tuning import share_accelerators


def export(
    model: reading.ModelName,
    destination: Annotated[
        Path,
        Argument(metavar="DIR|FILE.gguf", help="A new or empty folder, or a new GGUF file."),
    ],
    results: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where zeroshot put its scores, for the card: results."),
    ] = None,
    quantize: Annotated[
        str | None,
        Option(metavar="q8_0", help="Store a GGUF file's matrices in 8 bits, and not float32."),
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Write a LoRA run's adapters for PEFT, and do not merge.")
    ] = False,
    average: Annotated[
        int | None, Option(metavar="N", help="Write the mean of a run's last N checkpoints.")
    ] = None,
) -> None:
    """Write a model for Transformers, vLLM and the hub, or as a GGUF file for llama.cpp."""
    share_accelerators()
    written = lm.export(
        model, destination, results=results, quantize=quantize, adapter=adapter, average=average
    )
    if written.is_dir():
        show(f"{written} is ready. Its model card is README.md; read that before you publish it.")
    else:
        trial = shlex.join(["llama-completion", "--model", str(written), "--prompt", "It was"])
        # Without --jinja, that program aborts on any chat template but those built into it.
        show(f"{written} is ready. To try it in llama.cpp: {trial} -n 40 --jinja --single-turn")
