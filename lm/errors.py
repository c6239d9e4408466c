"""How `lm` tells its user things: one exception for mistakes, one logger for notes."""

import difflib
import logging
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_TRIED_TYPE = re.compile(r"str|float|bool|constrained-\w+|[\w-]+\[.*\]")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps it to keep notes above itself.
        with suppress(OSError):  # A closed terminal must not stop a save.
            print(escape(self.format(record)), file=sys.stderr, flush=True)


log = logging.getLogger("lm")
log.addHandler(_Notes())
log.setLevel(log.level or logging.INFO)
log.propagate = False


class UserError(ValueError):
    """A problem that the user can fix. The message says what is wrong, where, and what to do."""


class Caution(str):
    """Among the lines of a plan or a summary, one that warns."""

    def __new__(cls, text: str) -> "Caution":
        return super().__new__(cls, "Warning: " + text.removeprefix("Warning: "))


def tell(lines: Iterable[str]) -> None:
    """Logs each line, as a warning if it is a `Caution`."""
    for line in lines:
        log.log(logging.WARNING if isinstance(line, Caution) else logging.INFO, "%s", line)


def require_at_least(option: str, value: int | None, least: int) -> None:
    """None stands for an option that was not given."""
    if value is not None and value < least:
        raise UserError(f"{option} must be at least {least}, not {value}.")


def refuse_plan_options(**options: object) -> None:
    """For a command that trains. None stands for an option that was not given."""
    for name, value in options.items():
        if value is not None:
            flag = name.replace("_", "-")
            raise UserError(
                f"--{flag} is for a plan. Add --dry-run, or to train here, leave it out."
            )


def some(count: int, noun: str) -> str:
    """As in "1 file" and "2,048 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def escape(text: str) -> str:
    """Spells out the control characters that a terminal would obey, and that break an SVG."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def explain(error: "ValidationError") -> str:
    """Pydantic's first complaint as a clause that names the key and the value."""
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    # Between the keys, Pydantic lists the types that it tried.
    parts = (str(part) for part in problem["loc"] if not _TRIED_TYPE.fullmatch(str(part)))
    key = ".".join(parts) or "its content"
    if problem["type"] == "missing":
        return f"{key} is missing"
    complaint = problem["msg"][0].lower() + problem["msg"][1:].split(" or instance of")[0]
    return (
        f"{key} is {problem['input']!r:.60}, but {complaint.replace('input should', 'it should')}"
    )
