"""One sequence's progress, on the host: its tokens, its text, and why it ended."""

import codecs
import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from lm.config.model import ModelConfig
from lm.inference.capacity import Demand
from lm.inference.requests import FinishReason, Generation, GenerationRequest, split_source
from lm.inference.tables import SequencePart, Slots
from lm.tokenizer.base import Tokenizer

STEPS_BEFORE_A_STOP = 1 / 4  # the share of its steps that a request with stop strings tends to take


class SequenceState:
    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer, config: ModelConfig):
        self.source, first = split_source(request.prompt, tokenizer, config)
        if self.source:  # A target must not slide out of step with its source.
            request = replace(request, max_tokens=min(request.max_tokens, config.context))
        self.request = request
        self.context = config.context
        self.window = list(first)  # what the decoder gets to see
        self.slots: Slots = np.arange(0)  # in the KV cache, by position
        self._source_slots = self.slots
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.logprobs: list[float] = []  # of an end token too, if one was drawn
        self.finish_reason: FinishReason | None = None
        self.pauses_at: int | None = None  # a count of tokens, to get more slots
        self._tokenizer = tokenizer
        self._end_ids = tokenizer.end_ids
        starts_text = bool(self.source) or {tokenizer.end_of_text, *tokenizer.prefix} >= set(first)
        self.skips_space = starts_text and tokenizer.adds_space  # if its first token has one
        self._text = TextStream(request.stop, self.skips_space)
        self.slide()

    @property
    def steps_left(self) -> int:
        """Until it ends, pauses, or fills the context."""
        most = self.request.max_tokens
        remaining = min(most, self.pauses_at or most) - len(self.tokens)
        return 0 if self.finish_reason else min(remaining, self.context + 1 - len(self.window))

    def demand(self, rows: int = 1) -> Demand:
        steps = self.steps_left
        expected = STEPS_BEFORE_A_STOP * steps if self.request.stop else steps
        slots = len(self.window) - 1 + rows * steps + len(self.source)
        return Demand(self.window, slots, expected, rows, self.source)

    def start(self, slots: Slots) -> None:
        self.slots, self._source_slots = np.split(slots, [len(slots) - len(self.source)])

    def next_part(self, steps: int) -> SequencePart:
        """Its newest token, with the slots for so many steps."""
        position = len(self.window) - 1
        return SequencePart(
            self.window[-1:], position, self.slots[: position + steps], self._source_slots
        )

    def slide(self) -> None:
        """Keeping half of a full context, not all, means one prefill for each half a context."""
        if len(self.window) > self.context:
            self.window = self.window[-(self.context // 2) :]

    def accept(self, token: int, logprob: float, is_last: bool = False) -> None:
        """`is_last` ends the text after this token, as at the close of a JSON value."""
        self.logprobs.append(logprob)
        if token in self._end_ids:
            self.finish_reason = "end_of_text"
            data = b""
        else:
            self.tokens.append(token)
            self.window.append(token)
            if is_last:
                self.finish_reason = "stop"
            elif len(self.tokens) == self.request.max_tokens:
                self.finish_reason = "length"
            data = self._tokenizer.piece(token)
        self.pieces.append(self._text.push(data, final=self.finish_reason is not None))
        if self._text.stopped:
            self.finish_reason = "stop"

    def fork(self) -> Self:
        other = copy.copy(self)
        for name in ("window", "tokens", "pieces", "logprobs", "_text"):
            setattr(other, name, copy.copy(getattr(self, name)))
        return other

    def result(self) -> Generation:
        assert self.finish_reason is not None
        text = "".join(self.pieces)
        each = self.logprobs[: len(self.tokens)]
        return Generation(text, self.tokens, sum(self.logprobs), self.finish_reason, each)


def seen_tokens(states: Sequence[SequenceState], rows: int, vocab_size: int) -> np.ndarray:
    """For the repetition penalty: whether each row's context has each id."""
    seen = np.zeros((rows, vocab_size), bool)
    for row, state in enumerate(states):
        seen[row, state.window] = True
    return seen


class TextStream:
    def __init__(self, stop: Sequence[str], skips_space: bool = False):
        """`skips_space` is for the start of a text, where some tokenizers put one."""
        self.stopped = False
        self._stop = stop
        self._skips_space = skips_space
        self._bytes = b""  # of an unfinished character
        self._held = ""

    def push(self, data: bytes, final: bool = False) -> str:
        """Takes a token's bytes, and returns the text that is now certain to be in the output."""
        if self._skips_space and data:
            data = data.removeprefix(b" ")
            self._skips_space = False
        data = self._bytes + data
        whole, used = codecs.utf_8_decode(data, "replace", final)
        text = self._held + whole
        self._bytes = data[used:]
        found = [text.find(stop) for stop in self._stop if stop in text]
        if found:
            self.stopped = True
            return text[: min(found)]
        held = 0 if final else max((_overlap(text, stop) for stop in self._stop), default=0)
        self._held = text[len(text) - held :]
        return text[: len(text) - held]


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that begins `stop`."""
    return max((n for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)
