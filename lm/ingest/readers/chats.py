"""The conversation in a row: `messages`, ShareGPT's, Alpaca's, or a prompt's completion."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from lm.ingest.readers.fields import Fields
from lm.ingest.readers.rows import Row, fold
from lm.tokenizer.chat import END_THINK, REASONING_KEYS, THINK

TURN_COLUMNS = ("messages", "conversations", "conversation")  # Each holds a list of turns.
COLUMNS = (*TURN_COLUMNS, "instruction", "prompt")
_ANSWERS = {"instruction": ("output", "response"), "prompt": ("completion", "response")}
_INPUTS = ("input", "context")  # which follow an instruction or a prompt
_SYSTEMS = ("system", "system_prompt")
_SPEAKERS = {"role": "content", "from": "value"}  # and the key of what each says
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "bot", "chatbot", "model", "ai"), "assistant"
    ),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLS = ("tool_calls", "tool_call", "function_call")  # as a turn's field, or as its role

ChatMessage = dict[str, str]  # role and content, and perhaps reasoning_content and name


@dataclass
class RowConversation:
    messages: list[ChatMessage] = field(default_factory=list)
    learned: list[int] = field(default_factory=list)  # the places of the replies to learn
    unlearned: int = 0  # how many replies the row says not to learn
    columns: list[str] = field(default_factory=list)  # that it came from
    fields: list[Fields] = field(default_factory=list)  # the row's others, and each turn's

    def add(self, message: ChatMessage, is_wanted: bool = True) -> None:
        # An assistant that opens the conversation has no prompt to answer.
        if message["role"] == "assistant" and not is_wanted:
            self.unlearned += 1
        elif message["role"] == "assistant" and self.messages:
            self.learned.append(len(self.messages))
        self.messages.append(message)


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_speaker_key, value))


def has_conversation(row: Row, column: str) -> bool:
    return row.has(column) and is_conversation(row.nested(column))


def opens_with_a_reply(value: Any) -> bool:
    """As the `chosen` of preference data does, where the question is in `prompt`."""
    if not is_conversation(value):
        return False
    role = fold(Row(value[0], "").get(_speaker_key(value[0]) or ""))
    return _ROLES.get(role, role) == "assistant"


def chat_columns(row: Row) -> tuple[str, ...]:
    """Those that hold its conversation, if it has one."""
    for column in TURN_COLUMNS:
        if has_conversation(row, column):
            return (column,)
    for question, answers in _ANSWERS.items():
        if row.has(question) and (answer := next(filter(row.has, answers), None)):
            return question, answer
    return ()


def conversation(row: Row, columns: tuple[str, ...], ignored: Collection[str]) -> RowConversation:
    """`columns` is one list of messages, or what the user says and then the assistant."""
    return _Reader(row, columns, ignored).read()


def transcript(messages: list[ChatMessage]) -> str:
    turns = []
    for message in messages:
        text = message["content"]
        if reasoning := message.get("reasoning_content"):
            text = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}"
        if text.strip():
            turns.append(f"{message['role'].capitalize()}: {text}")
    return "\n\n".join(turns)


class _Reader:
    def __init__(self, row: Row, columns: tuple[str, ...], ignored: Collection[str]):
        self._row = row
        self._columns = columns
        self._ignored = set(map(fold, ignored))
        self._used = [*columns]
        self._found = RowConversation(columns=self._used)

    def read(self) -> RowConversation:
        row, found = self._row, self._found
        turns = self._turns() if len(self._columns) == 1 else self._question_and_answer()
        system = next(filter(str.strip, self._texts(row, _SYSTEMS, self._used)), None)
        if system and turns and turns[0][0] != {"role": "system", "content": system}:
            turns.insert(0, ({"role": "system", "content": system}, True))
        found.fields.insert(0, Fields(row, self._used, self._ignored))
        is_row_wanted = found.fields[0].say_to_learn()
        for message, is_wanted in turns:
            found.add(message, is_wanted and is_row_wanted)
        return found

    def _turns(self) -> list[tuple[ChatMessage, bool]]:
        """Each with whether it may be learned."""
        column = self._columns[0]
        if is_conversation(value := self._row.nested(column)):
            return [self._turn(column, turn) for turn in value]
        if value:
            raise self._row.error(
                f"{column} should be a list of messages, each with a role and text"
            )
        return []

    def _question_and_answer(self) -> list[tuple[ChatMessage, bool]]:
        row = self._row
        question, answer = self._columns
        turns: list[tuple[ChatMessage, bool]] = []
        for role, text in zip(cycle(("user", "assistant")), self._history()):
            turns.append(({"role": role, "content": text}, True))
        if is_conversation(value := row.nested(question)):  # Its replies are part of the prompt.
            turns += [(self._turn(question, turn)[0], False) for turn in value]
        else:
            parts = [row.text(question, may_be_empty=True), *self._texts(row, _INPUTS, self._used)]
            turns.append(({"role": "user", "content": "\n\n".join(filter(str.strip, parts))}, True))
        if is_conversation(value := row.nested(answer)):
            return turns + [self._turn(answer, turn) for turn in value]
        reply = {"role": "assistant", "content": row.text(answer, may_be_empty=True)}
        return [*turns, (reply | self._reasoning(row, self._used), True)]

    def _history(self) -> list[str]:
        row = self._row
        if "history" in self._ignored or not (row.has("history") and row.nested("history")):
            return []
        self._used.append("history")
        pairs = row.nested("history")
        if not (isinstance(pairs, list) and all(map(_is_a_pair, pairs))):
            raise row.error("history should be a list of [instruction, output] pairs")
        return [Row({"history": text}, row.place).text("history") for p in pairs for text in p]

    def _turn(self, column: str, values: Mapping[str, Any]) -> tuple[ChatMessage, bool]:
        turn = Row(values, self._row.place)
        speaker = _speaker_key(values) or ""
        role = fold(turn.text(speaker))
        said = _SPEAKERS[speaker]
        if role in _CALLS or any(turn.has(call) and turn.get(call) for call in _CALLS):
            raise turn.error(f"{column} holds a tool call, and lm reads only text")
        message = {"role": _ROLES.get(role, role), "content": _content(turn, said, column)}
        used = [speaker, said]
        for name in filter(str.strip, self._texts(turn, ["name"], used)):
            message["name"] = name
        if message["role"] == "assistant":
            message |= self._reasoning(turn, used)
        self._found.fields.append(fields := Fields(turn, used, self._ignored))
        return message, message["role"] != "assistant" or fields.say_to_learn()

    def _reasoning(self, row: Row, used: list[str]) -> ChatMessage:
        texts = set(filter(str.strip, self._texts(row, REASONING_KEYS, used)))
        if len(texts) > 1:
            raise row.error(f"a reply has different texts in two of {', '.join(REASONING_KEYS)}")
        return {"reasoning_content": texts.pop()} if texts else {}

    def _texts(self, row: Row, names: Collection[str], used: list[str]) -> list[str]:
        """Of those fields that it has, which are entered as `used`."""
        present = [name for name in names if name not in self._ignored and row.has(name)]
        used += present
        return [row.text(name, may_be_empty=True) for name in present]


def _is_a_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2


def _content(turn: Row, key: str, column: str) -> str:
    parts = turn.get(key)
    if not isinstance(parts, list):
        return turn.text(key, may_be_empty=True)
    # as [{"type": "text", "text": "..."}]
    rows = [Row(p if isinstance(p, Mapping) else {"text": p}, turn.place) for p in parts]
    for part in rows:
        kind = part.text("type") if part.has("type") else "text"
        if not (part.has("text") and kind in ("text", "input_text", "output_text")):
            raise turn.error(f"{column} holds a picture or the like, and lm reads only text")
    return "\n".join(part.text("text", may_be_empty=True) for part in rows)


def _speaker_key(message: Any) -> str | None:
    keys = set(map(fold, message)) if isinstance(message, Mapping) else set()
    for speaker, said in _SPEAKERS.items():
        if speaker in keys and not keys.isdisjoint((said, *_CALLS)):
            return speaker
    return None
