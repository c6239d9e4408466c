"""The options that several commands share, most of them for reading text."""

import os
import stat
import sys
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from lm.cli.process import typed_text

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, a Hugging Face folder, or a hub name.")
]
TokenizerName = Annotated[
    str | None,
    Option(metavar="NAME", help="gpt2, bytes, char, bpe:SIZE, or a MODEL to take it from."),
]
Val = Annotated[list[str] | None, Option(metavar="SOURCE", help="The validation set. Repeatable.")]
MaxTokens = Annotated[
    str | None, Option(metavar="N", help="Stop reading after this many tokens, such as 10B.")
]
Column = Annotated[str | None, Option(metavar="NAME", help="The column that holds a table's text.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="For files that are not Unicode, such as cp1251.")
]
SplitOn = Annotated[str | None, Option(metavar="TEXT", help="Start a new document at this marker.")]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Leave out matching files or folders. Repeatable."),
]
SkipBroken = Annotated[bool, Option("--skip-broken", help="List broken rows, and go on.")]
PrecisionName = Annotated[
    Literal["auto", "float32", "bfloat16"],
    Option(help="auto measures in float32, and samples in bfloat16 on accelerators."),
]


def is_piped() -> bool:
    """Whether standard input is a pipe or a file, and not a terminal or nothing at all."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def data_settings(sources: list[str] | None, context: Context) -> dict[str, Any]:
    """The reading options that a command was given, as the `data.*` settings of their names."""
    from lm.config.schema import DataConfig

    options: dict[str, Any] = context.params | {"sources": sources}
    given = {n: options[n] for n in DataConfig.model_fields if options[n] or options[n] == ""}
    for name in given.keys() & {"column", "split_on"}:
        given[name] = typed_text(given[name])
    return {f"data.{name}": value for name, value in given.items()}
