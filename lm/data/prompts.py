"""Prompts from files and pipes: one whole, one a line, or a table with a `prompt` column."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from lm.data.json_rows import json_lines
from lm.data.rows import LONGEST_ROW, STRICT, bounded_lines
from lm.data.tables import read_rows, table_format
from lm.data.text import open_text
from lm.errors import UserError

MOST_PIPED = 64_000_000


def read_whole(path: Path, encoding: str | None = None) -> str:
    """One text, without the newline that ends its last line."""
    with _on_disk(path) as saved, open_text(saved, encoding) as file:
        text = file.read(LONGEST_ROW + 1)
        if len(text) > LONGEST_ROW:
            raise UserError(f"{saved} is longer than {LONGEST_ROW:,} characters, a prompt's limit.")
    return text.removesuffix("\n")


def read_prompts(path: Path, encoding: str | None = None) -> list[str]:
    with _on_disk(path) as saved:
        return _read_prompts(saved, encoding)


@contextmanager
def _on_disk(path: Path) -> Iterator[Path]:
    """Finding an encoding takes more than one pass, so `-` and pipes are copied to a file."""
    is_stdin = str(path) == "-"
    if not is_stdin and (path.is_file() or not path.exists()):
        yield path
        return
    name = "standard input" if is_stdin else str(path)
    with nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as stream:
        data = stream.read(MOST_PIPED + 1)
    if len(data) > MOST_PIPED:
        raise UserError(f"{name} has over {MOST_PIPED:,} bytes, the limit for a pipe.")
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "piped")).write_bytes(data)
        try:
            yield copy
        except UserError as error:
            raise UserError(str(error).replace(str(copy), name)) from None


def _read_prompts(path: Path, encoding: str | None) -> list[str]:
    if table_format(path):
        prompts = [
            row.text("prompt", may_be_empty=True) for row in read_rows(path, ["prompt"], encoding)
        ]
    else:
        with open_text(path, encoding) as file:
            lines = list(bounded_lines(path, file))
        prompts = [line.removesuffix("\n") for line in lines if line.strip()]
        if _is_json_lines(path, prompts[:1]):
            prompts = [
                row.text("prompt", may_be_empty=True) for row in json_lines(path, lines, STRICT)
            ]
    if not prompts:
        raise UserError(f"{path} holds no prompts.")
    return prompts


def _is_json_lines(path: Path, first: list[str]) -> bool:
    with suppress(UserError):
        return any(row.has("prompt") for row in json_lines(path, first, STRICT))
    return False
