"""An example as token ids, each marked as the start, part of a prompt, or part of an answer.

A fourth mark is for a second text: the other one of a classifier's pair, or another answer to the
same prompt. A labelled text has an answer of one id, which is its label's number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from lm.data.store.tokens import MARK_KINDS, Tokens

PROMPT, ANSWER, START, SECOND = range(MARK_KINDS)  # The start is a prompt's first token.
Counts = Int[np.ndarray, " *records"]  # of one record, or of each of many


class RecordSizes(NamedTuple):
    """In tokens, by their marks."""

    prompt: Counts
    answer: Counts
    second: Counts

    @property
    def total(self) -> Counts:
        return np.asarray(self.prompt + self.answer + self.second)


class TokenRecord(NamedTuple):
    tokens: Int[np.ndarray, " tokens"]
    marks: UInt8[np.ndarray, " tokens"]

    @staticmethod
    def of(tokens: Sequence[int], marks: Sequence[int]) -> "TokenRecord":
        """The first mark becomes the start."""
        return TokenRecord(np.array(tokens, np.int32), np.array([START, *marks[1:]], np.uint8))

    @property
    def sizes(self) -> RecordSizes:
        counts = np.bincount(self.marks, minlength=MARK_KINDS)
        return RecordSizes(counts[START] + counts[PROMPT], counts[ANSWER], counts[SECOND])

    def answers(self) -> list[tuple[int, int]]:
        """Where each starts and ends. A conversation has several."""
        edges = np.flatnonzero(np.diff(self.marks == ANSWER, append=False)) + 1
        return [(start, end) for start, end in edges.reshape(-1, 2).tolist()]

    def labelled(self, is_pair: bool) -> tuple[list[Int[np.ndarray, " _"]], int]:
        """Its one text or its two, and the number of their label."""
        wanted = (PROMPT, SECOND) if is_pair else (PROMPT,)
        return [self.tokens[self.marks == mark] for mark in wanted], int(self.tokens[-1])


class Records:
    """The examples in a store's split. Only their places are in memory, never their tokens."""

    def __init__(self, tokens: Tokens, marks: Tokens):
        self._tokens = tokens
        self._marks = marks
        self._starts, self.record_sizes = _scan(marks)
        self.counts = np.diff(self._starts)

    def record(self, number: int) -> TokenRecord:
        start, end = self._starts[number : number + 2].tolist()
        return TokenRecord(self._tokens.read(start, end), self._marks.read(start, end))

    def last_tokens(self) -> Int[np.ndarray, " records"]:
        places = self._starts[1:] - 1
        found = [np.zeros(0, np.int64)]
        offset = 0
        for block in self._tokens.blocks():
            first, last = np.searchsorted(places, [offset, offset + len(block)])
            found.append(block[places[first:last] - offset])
            offset += len(block)
        return np.concatenate(found)


def _scan(marks: Tokens) -> tuple[Int[np.ndarray, " edges"], RecordSizes]:
    """Where each record starts, and then where the last one ends; and the records' sizes."""
    # For each start: how many tokens, tokens of answers, and tokens of second texts come before it.
    before_each = []
    so_far = np.zeros(3, np.int64)
    for block in marks.blocks():
        starts, answers, seconds = (np.flatnonzero(block == m) for m in (START, ANSWER, SECOND))
        within = [starts, np.searchsorted(answers, starts), np.searchsorted(seconds, starts)]
        before_each.append(so_far + np.column_stack(within))
        so_far = so_far + np.array([len(block), len(answers), len(seconds)])
    edges = np.vstack([*before_each, so_far])
    total, answer, second = np.diff(edges, axis=0).T
    return edges[:, 0].copy(), RecordSizes(total - answer - second, answer, second)
