"""The `lm` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

from collections.abc import Callable
from typing import Annotated

import typer

from lm.cli import (
    attention,
    check,
    classify,
    compare,
    export,
    fill,
    inspect,
    prepare,
    report,
    sample,
    score,
    serve,
    sweep,
    train,
    zeroshot,
)
from lm.cli.help import Command, SweepHelp, TrainCommand
from lm.cli.plugins import Plugins, taking_plugins
from lm.cli.process import run, show

# `lm --help` lists them in this order, with the main path first.
COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "sample": sample.sample,
    "zeroshot": zeroshot.zeroshot,
    "serve": serve.serve,
    "score": score.score,
    "prepare": prepare.prepare,
    "inspect": inspect.inspect,
    "sweep": sweep.sweep,
    "compare": compare.compare,
    "check": check.check,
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
        epilog="To begin, run `lm train`, which trains a tiny demo model and says what to try "
        "next. `lm COMMAND --help` explains each command.",
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [only] if only else COMMANDS:
        layout = {"train": TrainCommand, "sweep": SweepHelp}.get(name, Command)
        add = app.command(name, cls=layout, context_settings=app.info.context_settings)
        add(taking_plugins(COMMANDS[name]))
    if not only:
        app.callback()(_options)
    run(app)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        show(f"lm {version('jaxlm')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
    plugin: Plugins = None,
) -> None:
    """Declares the options that stand before a command. Their callbacks do the work."""
