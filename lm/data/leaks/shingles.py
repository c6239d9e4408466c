"""How many times the training text has each shingle of the held-out text.

The held-out side is small, so its shingles are indexed, and the training text streams past them.
A shingle counts as copied only in a run of them that stands in the same order on both sides.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from lm.data.leaks import ranges
from lm.data.leaks.blocks import BlockReader, LetterBlock
from lm.data.leaks.letters import SHINGLE, Hashes, Letters
from lm.data.leaks.ranges import Offsets, Ranges
from lm.data.leaks.stream import TokenStream

ShingleFlags = Bool[np.ndarray, " _"]

# In letters:
PASSAGE = 1000  # A long document is judged in parts of this size.
PHRASE = 128  # A shorter run is no copy, unless it is half of a text or most of a line.
GAP = 96  # what an edit may interrupt a run for
DRIFT = 128  # how far edits may shift a run against its original

INDEXED = 1 << 17  # The index takes every shingle up to this many, and then a sample.
SEARCHED = 1 << 21  # Likewise for the training text, down to one in QUICK_STRIDE.
QUICK_STRIDE = 8
LONGEST_STRIDE = 256
FEWEST_SHINGLES = 12  # that a passage should have on average

_FAR_AWAY = 1 << 42  # letters, beyond any corpus's validation set
_MOST_LETTERS_A_TOKEN = 64  # so that the places of two blocks never overlap
_PROBES = 2  # of the Bloom filter
_BITS_BETWEEN_PROBES = 24


class _Sample(NamedTuple):
    """Of the held-out shingles, in their order."""

    hashes: Hashes
    places: Offsets  # in letters; only near ones can be compared
    starts: Offsets  # of the tokens that each stands for
    stops: Offsets
    text_letters: Offsets


class ShingleIndex:
    """Its arrays have an entry for each held-out shingle that it takes, in their order."""

    def __init__(self, held_out: TokenStream, training_tokens: int, reader: BlockReader):
        self._held_out = held_out
        self._reader = reader
        start = self._reader.read(held_out, 0)
        self.letters_a_token = max(0.1, len(start.letters.letters) / start.stop)
        self.stride = self._choose_stride(training_tokens)

        blocks = list(self._reader.map(self._sample, held_out))
        sample = _Sample(*map(np.concatenate, zip(*blocks, strict=True)))
        del blocks
        self._hashes, first, self._hash_of, repeats = np.unique(
            sample.hashes, return_index=True, return_inverse=True, return_counts=True
        )
        # What several held-out texts share must not lengthen a run of the first one's own text.
        self._places = sample.places[first] + np.where(repeats > 1, _FAR_AWAY, 0)
        self._shortest_text = np.full(len(first), np.iinfo(np.int32).max, np.int32)
        np.minimum.at(self._shortest_text, self._hash_of, sample.text_letters)
        self.starts = sample.starts
        self.stops = sample.stops

        # A Bloom filter, since few of the training shingles are worth a binary search.
        self._bits = max(10, (8 * len(self._hashes)).bit_length())
        self._filter = np.zeros(1 << self._bits, bool)
        for probe in range(_PROBES):
            self._filter[self._slots(self._hashes, probe)] = True
        self._copies = np.zeros(len(self._hashes), np.int32)
        self._has_lone_line = np.zeros(len(self._hashes), bool)
        self.training_passages = 0.0

    def add(self, training: TokenStream) -> None:
        """Counts the copies that a training stream has of each shingle."""

        def search(block: LetterBlock) -> tuple[Offsets, Offsets, float]:
            positions, found, is_lone = self._copied(block)
            letters = block.letters
            passages = max(len(letters.edges) - 2, len(letters.letters) / PASSAGE)
            return found[block.owns(positions)], found[is_lone], passages

        for found, lone, passages in self._reader.map(search, training):
            np.add.at(self._copies, found, np.int32(1))
            self._has_lone_line[lone] = True
            self.training_passages += passages

    @property
    def copies(self) -> Offsets:
        return self._copies.take(self._hash_of)

    @property
    def has_lone_line(self) -> ShingleFlags:
        """Whether training has it in a copied line that is part of no longer run."""
        return self._has_lone_line.take(self._hash_of)

    def find(
        self, training: TokenStream, is_sought: ShingleFlags, even_in_lone_lines: ShingleFlags
    ) -> Ranges:
        """The stretches of a training stream that have copies of those shingles."""
        is_wanted, anywhere = np.zeros((2, len(self._hashes)), bool)
        is_wanted[self._hash_of[is_sought]] = True
        anywhere[self._hash_of[even_in_lone_lines]] = True

        def search(block: LetterBlock) -> Ranges:
            positions, found, is_lone = self._copied(block, is_wanted)
            is_cut = is_wanted[found] & (anywhere[found] | ~is_lone)
            letters = self._stretches(block.letters, positions[is_cut])
            return block.tokens_at(letters).clip(block.start, block.stop)

        return ranges.union(*self._reader.map(search, training))

    def _choose_stride(self, training_tokens: int) -> int:
        letters = len(self._held_out) * self.letters_a_token
        # The held-out text may be mostly spaces, which says nothing of the training text.
        for_speed = min(QUICK_STRIDE, training_tokens * max(1, self.letters_a_token) / SEARCHED)
        mean_text = letters / len(self._held_out.texts)
        for_memory = min(LONGEST_STRIDE, letters / INDEXED, mean_text / FEWEST_SHINGLES)
        return max(1, int(for_speed), int(for_memory))

    def _sample(self, block: LetterBlock) -> _Sample:
        letters = block.letters
        slack = self.stride // 2
        positions, hashes = letters.shingles(self.stride)
        text = letters.text_at(positions)
        first, end = letters.edges[text] + 1, letters.edges[text + 1]
        is_within = (positions >= first) & (positions + SHINGLE <= end)
        keep = is_within & block.owns(positions)
        positions = positions[keep]
        first = first[keep]
        end = end[keep]
        return _Sample(
            hashes[keep],
            positions + _MOST_LETTERS_A_TOKEN * block.offset,
            block.tokens_at(np.maximum(first, positions - slack)),
            block.tokens_at(np.minimum(end, positions + SHINGLE + slack) - 1) + 1,
            (end - first).astype(np.int32),
        )

    def _slots(self, hashes: Hashes, probe: int) -> Offsets:
        shifted = hashes << np.uint64(_BITS_BETWEEN_PROBES * probe)
        slots: Hashes = shifted >> np.uint64(64 - self._bits)
        return slots.view(np.int64)

    def _copied(
        self, block: LetterBlock, is_wanted: ShingleFlags | None = None
    ) -> tuple[Offsets, Offsets, ShingleFlags]:
        """The shingles of a training block that are copied: where they are, and which they are.

        The mask has those that count only since they fill most of a line.
        """
        positions, hashes = block.letters.shingles(self.stride)
        for probe in range(_PROBES):
            passed = np.flatnonzero(self._filter.take(self._slots(hashes, probe)))
            positions = positions[passed]
            hashes = hashes[passed]
        found = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        is_equal = self._hashes[found] == hashes
        positions, found = positions[is_equal], found[is_equal]
        if not len(found) or (is_wanted is not None and not is_wanted[found].any()):
            return positions[:0], found[:0], is_equal[:0]

        text = block.letters.text_at(positions)
        shortest = np.minimum(np.diff(block.letters.edges)[text], self._shortest_text[found])
        needed = np.minimum(PHRASE + 2 * self.stride, shortest // 2)
        run_length = np.zeros(len(found))
        for shift in (0, DRIFT // 2):  # A run may lie across the line between two bands.
            band = (self._places[found] - positions + shift) // DRIFT
            order = np.argsort(band, kind="stable")
            steps = np.diff(positions[order])
            goes_on = (np.diff(band[order]) == 0) & (np.diff(text[order]) == 0)
            goes_on &= steps <= self._gap
            run = np.append(0, np.cumsum(~goes_on))
            reach = SHINGLE + self.stride
            added = np.append(reach, np.where(goes_on, np.minimum(steps, reach), reach))
            run_length[order] = np.maximum(run_length[order], np.bincount(run, added)[run])
        # Lines are often shuffled, sorted or sampled, and then no longer run is left.
        is_copied = run_length >= np.minimum(needed, block.letters.line_around(positions) * 3 // 4)
        return positions[is_copied], found[is_copied], (run_length < needed)[is_copied]

    @property
    def _gap(self) -> int:
        return SHINGLE + GAP + 6 * self.stride

    def _stretches(self, letters: Letters, positions: Offsets) -> Ranges:
        """Around these shingles. What little is left of a text, such as a header, goes too."""
        if not len(positions):
            return ranges.NONE
        text = letters.text_at(positions)
        is_first = np.append(True, (np.diff(positions) > self._gap) | (np.diff(text) > 0))
        before, after = letters.edges[text[is_first]], letters.edges[text[is_first] + 1]
        starts = positions[is_first] - self.stride
        stops = positions[np.roll(is_first, -1)] + SHINGLE + self.stride
        little = np.clip((stops - starts) // 4, SHINGLE, PASSAGE)
        starts = np.where(starts - before <= little, before, starts)
        return np.column_stack([starts, np.where(after - stops <= little, after, stops)])
