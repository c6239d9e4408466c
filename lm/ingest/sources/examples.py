"""Prompts with their answers, from a table's rows or a conversation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from lm.config.data import DataConfig
from lm.errors import UserError
from lm.ingest.readers import chats, secrets
from lm.ingest.readers.fields import Fields, with_other_uses
from lm.ingest.readers.rows import Row
from lm.ingest.readers.templates import as_input, columns_of, fill
from lm.ingest.sources.base import Document
from lm.ingest.summary import Tally

_UNWANTED_ROWS = "rows that are marked as not to be learned"
_UNWANTED_REPLIES = "replies that belong to a prompt or are marked as not to be learned, in rows"
_LISTS = "Each answer is a list, so each of its items is an answer by itself"


@dataclass(frozen=True)
class Example(Document):
    """Its text is all that it says, from which a tokenizer can be learned."""

    prompt: str  # of a conversation, all before the first reply
    answers: Sequence[str] = ()  # each is a reference of its own
    messages: Sequence[chats.Message] = ()
    learned: Sequence[int] = ()  # the places of the replies among those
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
    rows: Sequence[Row], config: DataConfig, tally: Tally
) -> tuple[Sequence[str], Callable[[Row], list[Example]]]:
    """The columns that a table's examples come from, and how. `rows` are its first."""
    check_columns(rows, config)
    if templates := templates_of(config):
        listed = [column for column in columns_of(templates[1]) if _holds_lists(rows, column)]
        if listed:
            tally.note(_LISTS, rows[0].place)
        used_columns = example_columns(config)
        no_marks = [*used_columns, *config.ignore_columns, *with_other_uses(rows)]
        make = partial(_from_templates, *templates, listed, no_marks, config.for_encoder, tally)
        return used_columns, make
    if column := config.column:
        if not any(chats.has_conversation(row, column) for row in rows):
            raise UserError(
                f"{rows[0].place}: {column} should be a list of messages with roles and texts."
            )
        return [column], partial(_from_conversation, (column,), config, tally)
    if used := next(filter(None, map(chats.chat_columns, rows)), None):
        return used, partial(_from_conversation, used, config, tally)
    raise UserError(
        f"{rows[0].place}: this is no conversation (it has {', '.join(_names(rows)):.200}). Say "
        "which columns to learn from, as in --prompt 'Q: {COLUMN}\\nA:' --answer ' {OTHER}'. If "
        "one holds a list of turns, give it as --column."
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


def _from_templates(
    prompt_template: str,
    answer_template: str,
    listed: Sequence[str],
    no_marks: Sequence[str],
    apart: bool,
    tally: Tally,
    row: Row,
) -> list[Example]:
    """`listed` are the columns whose cells spell lists, and `no_marks` those that judge no row.

    `apart` is for an encoder, to which the spaces around a cell would be tokens of no use.
    """
    if not Fields(row, no_marks, ()).say_to_learn(in_any_table=True):
        tally.skipped(_UNWANTED_ROWS, row.place)
        return []
    prompt, columns = fill(prompt_template, row, apart), columns_of(answer_template)
    items = {column: _items(row, column, column in listed) for column in columns}
    lists = {column: texts for column, texts in items.items() if texts is not None}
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
    return [Example(row.place, lambda: texts, prompt, answers, input=as_input(inputs))]


def _holds_lists(rows: Sequence[Row], column: str) -> bool:
    """A CSV can only spell a list. Beside plain answers, such a text is an answer like them."""
    cells = [row.get(column) for row in rows if row.has(column) and not row.typed]
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    texts = [text for text in texts if text not in ("", "[]")]
    return bool(texts) and all(map(_spells_a_list, texts))


def _spells_a_list(text: str) -> bool:
    return text.startswith(("['", '["')) and text.endswith("]")


def _items(row: Row, column: str, is_spelled: bool) -> list[str] | None:
    """None if the cell is one text."""
    value = row.get(column)
    if is_spelled and isinstance(value, str):
        if value.strip() in ("", "[]"):
            return []
        if not _spells_a_list(value.strip()):
            raise UserError(
                f"{row.place}: {column} is a text, where the first rows have lists. Write it as a "
                "list too, or if those are texts, save the table as JSON Lines."
            )
        return row.texts(column)
    if isinstance(value, dict) and value:
        raise UserError(
            f"{row.place}: {column} holds several values. Name one: {{{column}.{min(value)}}}."
        )
    if not isinstance(value, list):
        return None
    return [Row({column: item}, row.place).text(column, may_be_empty=True) for item in value]


def _from_conversation(
    columns: tuple[str, ...], config: DataConfig, tally: Tally, row: Row
) -> list[Example]:
    if not config.column:  # Files that were joined may differ in their layout.
        columns = chats.chat_columns(row) or columns
    elif row.has("prompt") and chats.opens_with_a_reply(row.nested(config.column)):
        columns = ("prompt", config.column)
    found = chats.conversation(row, columns, config.ignore_columns)
    messages, learned = found.messages, found.learned
    said = [message["content"] for message in messages]
    for others in found.fields:
        others.check_prompt_is_whole()
    # To name a column is to pass over the row's others.
    for others in found.fields[1:] if config.column else found.fields:
        others.check_the_rest_is_harmless(said)

    tally.summary.columns += [name for name in found.columns if name not in tally.summary.columns]
    if found.unlearned and not learned:
        tally.skipped(_UNWANTED_ROWS, row.place)
        return []
    if not learned:
        roles = ", ".join(message["role"] for message in messages) or "none"
        raise row.error(f"no turn of the assistant's follows a prompt (its roles: {roles:.100})")
    if not all(said[n].strip() for n in learned):
        raise row.error("the answer is empty")
    if not all(said[n - 1].strip() for n in learned):
        raise row.error("the prompt is empty")
    if found.unlearned:
        tally.skipped(_UNWANTED_REPLIES, row.place)
    if messages[-1]["role"] != "assistant":
        tally.skipped("last turns that no reply follows, in rows", row.place)
    prompt, text = chats.transcript(messages[: learned[0]]), chats.transcript(messages) + "\n\n"
    return [Example(row.place, lambda: [text], prompt, (), messages, learned, said[learned[0] - 1])]


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _masked(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each) for each in value]
    return secrets.masked(value) if isinstance(value, str) else value
