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
PrecisionOption = Annotated[
    Literal["auto", "float32", "bfloat16", "int8"],
    Option(help="auto is bfloat16 on TPUs and recent GPUs. int8 is the smallest and roughest."),
]
TokenizerName = Annotated[
    str | None,
    Option(metavar="NAME", help="bpe:SIZE, char, bytes, gpt2, or a model to take it from."),
]
Val = Annotated[
    list[str] | None,
    Option(metavar="SOURCE", help="Validate on this, not on a held-out share. Repeatable."),
]
MaxTokens = Annotated[
    str | None, Option(metavar="N", help="Stop reading after this many tokens, such as 10B.")
]
Column = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="The column that holds a table's text, or A|B if tables differ."),
]
SecondColumn = Annotated[
    str | None, Option(metavar="NAME", help="The second text's column, for a classifier of pairs.")
]
Label = Annotated[
    str | None, Option(metavar="NAME", help="The column of labels, for a classifier.")
]
TemplateOption = Annotated[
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
PromptOption = Annotated[
    str | None, Option(metavar="TEMPLATE", help='Make a prompt of each row: "Q: {question}\\nA:".')
]
AnswerOption = Annotated[
    str | None,
    Option(metavar="TEMPLATE", help='Make its answer: " {answer}". Only that has a loss.'),
]
PairsOption = Annotated[
    tuple[str, str] | None,
    Option(
        metavar="SOURCES TARGETS",
        callback=_two_files,
        help="Read prompts and answers from two files, line by line.",
    ),
]
ValPairs = Annotated[
    tuple[str, str] | None,
    Option(metavar="SOURCES TARGETS", callback=_two_files, help="Validate on two such files."),
]
AnswersOnly = Annotated[
    bool,
    Option("--answers-only", help="In conversations, only the assistant's turns carry a loss."),
]
IgnoreColumns = Annotated[
    str | None,
    Option(metavar="A,B", help="Pass over these fields of the examples."),
]
Seq2SeqOption = Annotated[
    bool, Option("--seq2seq", help="For an encoder-decoder: put no newline after a source.")
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The encoding of files that are not Unicode, such as cp1251."),
]
SplitOn = Annotated[str | None, Option(metavar="TEXT", help="Start a new document at this marker.")]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Leave out matching files or folders. Repeatable."),
]
SkipBroken = Annotated[bool, Option("--skip-broken", help="List broken rows, and go on.")]
Workers = Annotated[
    int | None, Option(metavar="N", help="Divide the files or shards among N workers.")
]
ExecutorOption = Annotated[
    Literal["local", "slurm", "ray"] | None,
    Option(help="Where the workers run. The default is this machine."),
]
Dedupe = Annotated[bool, Option("--dedupe", help="Remove near-duplicates, with MinHash.")]
FilterOption = Annotated[
    Literal["fineweb"] | None,
    Option("--filter", help="Apply FineWeb's quality filters, which are for English web pages."),
]
FilterLimit = Annotated[
    float | None,
    Option(
        metavar="SHARE", help="The most of a source that --filter may remove. The default is 0.5."
    ),
]
BatchSize = Annotated[
    int | None, Option(metavar="N", help="The most sequences at once; by default, what fits.")
]
Devices = Annotated[
    int | None, Option(metavar="N", help="Use only N devices. A CPU simulates them.")
]
PrecisionName = Annotated[
    Literal["auto", "float32", "bfloat16"],
    Option(help="auto is float32, on accelerators too. Only lm sample takes int8."),
]


def refuse_file_name(text: str | None, option: str) -> None:
    """Refuses a path where a text is wanted. A bare word may name a file by chance, and passes."""
    if text and os.path.isfile(text) and (os.path.splitext(text)[1] or os.sep in text):
        raise UserError(
            f"{text} is a file. To read it, write {option} {text}. To take its name as the text, "
            "pipe that in."
        )


def data_settings(sources: list[str] | None, context: Context) -> dict[str, Any]:
    """The reading options that a command was given, as the `data.*` settings of their names."""
    from lm.config.data import DataConfig

    options: dict[str, Any] = context.params | {"sources": sources}
    given = {
        name: value
        for name, value in options.items()
        if name in DataConfig.model_fields and (value or value == "")
    }
    if options.get("extract") is not None:  # --no-extract is given, though it is false.
        given["extract"] = options["extract"]
    if columns := list(dict.fromkeys(given.pop("column", ()))):
        if len(columns) > 1:
            from lm.data.formats.text_columns import several_columns

            if "label" in given:
                raise UserError("For a pair of texts, give --column and --second-column.")
            raise several_columns(columns)
        given["column"] = columns[0]
    return {f"data.{name}": typed_setting(f"data.{name}", value) for name, value in given.items()}


def typed_setting(key: str, value: Any) -> Any:
    """Text is read as UTF-8, and in a template, `\\n` is a newline."""
    if key in _TEMPLATES:
        return re.sub(r"\\([n\\t])", lambda found: _ESCAPES[found[1]], typed_text(value))
    return typed_text(value) if key in _TEXTS else value
