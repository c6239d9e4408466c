"""How `--help` is laid out. Typer's own plain layout has one list of options, and shows types."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from typer.core import TyperArgument, TyperCommand

from lm.config.preset_files import preset_purposes


class Command(TyperCommand):
    """Typer keeps the types of `ctx` and `formatter` private, so they are `Any` here."""

    option_groups: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The flags under each heading. Those that no heading names come last."""

    def get_short_help_str(self, limit: int = 0) -> str:
        """The whole first sentence, which the list of commands wraps instead of cutting it."""
        first_sentence = " ".join((self.help or "").split()).partition(". ")[0]
        return f"{first_sentence.removesuffix('.')}."

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_arguments(formatter)
        options = {
            option.opts[0]: row
            for option in self.get_params(ctx)
            if not isinstance(option, TyperArgument) and (row := option.get_help_record(ctx))
        }
        for heading, flags in self.option_groups.items():
            _write_section(formatter, heading, [options.pop(flag) for flag in flags])
        heading = "Other options" if self.option_groups else "Options"
        _write_section(formatter, heading, list(options.values()))

    def format_arguments(self, formatter: Any) -> None:
        _write_section(formatter, "Arguments", self._arguments())

    def _arguments(self) -> list[tuple[str, str]]:
        arguments = [each for each in self.params if isinstance(each, TyperArgument)]
        return [(each.metavar or str(each.name).upper(), each.help or "") for each in arguments]


_TRAINING_EXAMPLES = {
    "Train the demo model, which needs no download": "lm train",
    "Train the best model of your documents that ten minutes allow": (
        "lm train --minutes 10 --data notes/"
    ),
    "Train on your own documents, with one setting changed": (
        "lm train small --data notes/ train.steps=3000"
    ),
    "Fine-tune a pretrained model": "lm train --init distilgpt2 --data notes/",
    "See the memory, hours and cost of a run before you rent the machine": (
        "lm train gpt2-124m --dry-run --hardware h100x8 --price 24"
    ),
}
_READING_OPTIONS = {
    "Reading text": (
        *("--max-tokens", "--exclude", "--column", "--template", "--split-on"),
        *("--encoding", "--extract", "--skip-broken"),
    ),
    "Prompts and answers, pairs and labels": (
        *("--prompt", "--answer", "--answers-only", "--ignore-columns"),
        *("--pairs", "--val-pairs", "--label", "--second-column"),
    ),
}


class TrainCommand(Command):
    option_groups: ClassVar[Mapping[str, Sequence[str]]] = {
        "The dial": ("--minutes", "--budget", "--depth", "--fastest"),
        "The run": (
            "--data",
            "--val",
            "--tokenizer",
            "--out",
            "--mirror",
            "--init",
            "--branch",
            "--stop-at",
        ),
        **_READING_OPTIONS,
        "Planning": (
            *("--dry-run", "--hardware", "--price", "--mfu"),
            *("--compile", "--save-hlo", "--json"),
        ),
        "Devices and hosts": ("--devices", "--hosts", "--host-id", "--coordinator"),
    }

    def format_arguments(self, formatter: Any) -> None:
        with formatter.section("Examples"):
            for purpose, command in _TRAINING_EXAMPLES.items():
                formatter.write_text(f"{purpose}:")
                formatter.write(f"    {command}\n")  # It is not wrapped, so that it can be pasted.
        super().format_arguments(formatter)
        _write_section(formatter, "Presets", list(preset_purposes().items()))


class SweepHelp(Command):
    option_groups: ClassVar[Mapping[str, Sequence[str]]] = {
        "The sweep": (
            *("--out", "--seeds", "--data", "--val", "--tokenizer"),
            *("--init", "--branch", "--devices", "--json"),
        ),
        "Planning": ("--dry-run", "--hardware", "--price", "--mfu"),
        **_READING_OPTIONS,
    }


def _write_section(formatter: Any, heading: str, rows: Sequence[tuple[str, str]]) -> None:
    if rows:
        with formatter.section(heading):
            formatter.write_dl(rows)
