"""`lm export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lm.cli import reading
from lm.cli.process import show
from lm.machine import use_own_tpus_only


def export(
    model: reading.ModelName,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    results: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where zeroshot put its scores, for the card: results."),
    ] = None,
) -> None:
    """Write a model in Hugging Face's format, for Transformers, vLLM and the hub."""
    use_own_tpus_only()
    from lm.api import export as exporting

    written = exporting.export(model, folder, results=results)
    show(f"{written} is ready. Its model card is README.md; read that before you publish it.")
