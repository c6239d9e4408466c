"""The options that several commands share, most of them for reading text."""

import os
import re
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Context, Option

from lm.cli.process import typed_text
from lm.errors import UserError

_TEXTS = ("data.column", "data.second_column", "data.label", "data.split_on", "train.sample_prompt")
_TEMPLATES = ("data.template", "data.prompt", "data.answer")
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def _two_files(names: tuple[str, str] | None) -> tuple[str, str] | None:
    """After one file, the next option would be taken for the second."""
    if names and names[1].startswith("--") and not os.path.exists(names[1]):
        raise BadParameter(f"it takes two files, not {names[1]}. A table is a SOURCE by itself.")
    return names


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
Column = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="The column that holds a table's text, or A|B if tables differ."),
]
SecondColumn = Annotated[
    str | None, Option(metavar="NAME", help="For a classifier of pairs: the other text's column.")
]
Label = Annotated[str | None, Option(metavar="NAME", help="For a classifier: the labels' column.")]
Template = Annotated[
    str | None,
    Option(
        metavar="TEXT", help='Make a document of several columns: "Q: {question}\\nA: {answer}".'
    ),
]
Extract = Annotated[
    bool | None,
    Option(
        "--extract/--no-extract",
        help="Take the text out of web pages and notebooks, or read their markup as it is.",
    ),
]
Prompt = Annotated[
    str | None, Option(metavar="TEMPLATE", help='Makes each row a prompt: "Q: {question}\\nA:".')
]
Answer = Annotated[
    str | None, Option(metavar="TEMPLATE", help='Its answer, which alone is scored: " {answer}".')
]
Pairs = Annotated[
    tuple[str, str] | None,
    Option(
        metavar="SOURCES TARGETS",
        callback=_two_files,
        help="Prompts and answers from two files, line by line.",
    ),
]
ValPairs = Annotated[
    tuple[str, str] | None,
    Option(metavar="SOURCES TARGETS", callback=_two_files, help="The same, for validation."),
]
AnswersOnly = Annotated[
    bool, Option("--answers-only", help="Of chat rows, score only the assistant's turns.")
]
IgnoreColumns = Annotated[
    str | None,
    Option(metavar="A,B", help="Fields of examples that have no bearing on what is learned."),
]
Seq2Seq = Annotated[
    bool, Option("--seq2seq", help="For an encoder-decoder: no newline ends a source.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="For files that are not Unicode, such as cp1251.")
]
SplitOn = Annotated[str | None, Option(metavar="TEXT", help="Start a new document at this marker.")]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Leave out matching files or folders. Repeatable."),
]
SkipBroken = Annotated[bool, Option("--skip-broken", help="List broken rows, and go on.")]
BatchSize = Annotated[
    int | None, Option(metavar="N", help="The most sequences at once; by default, what fits.")
]
Devices = Annotated[
    int | None, Option(metavar="N", help="Use N devices, not all; a CPU simulates them.")
]
PrecisionName = Annotated[
    Literal["auto", "float32", "bfloat16"],
    Option(help="auto measures in float32, and samples in bfloat16 on accelerators."),
]


def refuse_file_name(text: str | None, option: str) -> None:
    """Where a text is wanted. A word with no suffix may be a file's name by chance."""
    if text and os.path.isfile(text) and (os.path.splitext(text)[1] or os.sep in text):
        raise UserError(
            f"{text} is a file. To read it, write {option} {text}. To take its name as the text, "
            "pipe that in."
        )


def data_settings(sources: list[str] | None, context: Context) -> dict[str, Any]:
    """The reading options that a command was given, as the `data.*` settings of their names."""
    from lm.config.data import DataConfig

    options: dict[str, Any] = context.params | {"sources": sources}
    given = {n: v for n, v in options.items() if n in DataConfig.model_fields and (v or v == "")}
    if options.get("extract") is not None:
        given["extract"] = options["extract"]
    if columns := list(dict.fromkeys(given.pop("column", ()))):
        if len(columns) > 1:
            from lm.ingest.sources.columns import several_columns

            if "label" in given:
                raise UserError("For a pair of texts, give --column and --second-column.")
            raise several_columns(columns)
        given["column"] = columns[0]
    return {f"data.{name}": typed_setting(f"data.{name}", v) for name, v in given.items()}


def typed_setting(key: str, value: Any) -> Any:
    """Text is read as UTF-8, and in a template, `\\n` is a newline."""
    if key in _TEMPLATES:
        return re.sub(r"\\([n\\t])", lambda found: _ESCAPES[found[1]], typed_text(value))
    return typed_text(value) if key in _TEXTS else value
