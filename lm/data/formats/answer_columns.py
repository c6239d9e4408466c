"""Prompts with their answers from a table's rows: by two templates, or from a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass

from lm.config.data import DataConfig
from lm.data.formats.records import Example, column_names
from lm.errors import UserError
from lm.ingest.readers import chats
from lm.ingest.readers.fields import Fields, with_other_uses
from lm.ingest.readers.rows import Row
from lm.ingest.readers.templates import as_input, columns_of, fill
from lm.ingest.summary import Tally

_UNWANTED_ROWS = "rows that are marked as not to be learned"
_UNWANTED_REPLIES = "replies that belong to a prompt or are marked as not to be learned, in rows"
_LISTS = "Each answer is a list, so each of its items is an answer by itself"


@dataclass(frozen=True)
class ChatExample(Example):
    messages: Sequence[chats.ChatMessage] = ()
    learned: Sequence[int] = ()  # the places of the replies among those


def input_in(row: Row, prompt_template: str) -> str:
    """What a user would type to get the row's prompt."""
    cells = {name: row.text(name, may_be_empty=True) for name in columns_of(prompt_template)}
    if not "".join(cells.values()).strip():
        raise row.error(f"the prompt is empty, since {' and '.join(cells)} has no text")
    return as_input(cells)


class TemplateRows:
    """Reads one table by --prompt and --answer. `first` are its first rows.

    With `apart`, the two are texts of their own, and the spaces around a cell are dropped.
    """

    def __init__(
        self,
        templates: tuple[str, str],
        first: Sequence[Row],
        ignored: Sequence[str],
        apart: bool,
        tally: Tally,
    ):
        self._prompt, self._answer = templates
        self._apart = apart
        self._tally = tally
        self._answer_columns = columns_of(self._answer)
        self.columns = [*columns_of(self._prompt), *self._answer_columns]
        self._spelling_lists = [name for name in self._answer_columns if _holds_lists(first, name)]
        if self._spelling_lists:
            tally.note(_LISTS, first[0].place)
        # None of these says whether a row is to be learned, whatever it is called.
        self._no_verdicts = [*self.columns, *ignored, *with_other_uses(first)]

    def read(self, row: Row) -> list[Example]:
        if not Fields(row, self._no_verdicts, ()).say_to_learn(in_any_table=True):
            self._tally.skipped(_UNWANTED_ROWS, row.place)
            return []
        prompt = fill(self._prompt, row, self._apart)
        answers = []
        for cells in self._cells_of_each_answer(row):
            if not "".join(cells.values()).strip():
                raise row.error(f"the answer is empty, since {' and '.join(cells)} has no text")
            answers.append(fill(self._answer, Row(cells, row.place), self._apart))
        between = "\n" if self._apart else ""
        texts = [prompt + between + answer for answer in answers]
        return [Example(row.place, lambda: texts, prompt, answers, input_in(row, self._prompt))]

    def _cells_of_each_answer(self, row: Row) -> list[dict[str, str]]:
        """A column that holds a list gives an answer for each of its items."""
        columns = self._answer_columns
        items = {name: _items(row, name, name in self._spelling_lists) for name in columns}
        lists = {name: texts for name, texts in items.items() if texts is not None}
        if len(lists) > 1:
            raise row.error(f"{' and '.join(lists)} hold lists, and an answer may have only one")
        cells = {name: row.text(name, may_be_empty=True) for name in columns if name not in lists}
        if not lists:
            return [cells]
        [(column, texts)] = lists.items()
        return [cells | {column: text} for text in texts or [""]]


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


class ChatRows:
    """Reads one table of conversations. `first` are its first rows."""

    def __init__(self, first: Sequence[Row], data: DataConfig, tally: Tally):
        self._named = data.column
        self._ignored = data.ignore_columns
        self._tally = tally
        self.columns = self._find_columns(first)

    def read(self, row: Row) -> list[Example]:
        found = chats.conversation(row, self._columns_in(row), self._ignored)
        messages, learned = found.messages, found.learned
        said = [message["content"] for message in messages]
        for others in found.fields:
            others.check_prompt_is_whole()
        # To name a column is to pass over the row's other fields, which come first.
        for others in found.fields[1:] if self._named else found.fields:
            others.check_the_rest_is_harmless(said)

        self._tally.used_columns(found.columns)
        if found.unlearned and not learned:
            self._tally.skipped(_UNWANTED_ROWS, row.place)
            return []
        _check_turns(row, messages, learned)
        if found.unlearned:
            self._tally.skipped(_UNWANTED_REPLIES, row.place)
        if messages[-1]["role"] != "assistant":
            self._tally.skipped("last turns that no reply follows, in rows", row.place)
        text = chats.transcript(messages) + "\n\n"
        example = ChatExample(
            row.place,
            pieces=lambda: [text],
            prompt=chats.transcript(messages[: learned[0]]),
            input=said[learned[0] - 1],
            messages=messages,
            learned=learned,
        )
        return [example]

    def _find_columns(self, first: Sequence[Row]) -> tuple[str, ...]:
        place = first[0].place
        if self._named:
            if any(chats.has_conversation(row, self._named) for row in first):
                return (self._named,)
            raise UserError(
                f"{place}: {self._named} should be a list of messages with roles and texts."
            )
        if usual := next(filter(None, map(chats.chat_columns, first)), None):
            return usual
        raise UserError(
            f"{place}: this is no conversation (it has {', '.join(column_names(first)):.200}). Say "
            "which columns to learn from, as in --prompt 'Q: {COLUMN}\\nA:' --answer ' {OTHER}'. "
            "If one holds a list of turns, give it as --column."
        )

    def _columns_in(self, row: Row) -> tuple[str, ...]:
        if not self._named:  # Files that were joined may differ in their layout.
            return chats.chat_columns(row) or self.columns
        if row.has("prompt") and chats.opens_with_a_reply(row.nested(self._named)):
            return ("prompt", self._named)
        return self.columns


def _check_turns(row: Row, messages: Sequence[chats.ChatMessage], learned: Sequence[int]) -> None:
    if not learned:
        roles = ", ".join(message["role"] for message in messages) or "none"
        raise row.error(f"no turn of the assistant's follows a prompt (its roles: {roles:.100})")
    if not all(messages[n]["content"].strip() for n in learned):
        raise row.error("the answer is empty")
    if not all(messages[n - 1]["content"].strip() for n in learned):
        raise row.error("the prompt is empty")
