"""One choice of a request: from the scheduler's progress to the text and tokens of its reply."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lm.inference.decoding import Draw
from lm.inference.requests import Progress, RankedToken
from lm.tokenizer.base import Tokenizer

_CONTINUATIONS = tuple(bytes([byte]) for byte in range(0x80, 0xC0))  # of a character in UTF-8


class ShownToken(NamedTuple):
    token: int
    offset: int  # of its first character, in the choice's text
    ranked: RankedToken | None  # None for a prompt's first, which nothing predicts


@dataclass
class Delta:
    """A part of a choice, or the whole of it."""

    text: str = ""
    tokens: list[ShownToken] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None

    @staticmethod
    def joined(parts: Sequence["Delta"]) -> "Delta":
        """The tokens of a stop string are at the end of the text, which leaves them out."""
        text = "".join(part.text for part in parts)
        tokens = [token for part in parts for token in part.tokens]
        within = [token._replace(offset=min(token.offset, len(text))) for token in tokens]
        return Delta(text, within, parts[-1].finish_reason)


class Echo(NamedTuple):
    """A prompt that is given back before the answer."""

    text: str
    ids: tuple[int, ...]  # They may spell more before the text, such as a start token.
    is_all: bool  # No new token is wanted. The scheduler draws one all the same.


class ReplyChoice:
    """`trim` takes from an answer's start what `lm sample` would not print."""

    def __init__(
        self,
        job: Draw,
        tokenizer: Tokenizer,
        trim: Callable[[str], str] | None,
        echo: Echo | None,
    ):
        self.job = job
        self.drawn = 0  # tokens, with an end token
        self._tokenizer = tokenizer
        self._trim = None if echo else trim
        self._echo = echo
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = len(echo.text) - len(tokenizer.decode(echo.ids)) if echo else 0

    def advance(self, progress: Progress) -> Delta:
        """`progress` is that of one step, which draws one token."""
        delta = Delta()
        if echo := self._echo:
            self._echo = None
            delta.text = echo.text
            ranks = [None, *progress.ranked_prompt]
            delta.tokens = list(map(self._shown, echo.ids, ranks))
            if echo.is_all:
                delta.finish_reason = "length"
                return delta

        self.drawn += 1
        if self.drawn == 1 and self.job.state.skips_space and progress.ranked:
            self._offset -= self._tokenizer.piece(progress.ranked[0].token).startswith(b" ")
        text = self._trim(progress.text) if self._trim else progress.text
        if text:
            self._trim = None
        self._offset -= len(progress.text) - len(text)
        delta.text += text
        delta.tokens += [self._shown(ranked.token, ranked) for ranked in progress.ranked]
        if progress.answer:
            delta.finish_reason = "length" if progress.answer.finish_reason == "length" else "stop"
        return delta

    def _shown(self, token: int, ranked: RankedToken | None) -> ShownToken:
        piece = self._tokenizer.piece(token)
        if not piece.startswith(_CONTINUATIONS):  # An unfinished character before it stays so.
            self._offset += len(self._decoder.decode(b"", final=True))
        shown = ShownToken(token, max(0, self._offset), ranked)
        self._offset += len(self._decoder.decode(piece))
        return shown
