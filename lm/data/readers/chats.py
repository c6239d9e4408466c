"""The conversation in a row: `messages`, ShareGPT's, Alpaca's, or a prompt's completion."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, NotRequired, TypedDict

from lm.data.readers.rows import Row, fold

COLUMNS = ("messages", "conversations", "conversation", "instruction", "prompt")
_SPEAKERS = {"role": "content", "from": "value"}  # and the key of what each says
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant")}


class Message(TypedDict):
    role: str
    content: str
    weight: NotRequired[str]  # "0" for a turn that is not to be learned


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_speaker_key, value))


def chat_columns(row: Row) -> tuple[str, ...]:
    """Those that hold its conversation, if it has one."""
    for column in COLUMNS[:3]:
        if row.has(column) and is_conversation(row.nested(column)):
            return (column,)
    if row.has("instruction") and row.has("output"):
        return "instruction", "output"
    return ("prompt", "completion") if row.has("prompt") and row.has("completion") else ()


def conversation(row: Row, columns: tuple[str, ...]) -> list[Message]:
    """`columns` is one list of messages, or what the user says and then the assistant."""
    messages: list[Message] = []
    if columns[0] == "instruction" and row.has("history") and row.nested("history"):
        for role, text in zip(cycle(("user", "assistant")), _history(row)):
            messages.append({"role": role, "content": text})
    for column, role in zip(columns, ("user", "assistant"), strict=False):
        if is_conversation(value := row.nested(column)):
            messages += [_message(row, column, message) for message in value]
        elif len(columns) == 1:
            if value:
                raise row.error(f"{column} should be a list of messages, each with a role and text")
        else:
            extra = filter(row.has, ("input", "context") if column == "instruction" else ())
            texts = [row.text(name, may_be_empty=True) for name in (column, *extra)]
            messages.append({"role": role, "content": "\n\n".join(filter(str.strip, texts))})
    for column in ("system", "system_prompt"):
        if row.has(column) and messages and messages[0]["role"] != "system":
            text = row.text(column, may_be_empty=True)
            messages[:0] = [{"role": "system", "content": text}] if text.strip() else []
    return messages


def transcript(messages: list[Message]) -> str:
    said = (message for message in messages if message["content"].strip())
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in said)


def _history(row: Row) -> list[str]:
    turns = row.nested("history")
    if not (isinstance(turns, list) and all(isinstance(t, list) and len(t) == 2 for t in turns)):
        raise row.error("history should be a list of [instruction, output] pairs")
    return [Row({"history": text}, row.place).text("history") for turn in turns for text in turn]


def _speaker_key(message: Any) -> str | None:
    keys = set(map(fold, message)) if isinstance(message, Mapping) else set()
    return next(
        (key for key, said in _SPEAKERS.items() if key in keys and {said, "tool_calls"} & keys),
        None,
    )


def _message(row: Row, column: str, values: Mapping[str, Any]) -> Message:
    message, key = Row(values, row.place), _speaker_key(values) or ""
    role, said = fold(message.text(key)), _SPEAKERS[key]
    if any(message.has(call) and message.get(call) for call in ("tool_calls", "function_call")):
        raise row.error(f"{column} holds a tool call, and lm reads only text")
    parts = message.get(said)
    if isinstance(parts, list):  # as [{"type": "text", "text": "..."}]
        rows = [
            Row(part if isinstance(part, Mapping) else {"text": part}, row.place) for part in parts
        ]
        if not all(part.has("text") for part in rows):
            raise row.error(f"{column} holds a picture or the like, and lm reads only text")
        text = "\n".join(part.text("text", may_be_empty=True) for part in rows)
    else:
        text = message.text(said, may_be_empty=True)
    found: Message = {"role": _ROLES.get(role, role), "content": text}
    if message.has("weight") and message.text("weight") in ("0", "0.0", "false"):
        found["weight"] = "0"
    return found
