"""An example as token ids, each marked as the start, part of a prompt, or part of an answer.

A labelled text is a prompt, perhaps a second text, and an answer of one id: its label's number.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from lm.data.store.tokens import MARK_KINDS, Tokens
from lm.errors import UserError
from lm.ingest.readers.rows import BrokenRow
from lm.ingest.readers.templates import Template
from lm.ingest.sources.examples import Example
from lm.tokenizer.base import Ids, Tokenizer
from lm.tokenizer.replies import encode_replies

PROMPT, ANSWER, START, SECOND = range(MARK_KINDS)  # The start is a prompt's first token.
Counts = Int[np.ndarray, " records"] | int


class TokenRecord(NamedTuple):
    tokens: Int[np.ndarray, " tokens"]
    marks: UInt8[np.ndarray, " tokens"]

    def places(self, two_sided: bool) -> int:
        return int(places_taken(len(self.tokens), int((self.marks == ANSWER).sum()), two_sided))

    def answers(self) -> list[tuple[int, int]]:
        """Where each starts and ends. A conversation has several."""
        edges = np.flatnonzero(np.diff(self.marks == ANSWER, append=False)) + 1
        return [(start, end) for start, end in edges.reshape(-1, 2).tolist()]

    def labelled(self, is_pair: bool) -> tuple[list[Int[np.ndarray, " _"]], int]:
        texts = [self.tokens[self.marks == mark] for mark in (PROMPT, SECOND)[: 1 + is_pair]]
        return texts, int(self.tokens[-1])


class Records:
    """The examples in a store's split. Only their places are in memory, never their tokens."""

    def __init__(self, tokens: Tokens, marks: Tokens):
        self._tokens, self._marks = tokens, marks
        starts, answers, offset, answered = [], [], 0, 0
        for block in marks.blocks():
            here, so_far = np.flatnonzero(block == START), np.cumsum(block == ANSWER)
            starts.append(offset + here)
            answers.append(answered + so_far[here])
            offset, answered = offset + len(block), answered + int(so_far[-1])
        self._starts = np.concatenate([*starts, [offset]])
        self.counts = np.diff(self._starts)
        self.answer_counts = np.diff(np.concatenate([*answers, [answered]]))

    def record(self, number: int) -> TokenRecord:
        start, end = self._starts[number : number + 2].tolist()
        return TokenRecord(self._tokens.read(start, end), self._marks.read(start, end))

    def last_tokens(self) -> Int[np.ndarray, " records"]:
        places, found, offset = self._starts[1:] - 1, [np.zeros(0, np.int64)], 0
        for block in self._tokens.blocks():
            first, last = np.searchsorted(places, [offset, offset + len(block)])
            found.append(block[places[first:last] - offset])
            offset += len(block)
        return np.concatenate(found)


def places_taken(tokens: Counts, scored: Counts, two_sided: bool) -> Counts:
    """The places that records take in a row. The last token takes none, since it is only a target.

    An encoder and a decoder each have a row, and the longer side decides. Both have the end token.
    """
    return np.maximum(tokens - scored + 1, scored) if two_sided else tokens - 1


def split_prompt(prompt: str, tokenizer: Tokenizer) -> tuple[str, str]:
    """A BPE's tokens carry the space before a word, so a prompt's last spaces join its answer."""
    kept = prompt.rstrip(" ") if tokenizer.joins_spaces else prompt
    return kept, prompt[len(kept) :]


def encode_input(
    text: str, template: Template, tokenizer: Tokenizer, for_encoder: bool
) -> tuple[int, ...]:
    """A user's text, put as a run's prompts were."""
    prompt, _ = split_prompt(template.prompt_for(text, strip=for_encoder), tokenizer)
    return tokenizer.encode_prompt(prompt)


def encode(example: Example, tokenizer: Tokenizer, for_encoder: bool) -> Iterator[TokenRecord]:
    """The prompt is tokenized alone, as when sampling, and the end token closes the answer."""
    try:
        if example.messages:
            yield from _conversation(example, tokenizer)
            return
        prompt, spaces = split_prompt(example.prompt, tokenizer)
        ids = tokenizer.encode_prompt(prompt)
        before = "" if for_encoder else prompt  # A translation is a text of its own.
        for answer in example.answers:
            reply = [*tokenizer.encode_after(before, spaces + answer), tokenizer.eos]
            yield _record([*ids, *reply], [PROMPT] * len(ids) + [ANSWER] * len(reply))
    except UserError as error:
        raise BrokenRow(f"{example.place}: {error}") from None


def labelled_record(texts: Sequence[Ids], label: int, tokenizer: Tokenizer) -> TokenRecord:
    """It has none of the special tokens that go around the texts, since those differ by model."""
    tokens, marks = [tokenizer.end_of_text], [START]
    for text, mark in zip(texts, (PROMPT, SECOND), strict=False):
        tokens += map(int, text)
        marks += [mark] * (len(tokens) - len(marks))
    return _record([*tokens, label], [*marks, ANSWER])


def _conversation(example: Example, tokenizer: Tokenizer) -> Iterator[TokenRecord]:
    """One record, unless the template rewrites earlier turns, as some do with reasoning."""
    tokens: list[int] = []
    marks: list[int] = []
    for prompt, reply in encode_replies(tokenizer, example.messages, example.learned):
        if prompt[: len(tokens)] != tokens:
            yield _record(tokens, marks)
            marks = []
        marks += [PROMPT] * (len(prompt) - len(marks)) + [ANSWER] * len(reply)
        tokens = prompt + reply
    yield _record(tokens, marks)


def _record(tokens: Sequence[int], marks: Sequence[int]) -> TokenRecord:
    return TokenRecord(np.array(tokens, np.int32), np.array([START, *marks[1:]], np.uint8))
