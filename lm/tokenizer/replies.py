"""What a chat model must learn to write after the prompt that sampling gives it.

That is usually what the template adds to the prompt when it is given the reply too. But a template
may open a reply in one way and write a finished one in another, or drop the reply's reasoning. The
reply is then put together from its own text and the template's ending.
"""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime

from lm.errors import UserError, log
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.chat import END_THINK, THINK, Chat, Turn, stand_in, with_reasoning

_PLAIN_TEMPLATE = (
    "{{ START }}{% for message in messages %}{{ message['role'] | capitalize }}: "
    "{% if message['reasoning_content'] %}"
    "{{ '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message['content'] }}{{ END if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_TODAY = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_FIXED_DAY = datetime(2024, 7, 26)
_SPELLED_REASONING = re.compile(rf"\s*(?:{THINK})?\s*(.*?)\s*{END_THINK}\s*(.*)", re.DOTALL)
_QUESTION, _ANSWER = stand_in(0), stand_in(1)


def with_chat_template(tokenizer: Tokenizer) -> Tokenizer:
    """Ready to be tuned on conversations: it has a template, and it stops where a turn ends.

    A base model may lack the first, or have a template whose end of turn is none of its end ids.
    """
    if tokenizer.chat_template is None:
        log.info("Note: the model has no chat template, so turns start with User: and Assistant:.")
        ids = {"START": tokenizer.prefix, "END": [tokenizer.eos]}
        template = re.sub(
            "START|END", lambda name: json.dumps(tokenizer.decode(ids[name[0]])), _PLAIN_TEMPLATE
        )
        return tokenizer.with_metadata(chat_template=template)
    tokenizer = tokenizer.with_metadata(chat_template=_with_one_date(tokenizer.chat_template))

    reply = with_reasoning({"role": "assistant", "content": _ANSWER}, "Yes")
    chat = Chat(tokenizer, [{"role": "user", "content": _QUESTION}, reply])
    before, _, after = chat.render(chat.turns, False).rpartition(_ANSWER)
    special = set(tokenizer.added_tokens.values()) - tokenizer.metadata.not_special
    closing = [token for token in chat.encode(after) if token in special]
    if not closing or not tokenizer.end_ids.isdisjoint(closing):
        return tokenizer
    within = chat.encode(before.partition("Yes")[2])  # Such a token ends the reasoning too.
    end = next((token for token in closing if token not in within), closing[0])
    return tokenizer.ending_also_at([tokenizer.eos, end])


def _with_one_date(template: str) -> str:
    """A run's tokens must be the same on any day, and its prompts must stay those it learned."""
    template = _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), template)
    if re.search(r"\bstrftime_now\s*\(", template):
        raise UserError(
            "The model's chat template prints the date in a way that lm cannot fix to one day. "
            "Write a date in place of its call of strftime_now."
        )
    return template


