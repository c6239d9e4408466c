"""Answers as OpenAI's JSON: whole, or as the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from lm.serving.choices import Delta, ShownToken
from lm.tokenizer.base import Tokenizer
from lm.upgrades import Json


class ReplyFormat(ABC):
    """For one request. With `alternatives`, even 0, each token has its log-probability."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, tokenizer: Tokenizer, alternatives: int | None):
        self._tokenizer = tokenizer
        self._alternatives = alternatives
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._header = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, choices: Sequence[Delta], usage: Json) -> Json:
        listed = [self._choice(n, each, self._whole_text(each)) for n, each in enumerate(choices)]
        return {**self._header, "object": self.whole_object, "choices": listed, "usage": usage}

    def chunk(self, index: int, delta: Delta, is_first: bool) -> Json:
        choice = self._choice(index, delta, self._chunk_text(delta, is_first))
        return {**self._header, "object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self, usage: Json) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": [], "usage": usage}

    def _choice(self, index: int, delta: Delta, text: Json) -> Json:
        logprobs = None if self._alternatives is None else self._logprobs(delta.tokens)
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _spelling(self, token: int) -> str:
        """A token that is a part of a character is spelled as OpenAI does."""
        piece = self._tokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    @abstractmethod
    def _whole_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ShownToken]) -> Json: ...


class CompletionFormat(ReplyFormat):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _chunk_text(self, delta: Delta, is_first: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, tokens: Sequence[ShownToken]) -> Json:
        """An end token has its entry too, which lm-evaluation-harness counts on."""
        return {
            "tokens": [self._spelling(each.token) for each in tokens],
            "text_offset": [each.offset for each in tokens],
            "token_logprobs": [each.ranked.logprob if each.ranked else None for each in tokens],
            "top_logprobs": list(map(self._likeliest, tokens)),
        }

    def _likeliest(self, shown: ShownToken) -> dict[str, float] | None:
        """With the token itself. Where two ids have one spelling, the likelier stands for both."""
        if shown.ranked is None:
            return None
        found: dict[str, float] = {}
        own = shown.token, shown.ranked.logprob
        for token, logprob in [*shown.ranked.best[: self._alternatives], own]:
            found.setdefault(self._spelling(token), logprob)
        return found


class ChatFormat(ReplyFormat):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _whole_text(self, delta: Delta) -> Json:
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None}}

    def _chunk_text(self, delta: Delta, is_first: bool) -> Json:
        role = {"role": "assistant"} if is_first else {}
        return {"delta": {**role, "content": delta.text}}

    def _logprobs(self, tokens: Sequence[ShownToken]) -> Json:
        """The tokens of the reply's text, and so not its end token."""
        ends = self._tokenizer.end_ids
        content = []
        for ranked in (each.ranked for each in tokens if each.ranked and each.token not in ends):
            best = [self._entry(*each) for each in ranked.best[: self._alternatives]]
            content.append({**self._entry(ranked.token, ranked.logprob), "top_logprobs": best})
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._tokenizer.piece(token)
        return {"token": self._spelling(token), "logprob": logprob, "bytes": list(piece)}
