"""A conversation as ids, through the model's own chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from lm.errors import UserError
from lm.tokenizer import sandbox
from lm.tokenizer.base import Tokenizer

Turn = Mapping[str, Any]  # a role, its content, and perhaps its reasoning

ROLES = ("system", "developer", "user", "assistant", "tool")
THINK, END_THINK = "<think>", "</think>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PRIVATE_USE = range(0xF0000, 0x110000)  # Unicode gives these characters no meaning.
_TOKENS_PER_TURN = 4  # about how many tokens a template adds to a message


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Turn], add_generation_prompt: bool = True
) -> list[int]:
    """As Transformers' `apply_chat_template`, except that a special token in a message stays text.

    The template writes the start token if the model wants one, so no prefix is added.
    """
    chat = Chat(tokenizer, messages)
    chat.check_nothing_is_lost(len(messages), add_generation_prompt)
    return chat.encode(chat.render(chat.turns, add_generation_prompt))


class Chat:
    """Messages as a template takes them. Training and sampling both go through this."""

    def __init__(self, tokenizer: Tokenizer, messages: Sequence[Turn]):
        if tokenizer.chat_template is None:
            raise UserError(
                "This model has no chat template, so it cannot hold a conversation. Give it a "
                "plain prompt, or teach it to chat with `lm train --init MODEL --data CHATS`."
            )
        plain = _plain_data(messages)
        self._tokenizer = tokenizer
        self._template = tokenizer.chat_template
        named = tokenizer.metadata.named
        self._names = tuple((name, tokenizer.decode([i])) for name, i in named.items())

        # A character that nothing else holds goes before each special token that a message spells.
        used = set(self._template).union(*(str(v) for turn in plain for v in turn.values()))
        self._mark = unused_mark(used)
        words = tokenizer.metadata.not_special
        self._special = [text for text, i in tokenizer.added_tokens.items() if i not in words]
        self.turns = [self._for_the_template(turn) for turn in plain]

    def render(self, turns: Sequence[Turn], add_generation_prompt: bool) -> str:
        text = _render(self._template, self._names, turns, add_generation_prompt)
        return text.replace(json.dumps(self._mark)[1:-1], self._mark)  # `tojson` may escape it.

    def encode(self, text: str, before: str = "") -> list[int]:
        return self._tokenizer.encode_marked(text, self._mark, before)

    def check_nothing_is_lost(self, length: int, add_generation_prompt: bool = True) -> None:
        """Many templates pass over a role that they do not know, or a second system turn."""
        turns = self.turns[:length]
        roles = tuple(turn["role"] for turn in turns)
        for n in _passed_over(self._template, self._names, roles, add_generation_prompt):
            if turns[n]["content"].strip():
                raise UserError(
                    f"The model's chat template would leave out turn {n + 1}, whose role is "
                    f"{roles[n]!r:.40}. Give it another role, or join it to the next turn."
                )

    def check_roles_are_known(self) -> None:
        """For training, where an unknown role may be the assistant's under another name."""
        for n, turn in enumerate(self.turns, start=1):
            role = turn["role"]
            is_named = f"'{role}'" in self._template or f'"{role}"' in self._template
            if role not in ROLES and not is_named:
                raise UserError(
                    f"Turn {n} has the role {role!r:.40}. Give it one of {', '.join(ROLES)}."
                )

    def _for_the_template(self, turn: Turn) -> Turn:
        role = turn["role"]
        if role == "developer" and "developer" not in self._template:
            role = "system"  # OpenAI's newer name for it
        # A reply may spell its own reasoning, and the model must write those tags as tokens.
        own = (THINK, END_THINK) if role == "assistant" else ()
        special = "|".join(re.escape(text) for text in self._special if text not in own)
        marked = {
            key: re.sub(f"(?={special})", self._mark, value) if isinstance(value, str) else value
            for key, value in turn.items()
        }
        reasoning = next((marked[key] for key in REASONING_KEYS if key in marked), None)
        if role != turn["role"]:
            marked["role"] = role
        return marked if reasoning is None else with_reasoning(marked, reasoning)


def unused_mark(used: set[str]) -> str:
    """For `Tokenizer.encode_marked`."""
    for mark in map(chr, _PRIVATE_USE):
        if mark not in used:
            return mark
    raise UserError("The text has every character of Unicode's private planes, and lm needs one.")


def with_reasoning(turn: Turn, reasoning: str) -> Turn:
    """Under both of the names that templates read, as Transformers gives it."""
    return {"thinking": reasoning, **turn, "reasoning_content": reasoning}


def stand_in(number: int) -> str:
    """A text that shows where a template puts a turn, whatever it does to spaces or letter case."""
    return f"70613{number:06}31607"


def cut_points(tokenizer: Tokenizer, messages: Sequence[Turn], spacing: int) -> list[int]:
    """The user's turns at which a long conversation may start: one every `spacing` tokens or so.

    Each cut spoils the KV cache, so these stay where they are as the conversation grows.
    """
    lengths = (
        len(tokenizer.encode_ordinary(message["content"])) + _TOKENS_PER_TURN
        for message in messages
    )
    stretch = [before // max(1, spacing) for before in accumulate(lengths, initial=0)]
    turns = [n for n, message in enumerate(messages) if message["role"] == "user"]
    return [b for a, b in pairwise(turns) if stretch[b] > stretch[a] or b == turns[-1]]


def _plain_data(messages: Sequence[Turn]) -> list[dict[str, Any]]:
    """A copy that holds no object of the caller's, whose methods a template could call."""
    if not messages or not all(map(_is_message, messages)):
        raise UserError(
            'A conversation is a list of one or more {"role": ..., "content": ...}, in which '
            "both are strings."
        )
    given = [{key: value for key, value in m.items() if value is not None} for m in messages]
    try:
        return list(json.loads(json.dumps(given)))
    except (TypeError, ValueError) as error:
        raise UserError(f"A message may hold only what JSON can: {error}.") from None


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


_Names = tuple[tuple[str, str], ...]  # such as eos_token, with its spelling


def _render(
    template: str, names: _Names, turns: Sequence[Turn], add_generation_prompt: bool
) -> str:
    given = {"messages": list(turns), "add_generation_prompt": add_generation_prompt}
    return sandbox.render(template, {**given, "tools": None, "documents": None, **dict(names)})


@lru_cache(maxsize=256)
def _passed_over(
    template: str, names: _Names, roles: tuple[str, ...], add_generation_prompt: bool
) -> list[int]:
    turns = [{"role": role, "content": stand_in(n)} for n, role in enumerate(roles)]
    text = _render(template, names, turns, add_generation_prompt)
    return [n for n in range(len(roles)) if stand_in(n) not in text]
