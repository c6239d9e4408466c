"""Templates such as `Q: {question}`, which name a row's columns and run no code."""

import re

from lm.data.readers.rows import Row
from lm.errors import UserError

FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def fill(template: str, row: Row) -> str:
    """Puts each `{column}`'s text in its place, and does nothing else. `{{` and `}}` are braces."""
    return FIELD.sub(lambda m: row.text(m[1], may_be_empty=True) if m[1] else m[0][0], template)


def columns_of(template: str) -> list[str]:
    return [match[1] for match in FIELD.finditer(template) if match[1]]


def check_template(template: str, name: str) -> None:
    if not columns_of(template):
        raise UserError(f"{name} names no column. Write one in single braces, like {{question}}.")
