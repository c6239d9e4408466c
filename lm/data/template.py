"""How a tuned run's examples were made, and how a user's text is put in the same way."""

import re

from lm.errors import UserError, suggest
from lm.ingest.readers.rows import Row, fold
from lm.ingest.readers.templates import FIELD, columns_of, fill
from lm.records import Record
from lm.tokenizer.base import Tokenizer

_INPUT = "The input"  # its place, in messages


class Template(Record):
    """What an example format tells the users of its store, and of any model trained on that.

    It is plain data, so it can be read without the format. With neither `prompt` nor `label`, the
    examples went through the tokenizer's chat template.
    """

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
        given = self._cells_in(text)
        known = {fold(part) for name in columns for part in (name, name.partition(".")[0])}
        for name in given.values:
            if fold(name) not in known:
                raise UserError(f"The template has no column {name}. {suggest(name, columns)}")
        blanks = dict.fromkeys(filter(given.lacks, columns), "")
        return fill(self.prompt or "", Row({**given.values, **blanks}, _INPUT), strip)

    def _cells_in(self, text: str) -> Row:
        first, *others = self.columns
        parsed = Row({"input": text}, _INPUT).nested("input")
        as_object = Row(parsed if isinstance(parsed, dict) else {}, _INPUT)
        as_text = Row({first: text}, _INPUT)
        if not others:  # JSON may be the very input of a task.
            names_the_column = len(as_object.values) == 1 and not as_object.lacks(first)
            return as_object if names_the_column else as_text
        if as_object.values:
            return as_object
        if re.match(r'\s*\{\s*"', text):
            raise UserError("The input starts like a JSON object of columns, but is not valid.")
        return as_text


BARE = Template(prompt="{source}", answer="{target}")  # An encoder needs nothing to part the two.


def split_prompt(prompt: str, tokenizer: Tokenizer) -> tuple[str, str]:
    """A BPE's tokens carry the space before a word, so a prompt's last spaces join its answer."""
    kept = prompt.rstrip(" ") if tokenizer.joins_spaces else prompt
    return kept, prompt[len(kept) :]


def encode_input(
    text: str, template: Template, tokenizer: Tokenizer, for_encoder: bool
) -> tuple[int, ...]:
    """A user's text, put as a run's prompts were."""
    prompt, _ = split_prompt(template.prompt_for(text, strip=for_encoder), tokenizer)
    return tokenizer.encode_prompt(prompt)
