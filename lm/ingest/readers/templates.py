"""Templates such as `Q: {question}`, which name a row's columns and run no code."""

import json
import re
from collections.abc import Mapping

from lm.errors import UserError, suggest
from lm.ingest.readers.rows import Row, fold
from lm.records import Record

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
    """What `Template.prompt_for` turns back into those cells."""
    first, *others = cells.values()
    is_plain = not any(others) and not (others and first.lstrip().startswith("{"))
    return first if is_plain else json.dumps(cells, ensure_ascii=False)


class Template(Record):
    """How a run's examples were made. With no `prompt` or `label`, they were conversations."""

    prompt: str | None = None
    answer: str | None = None
    sample: str = ""  # a held-out example's input
    # For a classifier: the columns of its texts and of its label, and the labels as a store counts.
    texts: tuple[str, ...] = ()
    label: str | None = None
    labels: tuple[str, ...] = ()

    @property
    def both(self) -> tuple[str | None, str | None]:
        return self.prompt, self.answer

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(columns_of(self.prompt or "")))

    @property
    def is_bare(self) -> bool:
        """Whether the prompt is one cell, with nothing around it."""
        return bool(FIELD.fullmatch(self.prompt or ""))

    def prompt_for(self, text: str, strip: bool = False) -> str:
        """A text fills the first column, and a JSON object of columns fills those."""
        columns = self.columns
        cells = Row({"input": text}, "The input").nested("input")
        given = Row(cells if isinstance(cells, dict) else {}, "The input")
        if not columns[1:] and (len(given.values) != 1 or given.lacks(columns[0])):
            given = Row({columns[0]: text}, given.place)  # JSON may be the very input of a task.
        elif not given.values:
            if re.match(r'\s*\{\s*"', text):
                raise UserError("The input starts like a JSON object of columns, but is not valid.")
            given = Row({columns[0]: text}, given.place)
        known = {fold(part) for name in columns for part in (name, name.partition(".")[0])}
        for name in given.values:
            if fold(name) not in known:
                raise UserError(f"The template has no column {name}. {suggest(name, columns)}")
        blanks = dict.fromkeys(filter(given.lacks, columns), "")
        return fill(self.prompt or "", Row({**given.values, **blanks}, given.place), strip)


BARE = Template(prompt="{source}", answer="{target}")  # An encoder needs nothing to part the two.