def encode_replies(
    tokenizer: Tokenizer, messages: Sequence[Turn], learned: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """For each of the `learned` turns: the prompt that sampling would give it, and its reply.

    A reply ends with its end token. What the template writes after that opens the next prompt.
    """
    chat = Chat(tokenizer, messages)
    chat.check_roles_are_known()
    for n in learned:
        chat.check_nothing_is_lost(n)
        reply = _Reply(chat, n)
        text = reply.text()
        ids = chat.encode(text, reply.prompt)
        end = next((place for place, token in enumerate(ids) if token in tokenizer.end_ids), None)
        if end is None:
            # Llama 2's older tokenizer takes its end token for text, unless a space comes first.
            closing = reply.ending.partition(tokenizer.decode([tokenizer.eos]))[0]
            words = chat.encode(text.removesuffix(reply.ending) + closing, reply.prompt)
            yield chat.encode(reply.prompt), [*words, tokenizer.eos]
        elif len(ids) - end <= len(chat.encode(reply.ending, _ANSWER)):
            yield chat.encode(reply.prompt), ids[: end + 1]
        else:
            raise UserError(
                f"Turn {n + 1} holds {tokenizer.decode([ids[end]])!r}, at which the model stops, "
                "so the rest of it could never be sampled."
            )


class _Reply:
    def __init__(self, chat: Chat, number: int):
        self._chat = chat
        self._number = number
        self._history = chat.turns[:number]
        self._turn = chat.turns[number]
        self.prompt = chat.render(self._history, True)
        # A prompt may open the reasoning, or close it so that the model answers at once.
        self._opens_reasoning = self.prompt.rstrip().endswith(THINK)
        self._closes_reasoning = self.prompt.rstrip().endswith(END_THINK)

        self._bare_turn = {"role": "assistant", "content": _ANSWER}
        whole = chat.render([*self._history, self._bare_turn], False)
        self._before_answer, found, self.ending = whole.rpartition(_ANSWER)
        if not found:
            raise UserError("The model's chat template leaves out the assistant's turns.")

    def text(self) -> str:
        turn = self._turn
        content = str(turn["content"])
        reasoning = str(turn.get("reasoning_content", "")).strip()
        answer = content.strip()
        forms = [turn]
        may_spell_it = not reasoning and END_THINK in content
        spelled = _SPELLED_REASONING.fullmatch(content) if may_spell_it else None
        if spelled:
            reasoning = spelled[1]
            answer = spelled[2].strip()
            forms.append(with_reasoning({**turn, "content": answer}, reasoning))
        for form in forms:
            text = self._added_to_prompt(form)
            if text is not None and self._is_whole(text, reasoning, answer, bool(spelled)):
                return text

        if self._opens_reasoning:
            # The template's own way to close an empty block, if it has one.
            own = re.search(rf"\s*{END_THINK}\s*\Z", self._before_answer)
            closing = own[0] if own and not reasoning else f"\n{END_THINK}\n\n"
            return reasoning + closing + answer + self.ending
        if reasoning and (self._closes_reasoning or not spelled):
            raise self._no_place_for_reasoning()
        opening = (self._added_to_prompt(self._bare_turn) or "").rpartition(_ANSWER)[0]
        if self._closes_reasoning:
            return opening + answer + self.ending
        return ("" if THINK in opening else opening) + content + self.ending

    def _added_to_prompt(self, turn: Turn) -> str | None:
        """None if the template does not write this turn as the prompt opens it."""
        whole = self._chat.render([*self._history, turn], False)
        if whole.startswith(self.prompt):
            return whole.removeprefix(self.prompt)
        # It may have rewritten earlier turns, so only what follows the last of them is compared.
        history = [*self._history[:-1], {**self._history[-1], "content": _QUESTION}]
        opening = self._chat.render(history, True).rpartition(_QUESTION)[2]
        written = self._chat.render([*history, turn], False).rpartition(_QUESTION)[2]
        if self.prompt.endswith(opening) and written.startswith(opening):
            return written.removeprefix(opening)
        return None

    def _is_whole(self, text: str, reasoning: str, answer: str, is_spelled: bool) -> bool:
        """Whether it has all that the turn says, in one block of reasoning that it closes."""
        if reasoning or is_spelled:
            start = text.find(reasoning)
            if start < 0 or answer not in text[start + len(reasoning) :]:
                return False
            has_a_block = self._opens_reasoning or self._closes_reasoning
            if text.count(THINK) > (reasoning + answer).count(THINK) + (0 if has_a_block else 1):
                return False
            if self._closes_reasoning and reasoning:
                return False
        return END_THINK in text or not self._opens_reasoning

    def _no_place_for_reasoning(self) -> UserError:
        problem = f"Turn {self._number + 1} has reasoning, and the model's chat template"
        if self._closes_reasoning:
            return UserError(
                f"{problem} asks for replies without any. Take it out, or tune a model that "
                "reasons."
            )
        return UserError(
            f"{problem} has no place for it. To teach it, start the reply with it, between {THINK} "
            f"and {END_THINK}. To leave it out, name its field in --ignore-columns."
        )
