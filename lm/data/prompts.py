"""Files of prompts: one a line, or a table with a `prompt` column."""

from contextlib import suppress
from pathlib import Path

from lm.data.json_rows import json_lines
from lm.data.rows import STRICT, bounded_lines
from lm.data.tables import read_rows, table_format
from lm.data.text import open_text
from lm.errors import UserError


def read_prompts(path: Path, encoding: str | None = None) -> list[str]:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a plain file. Save the prompts in one.")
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
