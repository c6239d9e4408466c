"""The `lm` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

from collections.abc import Callable

import typer

from lm.cli import (
    attention,
    classify,
    export,
    fill,
    prepare,
    report,
    sample,
    score,
    train,
    zeroshot,
)
from lm.cli.process import run

COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "sample": sample.sample,
    "zeroshot": zeroshot.zeroshot,
    "score": score.score,
    "prepare": prepare.prepare,
    "export": export.export,
    "attention": attention.attention,
    "report": report.report,
    "fill": fill.fill,
    "classify": classify.classify,
}


def main(only: str | None = None) -> None:
    """Runs `lm`, or for a script such as train.py, only one of its commands."""
    app = typer.Typer(
        help="Pretrain a GPT-style language model, sample from it, and measure it zero-shot. "
        "Translators, BERT, XLNet and classifiers train in the same way.",
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [only] if only else COMMANDS:
        app.command(name, context_settings=app.info.context_settings)(COMMANDS[name])
    run(app)
