"""How `lm` tells its user things: one exception for mistakes, one logger for notes."""

import difflib
import logging
import sys
from collections.abc import Iterable
from contextlib import suppress


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps it to keep notes above itself.
        with suppress(OSError):  # A closed terminal must not stop a save.
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("lm")
log.addHandler(_Notes())
log.setLevel(log.level or logging.INFO)
log.propagate = False


class UserError(ValueError):
    """A problem that the user can fix. The message says what is wrong, where, and what to do."""


def some(count: int, noun: str) -> str:
    """As in "1 file" and "2,048 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."
