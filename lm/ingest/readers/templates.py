"""Templates such as `Q: {question}`, which name a row's columns and run no code."""

import json
import re
from collections.abc import Mapping

from lm.errors import UserError
from lm.ingest.readers.rows import Row

FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def fill(template: str, row: Row, strip: bool = False) -> str:
    """Puts each `{column}`'s text in its place, and does nothing else. `{{` and `}}` are braces."""

    def cell(found: re.Match[str]) -> str:
        text = row.text(found[1], may_be_empty=True) if found[1] else found[0][0]
        return text.strip() if strip else text

    return FIELD.sub(cell, template)


def columns_of(template: str) -> list[str]:
    return [match[1] for match in FIELD.finditer(template) if match[1]]


def check_template(template: str, name: str) -> None:
    if not columns_of(template):
        raise UserError(f"{name} names no column. Write one in single braces, like {{question}}.")


def as_input(cells: Mapping[str, str]) -> str:
    """What a user would type to give those cells: the first one's text, or a JSON object."""
    first, *others = cells.values()
    is_plain = not any(others) and not (others and first.lstrip().startswith("{"))
    return first if is_plain else json.dumps(cells, ensure_ascii=False)
