"""Which held-out passages are training text too, judged by the copies of their shingles."""

from collections.abc import Collection
from typing import Literal

import numpy as np
from jaxtyping import Float

from lm.data.leaks import ranges
from lm.data.leaks.ranges import Positions, Ranges
from lm.data.leaks.shingles import FEWEST_SHINGLES, PASSAGE, PHRASE, Flags, ShingleIndex
from lm.data.leaks.stream import Stream
from lm.data.token_records import ANSWER

Part = Literal["prompt", "answer"]
Counts = Float[np.ndarray, " passages"]

# What stands in more places than half of the training passages, within these bounds, is a template.
FEWEST_COPIES, MOST_COPIES = 5, 20
# However many copies there are, a document is one of them if training has this much of it.
MOST_OF_A_LONG_ONE, MOST_OF_A_SHORT_ONE = 0.7, 0.9
HEADER = 64  # letters that a copy may have to itself
MOST_VERSIONS = 100  # that a short document is taken to have, and no more than a fifth of all


class PassageIndex:
    def __init__(self, held_out: Stream, shingles: ShingleIndex, enough: Collection[Part]):
        """`enough` has the parts of an example that, if long, make it a twin by themselves."""
        self._held_out, self._shingles, self._enough = held_out, shingles, enough
        self._has_examples = held_out.marks is not None
        self._passages, self._text_of = self._divide(held_out.texts)
        self._passage_of = np.searchsorted(self._passages[:, 1], shingles.starts, "right")
        self._in_answer = None
        if held_out.marks is not None and not held_out.is_labelled:
            self._in_answer = held_out.marks.read(0, len(held_out))[shingles.stops - 1] == ANSWER

    def add(self, training: Stream) -> None:
        self._shingles.add(training)

    def seen(self, with_templates: bool = True) -> Ranges:
        """The held-out passages that are, for the most part, training text too."""
        copies, is_template = self._shingles.copies, self._is_template()
        whole, own = self._covered(copies >= 0), self._covered(~is_template)
        copied = self._covered((copies > 0) & ~is_template)
        is_seen = (copied > own / 2) & (copied > whole / 4)
        if self._in_answer is not None:
            is_seen = self._judged_as_examples(is_seen, self._in_answer)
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

    def twins_in(self, training: Stream, held: Ranges) -> Ranges:
        """The parts of a training stream that repeat those held-out tokens."""
        is_telling = ~self._is_template() | self._is_nearly_all_seen()[self._passage_of]
        if self._in_answer is not None:
            is_telling &= self._is_an_examples_own(self._in_answer)
        is_inside = ranges.contain(held, (self._shingles.starts + self._shingles.stops) // 2)
        # A short line may be a phrase that an unrelated text shares, unless most lines are so.
        in_lines = self._covered(self._shingles.has_lone_line)
        is_scattered = in_lines > self._covered(self._shingles.copies >= 0) / 3
        even_in_lines = is_scattered[self._passage_of] | self._has_examples
        found = self._shingles.find(training, is_telling & is_inside, even_in_lines)
        if training.marks is None or not len(found):
            return found
        ends = training.texts[:, 1]  # An example goes whole.
        first = np.searchsorted(ends, found[:, 0], "right")
        last = np.searchsorted(ends, found[:, 1])
        return ranges.union(np.column_stack([training.texts[first, 0], training.texts[last, 1]]))

    def _divide(self, texts: Ranges) -> tuple[Ranges, Positions]:
        """The passages, and the text that each is from. An example is judged whole."""
        lengths = texts[:, 1] - texts[:, 0]
        size = max(PASSAGE, FEWEST_SHINGLES * self._shingles.stride)
        counts = np.maximum(1, lengths * self._shingles.letters_a_token // size).astype(np.int64)
        if self._has_examples:
            counts[:] = 1
        text_of = np.repeat(np.arange(len(texts)), counts)
        nth = np.arange(len(text_of)) - (np.cumsum(counts) - counts)[text_of]
        starts = texts[text_of, 0] + nth * lengths[text_of] // counts[text_of]
        return np.column_stack([starts, np.append(starts[1:], len(self._held_out))]), text_of

    def _is_template(self) -> Flags:
        """For each held-out shingle. Examples may all share a long instruction, however few."""
        fewest = 0 if self._has_examples else FEWEST_COPIES
        many = np.clip(self._shingles.training_passages / 2, fewest, MOST_COPIES)
        return np.asarray(self._shingles.copies > many)

    def _is_nearly_all_seen(self) -> Flags:
        """For each passage, by its whole document, which may have so many copies as a template."""
        if self._has_examples:
            return np.zeros(len(self._passages), bool)
        copies, count = self._shingles.copies, len(self._held_out.texts)
        found, whole = self._covered(copies > 0), self._covered(copies >= 0)
        shared, size = (np.bincount(self._text_of, each) for each in (found, whole))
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

    def _judged_as_examples(self, is_seen: Flags, in_answer: Flags) -> Flags:
        """Many prompts may have one answer, and one that differs in a word may have another."""
        copies, is_own = self._shingles.copies, ~self._is_template()

        def is_mostly_copied(part: Flags) -> Flags:
            votes = (part & is_own) * ((copies > 0) - 0.5)
            return np.bincount(self._passage_of, votes, len(self._passages)) > 0

        def is_long(part: Flags) -> Flags:
            tokens = self._covered(part & is_own & (copies > 0))
            return np.asarray(tokens * self._shingles.letters_a_token > PHRASE)

        has_prompt, has_answer = is_mostly_copied(~in_answer), is_mostly_copied(in_answer)
        is_twin: Flags = has_prompt & has_answer
        if "prompt" in self._enough:
            is_twin |= is_seen & has_prompt & is_long(~in_answer)
        if "answer" in self._enough:  # unless it is a stock answer, which works as a label does
            is_twin |= has_answer & is_long(in_answer & (copies == 1))
        return is_twin

    def _is_an_examples_own(self, in_answer: Flags) -> Flags:
        """The others may be of a stock answer, or of a system turn."""
        is_rare = self._shingles.copies <= 2  # One may be the held-out example itself.
        return np.asarray(is_rare | (~in_answer & ("prompt" in self._enough)))

    def _covered(self, is_counted: Flags) -> Counts:
        """The tokens that those shingles stand for, in each passage."""
        starts, stops = self._shingles.starts[is_counted], self._shingles.stops[is_counted]
        stops[:-1] = np.minimum(stops[:-1], starts[1:])
        return np.bincount(self._passage_of[is_counted], stops - starts, len(self._passages))
