"""Prompts with their answers, from a table's rows or a conversation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from lm.config.schema import DataConfig
from lm.data.readers import chats, secrets
from lm.data.readers.rows import Row
from lm.data.readers.templates import as_input, columns_of, fill
from lm.data.sources.base import Document
from lm.data.store.tally import Tally
from lm.errors import UserError


@dataclass(frozen=True)
class Example(Document):
    """Its text is all that it says, from which a tokenizer can be learned."""

    prompt: str  # of a conversation, all before the first reply
    answers: Sequence[str] = ()  # each is a reference of its own
    messages: Sequence[chats.Message] = ()
    input: str = ""  # what a user would type to get this prompt

    def without_secrets(self, tally: Tally) -> "Example":
        texts, counts = zip(*map(secrets.mask_and_count, self.pieces()), strict=True)
        if not any(counts):
            return self
        tally.masked(max(counts), self.place)  # Each text repeats the prompt.
        masked = {each.name: _masked(getattr(self, each.name)) for each in fields(self)}
        masked["pieces"] = lambda: texts
        return replace(self, **masked)


def templates_of(config: DataConfig) -> tuple[str, str] | None:
    """The prompt's and the answer's. With none, rows are conversations."""
    if config.has_pairs:
        source = "{source}" if config.for_encoder else "{source}\n"
        return config.prompt or source, config.answer or "{target}"
    return (config.prompt, config.answer) if config.prompt and config.answer else None


def example_columns(config: DataConfig) -> list[str]:
    if config.label:
        return [*config.text_columns, config.label]
    return [column for template in templates_of(config) or () for column in columns_of(template)]


def check_columns(rows: Sequence[Row], config: DataConfig) -> None:
    """That a table has those that the options name. `rows` are its first."""
    present = _names(rows)
    for column in example_columns(config):
        if all(row.lacks(column) for row in rows):
            nearest = "".join(f"Did you mean {n}? " for n in get_close_matches(column, present, 1))
            raise UserError(
                f"{rows[0].place}: there is no column {column} (it has {', '.join(present):.200}). "
                f"{nearest}{template_advice(config)}."
            )


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(str(name) for row in rows for name in row.values))


def example_maker(
    rows: Sequence[Row], config: DataConfig
) -> tuple[Sequence[str], Callable[[Row], Example]]:
    """The columns that a table's examples come from, and how. `rows` are its first."""
    check_columns(rows, config)
    used, has = example_columns(config), f"(it has {', '.join(_names(rows)):.200})"
    if templates := templates_of(config):
        return used, partial(_from_templates, *templates, config.for_encoder)
    named = (config.column,) if config.column else ()
    if used_by_chat := named or next(filter(None, map(chats.chat_columns, rows)), None):
        return used_by_chat, partial(_from_conversation, used_by_chat)
    raise UserError(
        f"{rows[0].place}: this is no conversation {has}. Say which columns to learn from, as in "
        "--prompt 'Q: {COLUMN}\\nA:' --answer ' {OTHER}'."
    )


def template_advice(config: DataConfig) -> str:
    """For a table that lacks a column of the templates."""
    if config.label:
        return "Correct --column or --label"
    if config.has_pairs and not config.prompt:
        return "Give it a header that names source and target, or give --prompt and --answer"
    return "Correct --prompt or --answer"


def template_warnings(config: DataConfig) -> list[str]:
    prompt, answer = templates_of(config) or ("", "")
    warnings = []
    if prompt.endswith("}") and answer.startswith("{") and not config.for_encoder:
        warnings.append("nothing stands between the prompt and the answer. End --prompt with \\n.")
    if answer and set(columns_of(answer)) <= set(columns_of(prompt)):
        warnings.append("the prompt gives away the answer, since it has the same columns.")
    return warnings


def _from_templates(prompt_template: str, answer_template: str, apart: bool, row: Row) -> Example:
    """`apart` is for an encoder, to which the spaces around a cell would be tokens of no use."""
    prompt, columns = fill(prompt_template, row, apart), columns_of(answer_template)
    lists = {column: texts for column in columns if (texts := _listed(row, column)) is not None}
    if len(lists) > 1:
        raise row.error(f"{' and '.join(lists)} hold lists, and an answer may have only one")
    cells = {
        column: row.text(column, may_be_empty=True) for column in columns if column not in lists
    }
    choices = [cells | {column: text} for column in lists for text in lists[column] or [""]]
    answers = []
    for values in choices or [cells]:
        if not "".join(values.values()).strip():
            raise row.error(f"the answer is empty, since {' and '.join(values)} has no text")
        answers.append(fill(answer_template, Row(values, row.place), apart))
    inputs = {name: row.text(name, may_be_empty=True) for name in columns_of(prompt_template)}
    if not "".join(inputs.values()).strip():
        raise row.error(f"the prompt is empty, since {' and '.join(inputs)} has no text")
    texts = [prompt + "\n" * apart + answer for answer in answers]
    return Example(row.place, lambda: texts, prompt, answers, input=as_input(inputs))


def _listed(row: Row, column: str) -> list[str] | None:
    """In a CSV, a list of texts is written as JSON. An answer such as [1, 2] is a text."""
    value = row.get(column)
    if isinstance(value, str) and not row.typed:
        if value.lstrip().startswith(("['", '["')):
            return row.texts(column)
        return [] if value.strip() == "[]" else None
    if isinstance(value, dict) and value:
        raise UserError(
            f"{row.place}: {column} holds several values. Name one: {{{column}.{min(value)}}}."
        )
    if not isinstance(value, list):
        return None
    return [Row({column: item}, row.place).text(column, may_be_empty=True) for item in value]


def _from_conversation(columns: tuple[str, ...], row: Row) -> Example:
    messages = chats.conversation(row, columns)
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    replies = [n for n in replies if "weight" not in messages[n]]
    if not replies or not all(messages[n]["content"].strip() for n in replies):
        raise row.error("the answer is empty, or no turn is the assistant's")
    # An assistant that opens the conversation has no prompt to answer.
    if (first := next((n for n in replies if n > 0), None)) is None:
        raise row.error("no turn of the assistant's follows a prompt")
    if not messages[first - 1]["content"].strip():
        raise row.error("the prompt is empty")
    prompt, text = chats.transcript(messages[:first]), chats.transcript(messages) + "\n\n"
    return Example(row.place, lambda: [text], prompt, (), messages, messages[first - 1]["content"])


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _masked(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each) for each in value]
    return secrets.masked(value) if isinstance(value, str) else value
