"""Which held-out passages are training text too, judged by the copies of their shingles."""

from collections.abc import Collection
from typing import ClassVar, Literal

import numpy as np
from jaxtyping import Float

from lm.data.leaks import ranges
from lm.data.leaks.keys import holds_conversations
from lm.data.leaks.ranges import Offsets, Ranges
from lm.data.leaks.shingles import FEWEST_SHINGLES, PASSAGE, PHRASE, ShingleFlags, ShingleIndex
from lm.data.leaks.stream import TokenStream
from lm.data.store.schema import Contents
from lm.data.token_records import ANSWER, SECOND

ExamplePart = Literal["prompt", "answer"]
TokenCounts = Float[np.ndarray, " passages"]

# What stands in more places than half of the training passages, within these bounds, is a template.
FEWEST_COPIES = 5
MOST_COPIES = 20
# However many copies there are, a document is one of them if training has this much of it.
MOST_OF_A_LONG_ONE = 0.7
MOST_OF_A_SHORT_ONE = 0.9
HEADER = 64  # letters that a copy may have to itself
MOST_VERSIONS = 100  # that a short document is taken to have, and no more than a fifth of all


class PassageIndex:
    """Of documents, which are judged a passage at a time."""

    fewest_copies: ClassVar[int] = FEWEST_COPIES

    def __init__(
        self, held_out: TokenStream, shingles: ShingleIndex, enough: Collection[ExamplePart]
    ):
        """`enough` has the parts of an example that, if long, make it a twin by themselves."""
        self._held_out = held_out
        self._shingles = shingles
        self._passages, self._text_of = self._divide(held_out.texts)
        self._passage_of = np.searchsorted(self._passages[:, 1], shingles.starts, "right")

    def add(self, training: TokenStream) -> None:
        self._shingles.add(training)

    def seen(self, with_templates: bool = True) -> Ranges:
        """The held-out passages that are, for the most part, training text too."""
        copies = self._shingles.copies
        is_template = self._is_template()
        whole = self._covered(copies >= 0)
        own = self._covered(~is_template)
        copied = self._covered((copies > 0) & ~is_template)
        is_seen = self._verdicts(is_copied=(copied > own / 2) & (copied > whole / 4))
        # A copy seldom ends just where a passage does.
        continues = self._text_of[1:] == self._text_of[:-1]
        is_beside = np.append(False, is_seen[:-1] & continues)
        is_beside |= np.append(is_seen[1:] & continues, False)
        is_seen |= is_beside & (copied > whole / 10)
        if with_templates:
            is_seen |= self._is_nearly_all_seen()
        return ranges.union(self._passages[is_seen])

    def copies_of(self, held: Ranges) -> Float[np.ndarray, " ranges"]:
        """About how many times the training text has each of these ranges."""
        totals = np.append(0, np.cumsum(self._shingles.copies))
        first, last = np.searchsorted(self._shingles.starts, held).T
        return np.asarray((totals[last] - totals[first]) / np.maximum(1, last - first))

    def twins_in(self, training: TokenStream, held: Ranges) -> Ranges:
        """The parts of a training stream that repeat those held-out tokens."""
        is_inside = ranges.contain(held, (self._shingles.starts + self._shingles.stops) // 2)
        is_sought = self._is_telling() & is_inside
        return training.movable(self._shingles.find(training, is_sought, self._counts_in_a_line()))

    def _verdicts(self, is_copied: ShingleFlags) -> ShingleFlags:
        """Which passages are seen, given which are copied for the most part."""
        return is_copied

    def _is_telling(self) -> ShingleFlags:
        """For each held-out shingle, whether a copy of it shows a twin."""
        return np.asarray(~self._is_template() | self._is_nearly_all_seen()[self._passage_of])

    def _counts_in_a_line(self) -> ShingleFlags:
        """A short line may be a phrase that an unrelated text shares, unless most lines are so."""
        in_lines = self._covered(self._shingles.has_lone_line)
        is_scattered = in_lines > self._covered(self._shingles.copies >= 0) / 3
        return np.asarray(is_scattered[self._passage_of])

    def _divide(self, texts: Ranges) -> tuple[Ranges, Offsets]:
        """The passages, and the text that each is from."""
        lengths = texts[:, 1] - texts[:, 0]
        size = max(PASSAGE, FEWEST_SHINGLES * self._shingles.stride)
        counts = np.maximum(1, lengths * self._shingles.letters_a_token // size).astype(np.int64)
        text_of = np.repeat(np.arange(len(texts)), counts)
        nth = np.arange(len(text_of)) - (np.cumsum(counts) - counts)[text_of]
        starts = texts[text_of, 0] + nth * lengths[text_of] // counts[text_of]
        return np.column_stack([starts, np.append(starts[1:], len(self._held_out))]), text_of

    def _is_template(self) -> ShingleFlags:
        """For each held-out shingle."""
        many = np.clip(self._shingles.training_passages / 2, self.fewest_copies, MOST_COPIES)
        return np.asarray(self._shingles.copies > many)

    def _is_nearly_all_seen(self) -> ShingleFlags:
        """For each passage, by its whole document, which may have so many copies as a template."""
        copies = self._shingles.copies
        count = len(self._held_out.texts)
        found, whole = self._covered(copies > 0), self._covered(copies >= 0)
        shared, size = np.bincount(self._text_of, found), np.bincount(self._text_of, whole)
        text = self._text_of[self._passage_of]
        shingles, missing = np.bincount(text, None, count), np.bincount(text, copies == 0, count)

        is_long_copy = (np.bincount(self._text_of) > 1) & (shared > MOST_OF_A_LONG_ONE * size)
        # Each edit spoils many shingles, so these two tell a copy from a form with other entries.
        is_copy = missing < (1 - MOST_OF_A_SHORT_ONE) * shingles
        is_dated = (missing * self._shingles.stride <= HEADER) & (
            shared * self._shingles.letters_a_token > PHRASE
        )
        most = min(MOST_VERSIONS, self._shingles.training_passages / 5)
        has_few = np.bincount(text, copies, count) <= most * shingles
        is_edited = has_few & (shared > MOST_OF_A_SHORT_ONE * size)
        is_seen = is_long_copy | is_copy | is_dated | is_edited
        return np.asarray(is_seen[self._text_of] & (found > whole / 10))

    def _covered(self, is_counted: ShingleFlags) -> TokenCounts:
        """The tokens that those shingles stand for, in each passage."""
        starts, stops = self._shingles.starts[is_counted], self._shingles.stops[is_counted]
        stops[:-1] = np.minimum(stops[:-1], starts[1:])
        return np.bincount(self._passage_of[is_counted], stops - starts, len(self._passages))


class ExampleIndex(PassageIndex):
    """Of examples, each of which is judged whole."""

    fewest_copies = 0  # They may all share a long instruction, however few they are.

    def _divide(self, texts: Ranges) -> tuple[Ranges, Offsets]:
        return texts, np.arange(len(texts))

    def _counts_in_a_line(self) -> ShingleFlags:
        return np.ones(len(self._passage_of), bool)

    def _is_nearly_all_seen(self) -> ShingleFlags:
        return np.zeros(len(self._passages), bool)


class AnswerIndex(ExampleIndex):
    """Of prompts with answers, whose two parts are weighed apart."""

    def __init__(
        self, held_out: TokenStream, shingles: ShingleIndex, enough: Collection[ExamplePart]
    ):
        super().__init__(held_out, shingles, enough)
        self._enough = set(enough)
        if holds_conversations(held_out):  # whose prompts may share only a system turn
            self._enough.discard("prompt")
        marks = held_out.marks.read(0, len(held_out))[shingles.stops - 1]
        self._in_answer = np.isin(marks, (ANSWER, SECOND))

    def _verdicts(self, is_copied: ShingleFlags) -> ShingleFlags:
        """Many prompts may have one answer, and one that differs in a word may have another."""
        in_answer = self._in_answer
        copies = self._shingles.copies
        is_own = ~self._is_template()

        def is_mostly_copied(part: ShingleFlags) -> ShingleFlags:
            votes = (part & is_own) * ((copies > 0) - 0.5)
            return np.bincount(self._passage_of, votes, len(self._passages)) > 0

        def is_long(part: ShingleFlags) -> ShingleFlags:
            tokens = self._covered(part & is_own & (copies > 0))
            return np.asarray(tokens * self._shingles.letters_a_token > PHRASE)

        has_prompt, has_answer = is_mostly_copied(~in_answer), is_mostly_copied(in_answer)
        is_twin: ShingleFlags = has_prompt & has_answer
        if "prompt" in self._enough:
            is_twin |= is_copied & has_prompt & is_long(~in_answer)
        if "answer" in self._enough:  # unless it is a stock answer, which works as a label does
            is_twin |= has_answer & is_long(in_answer & (copies == 1))
        return is_twin

    def _is_telling(self) -> ShingleFlags:
        """A shingle that has many copies may be of a stock answer, or of a system turn."""
        is_own = self._shingles.copies <= 2  # One may be the held-out example itself.
        if "prompt" in self._enough:
            is_own |= ~self._in_answer
        return np.asarray(super()._is_telling() & is_own)


PASSAGE_INDEXES: dict[Contents, type[PassageIndex]] = {
    "documents": PassageIndex,
    "answers": AnswerIndex,
    "labels": ExampleIndex,
}
