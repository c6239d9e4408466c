"""Which held-out passages the training text has too, by the shingles that they share.

The held-out side is small, so its shingles are indexed, and the training text streams past them.
A shingle counts as copied only in a run of them that stands in the same order on both sides.
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from lm.data.leaks import ranges
from lm.data.leaks.blocks import Block, BlockReader
from lm.data.leaks.letters import SHINGLE, Hashes, Letters
from lm.data.leaks.ranges import Positions, Ranges
from lm.data.leaks.stream import Stream
from lm.data.records import ANSWER

Mask = Bool[np.ndarray, " _"]
Part = Literal["prompt", "answer"]
Counts = Float[np.ndarray, " passages"]

# In letters:
PASSAGE = 1000  # A long document is judged in parts of this size.
PHRASE = 128  # A shorter run is no copy, unless it is half of a text or most of a line.
GAP = 96  # what an edit may interrupt a run for
DRIFT = 128  # how far edits may shift a run against its original

# What stands in more places than half of the training passages, within these bounds, is a template.
FEWEST_COPIES, MOST_COPIES = 5, 20
# However many copies there are, a document is one of them if training has this much of it.
MOST_OF_A_LONG_ONE, MOST_OF_A_SHORT_ONE = 0.7, 0.9
HEADER = 64  # letters that a copy may have to itself
MOST_VERSIONS = 100  # that a short document is taken to have, and no more than a fifth of all

INDEXED = 1 << 18  # The index takes every shingle up to this many, and then a sample.
SEARCHED = 1 << 21  # Likewise for the training text, down to one in QUICK_STRIDE.
QUICK_STRIDE, LONGEST_STRIDE = 8, 256
FEWEST_SHINGLES = 12  # that a passage should have on average


class _Sample(NamedTuple):
    """Of the held-out shingles, in their order."""

    hashes: Hashes
    places: Positions  # in letters; only near ones can be compared
    starts: Positions  # of the tokens that each stands for
    stops: Positions
    text_letters: Positions


class ShingleIndex:
    def __init__(
        self, held_out: Stream, training_tokens: int, enough: Collection[Part], reader: BlockReader
    ):
        """`enough` has the parts of an example that, if long, make it a twin by themselves."""
        self._enough = enough
        self._held_out, self._has_examples = held_out, held_out.marks is not None
        self._reader = reader
        start = self._reader.read(held_out, 0)
        self.letters_a_token = max(0.1, len(start.letters.letters) / start.stop)
        self._stride = self._choose_stride(training_tokens)
        self._passages, self._text_of = self._divide(held_out.texts)

        blocks = list(self._reader.map(self._sample, held_out))
        sample = _Sample(*map(np.concatenate, zip(*blocks, strict=True)))
        del blocks
        self._hashes, first, self._hash_of, repeats = np.unique(
            sample.hashes, return_index=True, return_inverse=True, return_counts=True
        )
        # What several held-out texts share must not lengthen a run of the first one's own text.
        self._places = sample.places[first] + (repeats > 1) * (1 << 42)
        self._shortest_text = np.full(len(first), np.iinfo(np.int32).max, np.int32)
        np.minimum.at(self._shortest_text, self._hash_of, sample.text_letters)
        self._starts, self._stops = sample.starts, sample.stops
        self._passage_of = np.searchsorted(self._passages[:, 1], self._starts, "right")
        self._in_answer = None
        if held_out.marks is not None and not held_out.is_labelled:
            self._in_answer = held_out.marks.read(0, len(held_out))[self._stops - 1] == ANSWER

        # A Bloom filter, since few of the training shingles are worth a binary search.
        self._bits = max(10, (8 * len(self._hashes)).bit_length())
        self._filter = np.zeros(1 << self._bits, bool)
        for probe in range(2):
            self._filter[self._slots(self._hashes, probe)] = True
        self._copies = np.zeros(len(self._hashes), np.int32)
        self._training_passages = 0.0

    def add(self, training: Stream) -> None:
        """Counts the copies that a training stream has of each shingle."""

        def search(block: Block) -> tuple[Positions, float]:
            positions, found = self._copied(block)
            letters = block.letters
            passages = max(len(letters.edges) - 2, len(letters.letters) / PASSAGE)
            return found[block.owns(positions)], passages

        for found, passages in self._reader.map(search, training):
            np.add.at(self._copies, found, np.int32(1))
            self._training_passages += passages

    def seen(self, with_templates: bool = True) -> Ranges:
        """The held-out passages that are, for the most part, training text too."""
        copies, is_template = self._copies[self._hash_of], self._is_template()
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
        totals = np.append(0, np.cumsum(self._copies[self._hash_of]))
        first, last = np.searchsorted(self._starts, held).T
        return np.asarray((totals[last] - totals[first]) / np.maximum(1, last - first))

    def twins_in(self, training: Stream, held: Ranges) -> Ranges:
        """The parts of a training stream that repeat those held-out tokens."""
        is_telling = ~self._is_template() | self._is_nearly_all_seen()[self._passage_of]
        if self._in_answer is not None:
            is_telling &= self._is_an_examples_own(self._in_answer)
        is_inside = ranges.contain(held, (self._starts + self._stops) // 2)
        is_wanted = np.zeros(len(self._hashes), bool)
        is_wanted[self._hash_of[is_telling & is_inside]] = True

        def search(block: Block) -> Ranges:
            positions, found = self._copied(block, is_wanted)
            letters = self._stretches(block.letters, positions[is_wanted[found]])
            return block.tokens_at(letters).clip(block.start, block.stop)

        found = ranges.union(*self._reader.map(search, training))
        if training.marks is None or not len(found):
            return found
        ends = training.texts[:, 1]  # An example goes whole.
        first = np.searchsorted(ends, found[:, 0], "right")
        last = np.searchsorted(ends, found[:, 1])
        return ranges.union(np.column_stack([training.texts[first, 0], training.texts[last, 1]]))

    def _divide(self, texts: Ranges) -> tuple[Ranges, Positions]:
        """The passages, and the text that each is from. An example is judged whole."""
        lengths = texts[:, 1] - texts[:, 0]
        size = max(PASSAGE, FEWEST_SHINGLES * self._stride)
        counts = np.maximum(1, lengths * self.letters_a_token // size).astype(np.int64)
        if self._has_examples:
            counts[:] = 1
        text_of = np.repeat(np.arange(len(texts)), counts)
        nth = np.arange(len(text_of)) - (np.cumsum(counts) - counts)[text_of]
        starts = texts[text_of, 0] + nth * lengths[text_of] // counts[text_of]
        return np.column_stack([starts, np.append(starts[1:], len(self._held_out))]), text_of

    def _choose_stride(self, training_tokens: int) -> int:
        letters = len(self._held_out) * self.letters_a_token
        for_speed = min(QUICK_STRIDE, training_tokens * self.letters_a_token / SEARCHED)
        mean_text = letters / len(self._held_out.texts)
        for_memory = min(LONGEST_STRIDE, letters / INDEXED, mean_text / FEWEST_SHINGLES)
        return max(1, int(for_speed), int(for_memory))

    def _sample(self, block: Block) -> _Sample:
        letters, slack = block.letters, self._stride // 2
        positions, hashes = letters.shingles(self._stride)
        text = letters.text_at(positions)
        first, end = letters.edges[text] + 1, letters.edges[text + 1]
        is_within = (positions >= first) & (positions + SHINGLE <= end)
        keep = is_within & block.owns(positions)
        positions, first, end = positions[keep], first[keep], end[keep]
        return _Sample(
            hashes[keep],
            positions + 64 * block.offset,
            block.tokens_at(np.maximum(first, positions - slack)),
            block.tokens_at(np.minimum(end, positions + SHINGLE + slack) - 1) + 1,
            (end - first).astype(np.int32),
        )

    def _slots(self, hashes: Hashes, probe: int) -> Positions:
        slots: Hashes = (hashes << np.uint64(24 * probe)) >> np.uint64(64 - self._bits)
        return slots.view(np.int64)

    def _copied(self, block: Block, is_wanted: Mask | None = None) -> tuple[Positions, Positions]:
        """The shingles of a training block that are in a copied run: where they are, and which."""
        positions, hashes = block.letters.shingles(self._stride)
        for probe in range(2):
            passed = np.flatnonzero(self._filter.take(self._slots(hashes, probe)))
            positions, hashes = positions[passed], hashes[passed]
        found = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        is_equal = self._hashes[found] == hashes
        positions, found = positions[is_equal], found[is_equal]
        if not len(found) or (is_wanted is not None and not is_wanted[found].any()):
            return positions[:0], found[:0]

        text = block.letters.text_at(positions)
        shortest = np.minimum(np.diff(block.letters.edges)[text], self._shortest_text[found])
        needed = np.minimum(PHRASE + 2 * self._stride, shortest // 2)
        # Lines are often shuffled, sorted or sampled, and then no longer run is left.
        needed = np.minimum(needed, block.letters.line_length_at(positions + SHINGLE // 2) * 3 // 4)
        is_copied = np.zeros(len(found), bool)
        for shift in (0, DRIFT // 2):  # A run may lie across the line between two bands.
            band = (self._places[found] - positions + shift) // DRIFT
            order = np.argsort(band, kind="stable")
            steps = np.diff(positions[order])
            goes_on = (np.diff(band[order]) == 0) & (np.diff(text[order]) == 0)
            goes_on &= steps <= self._gap
            run = np.append(0, np.cumsum(~goes_on))
            reach = SHINGLE + self._stride
            added = np.append(reach, np.where(goes_on, np.minimum(steps, reach), reach))
            is_copied[order] |= np.bincount(run, added)[run] >= needed[order]
        return positions[is_copied], found[is_copied]

    @property
    def _gap(self) -> int:
        return SHINGLE + GAP + 6 * self._stride

    def _stretches(self, letters: Letters, positions: Positions) -> Ranges:
        """Around these shingles. What little is left of a text, such as a header, goes too."""
        if not len(positions):
            return ranges.NONE
        text = letters.text_at(positions)
        is_first = np.append(True, (np.diff(positions) > self._gap) | (np.diff(text) > 0))
        before, after = letters.edges[text[is_first]], letters.edges[text[is_first] + 1]
        starts = positions[is_first] - self._stride
        stops = positions[np.roll(is_first, -1)] + SHINGLE + self._stride
        little = np.clip((stops - starts) // 4, SHINGLE, PASSAGE)
        starts = np.where(starts - before <= little, before, starts)
        return np.column_stack([starts, np.where(after - stops <= little, after, stops)])

    def _is_template(self) -> Mask:
        """For each held-out shingle. Examples may all share a long instruction, however few."""
        fewest = 0 if self._has_examples else FEWEST_COPIES
        many = np.clip(self._training_passages / 2, fewest, MOST_COPIES)
        return np.asarray(self._copies[self._hash_of] > many)

    def _is_nearly_all_seen(self) -> Mask:
        """For each passage, by its whole document, which may have so many copies as a template."""
        if self._has_examples:
            return np.zeros(len(self._passages), bool)
        copies, count = self._copies[self._hash_of], len(self._held_out.texts)
        found, whole = self._covered(copies > 0), self._covered(copies >= 0)
        shared, size = (np.bincount(self._text_of, each) for each in (found, whole))
        text = self._text_of[self._passage_of]
        shingles, missing = np.bincount(text, None, count), np.bincount(text, copies == 0, count)

        is_long_copy = (np.bincount(self._text_of) > 1) & (shared > MOST_OF_A_LONG_ONE * size)
        # Each edit spoils many shingles, so these two tell a copy from a form with other entries.
        is_copy = missing < (1 - MOST_OF_A_SHORT_ONE) * shingles
        is_dated = (missing * self._stride <= HEADER) & (shared * self.letters_a_token > PHRASE)
        most = min(MOST_VERSIONS, self._training_passages / 5)
        has_few = np.bincount(text, copies, count) <= most * shingles
        is_edited = has_few & (shared > MOST_OF_A_SHORT_ONE * size)
        is_seen = is_long_copy | is_copy | is_dated | is_edited
        return np.asarray(is_seen[self._text_of] & (found > whole / 10))

    def _judged_as_examples(self, is_seen: Mask, in_answer: Mask) -> Mask:
        """Many prompts may have one answer, and one that differs in a word may have another."""
        copies, is_own = self._copies[self._hash_of], ~self._is_template()

        def is_mostly_copied(part: Mask) -> Mask:
            votes = (part & is_own) * ((copies > 0) - 0.5)
            return np.bincount(self._passage_of, votes, len(self._passages)) > 0

        def is_long(part: Mask) -> Mask:
            return self._covered(part & is_own & (copies > 0)) * self.letters_a_token > PHRASE

        has_prompt, has_answer = is_mostly_copied(~in_answer), is_mostly_copied(in_answer)
        is_twin = has_prompt & has_answer
        if "prompt" in self._enough:
            is_twin |= is_seen & has_prompt & is_long(~in_answer)
        if "answer" in self._enough:  # unless it is a stock answer, which works as a label does
            is_twin |= has_answer & is_long(in_answer & (copies == 1))
        return is_twin

    def _is_an_examples_own(self, in_answer: Mask) -> Mask:
        """The others may be of a stock answer, or of a system turn."""
        is_rare = self._copies[self._hash_of] <= 2  # One may be the held-out example itself.
        return np.asarray(is_rare | (~in_answer & ("prompt" in self._enough)))

    def _covered(self, is_counted: Mask) -> Counts:
        """The tokens that those shingles stand for, in each passage."""
        starts, stops = self._starts[is_counted], self._stops[is_counted]
        stops[:-1] = np.minimum(stops[:-1], starts[1:])
        return np.bincount(self._passage_of[is_counted], stops - starts, len(self._passages))
