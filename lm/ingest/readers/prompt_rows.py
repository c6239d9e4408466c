"""What a table's row asks a model: a text, a tuned run's input, or a conversation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lm.errors import UserError
from lm.ingest.readers import chats
from lm.ingest.readers.fields import PARTS_OF_A_PROMPT
from lm.ingest.readers.rows import Row, fold
from lm.ingest.readers.templates import as_input

_QUESTIONS = ("prompt", "instruction")
_EARLIER_TURNS = ("system", "system_prompt", "history")
_PARTS = (*_EARLIER_TURNS, "input", "context")  # of a conversation
_NOT_PASSED_ON = (*PARTS_OF_A_PROMPT, "passage")
_OPTIONS = (
    *("max_tokens", "max_new_tokens", "max_completion_tokens", "temperature", "top_k", "top_p"),
    *("min_p", "repetition_penalty", "beams", "length_penalty", "seed", "stop", "num_samples"),
)


@dataclass(frozen=True)
class PromptReader:
    """Any other column, such as an id or a right answer, has no bearing on a prompt."""

    own: Sequence[str] = ()  # the columns of a tuned run's template
    ignored: Collection[str] = ()
    why_no_chat: str = ""  # if only a text will do

    @property
    def columns(self) -> list[str]:
        """A table needs one of these."""
        return list(dict.fromkeys([*self.own, "prompt", *chats.COLUMNS]))

    def __call__(self, whole: Row) -> str | list[chats.ChatMessage]:
        ignored = set(map(fold, self.ignored))
        values = {name: v for name, v in whole.values.items() if fold(name) not in ignored}
        row = Row(values, whole.place, whole.typed)
        is_own = bool(self.own) and not (row.lacks(self.own[0]) and row.has("prompt"))
        _refuse_unused(row, _NOT_PASSED_ON, self.own, "lm prompts a model with text alone")
        _refuse_unused(row, _OPTIONS, self.own, "all rows share the command's options")
        if self.own:
            why = "this run's template has no place for it"
            _refuse_unused(row, (*_EARLIER_TURNS, *chats.TURN_COLUMNS), self.own, why)
        if is_own:
            return as_input({name: row.text(name, may_be_empty=True) for name in self.own})
        messages, is_written_as_turns = _messages(row)
        if len(messages) == 1 and not is_written_as_turns:
            return messages[0]["content"]
        if self.why_no_chat:
            raise row.error(f"this is a conversation, and {self.why_no_chat}")
        return messages


def check_prompt_is_one_cell(row: Row, known: Collection[str]) -> None:
    """Refuses a row that has more of its prompt in a column other than the `known` ones."""
    _refuse_unused(row, (*_PARTS, *PARTS_OF_A_PROMPT), known, "the prompt comes from one column")


def _refuse_unused(row: Row, names: Sequence[str], known: Collection[str], why: str) -> None:
    used = {fold(name).partition(".")[0] for name in known}
    for name in names:
        if name not in used and _is_given(row, name):
            raise UserError(
                f"{row.place}: {name} would not be used, since {why}. To go on without it, add "
                f"--ignore-columns {name}."
            )


def _messages(row: Row) -> tuple[list[chats.ChatMessage], bool]:
    """Up to the last reply, which is the model's to give. Also, whether the row lists turns."""
    names = (*chats.TURN_COLUMNS, *_QUESTIONS)
    turns = [name for name in names if chats.has_conversation(row, name)]
    given = [name for name in names if _is_given(row, name)]
    present = [name for name in _QUESTIONS if not row.lacks(name)]
    column = (*turns, *given, *present, "prompt")[0]
    if column in _QUESTIONS and not turns:
        if len(given) > 1:
            raise row.error(
                f"{' or '.join(given)} may be the prompt. Leave one out with --ignore-columns"
            )
        columns: tuple[str, ...] = (column, "output")
    else:
        columns = (column,)
    cells = {name: row.get(name) for name in _PARTS if _is_given(row, name)}
    cells |= {column: row.get(column), "output": ""}
    messages = chats.conversation(Row(cells, row.place, row.typed), columns, ()).messages
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise row.error(f"{column} has no turn to reply to")
    return messages, bool(turns)


def _is_given(row: Row, name: str) -> bool:
    return row.has(name) and str(row.get(name)).strip() not in ("", "[]", "{}", "nan")
