"""Parting the two sides of a split, so that no validation text is training text too.

No token is rewritten. Each side is a list of spans, and only those lists change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm.data.leaks import ranges
from lm.data.leaks.overlap import SharedText
from lm.data.leaks.ranges import Ranges
from lm.data.leaks.stream import TokenStream, streams_of
from lm.data.store.manifest import SourceTokens
from lm.data.store.schema import Contents
from lm.data.store.splits import ENOUGH_TOKENS
from lm.errors import UserError
from lm.ingest.summary import Summary
from lm.tokenizer.base import Tokenizer

ENOUGH_LEFT = 0.25  # of a side, after it has given way to the other
FEWEST_LETTERS = 100  # that are held out of a text that has many copies


@dataclass
class Sides:
    """One source's."""

    train: TokenStream
    validation: TokenStream
    is_given: bool  # The user chose its validation set, which therefore stays whole.

    @staticmethod
    def of(source: SourceTokens, tokenizer: Tokenizer, contents: Contents) -> "Sides":
        return Sides(*streams_of(source, tokenizer, contents), source.is_given)

    def cut(self, stream: TokenStream, unwanted: Ranges, *more: TokenStream) -> TokenStream:
        """One of its sides without some ranges, and with more parts."""
        kept = stream.parts(ranges.complement(unwanted, len(stream)))
        separator = self.train.opening() or self.validation.opening()
        return stream.made_of([*kept, *more], separator)

    def move_to_training(self, moved: Ranges) -> None:
        self.train = self.cut(self.train, ranges.NONE, *self.validation.parts(moved))
        self.validation = self.cut(self.validation, moved)

    def move_to_validation(self, moved: Ranges) -> None:
        self.validation = self.cut(self.validation, ranges.NONE, *self.train.parts(moved))
        self.train = self.cut(self.train, moved)

    def as_source(self, source: SourceTokens) -> SourceTokens:
        return source._replace(
            train=self.train.tokens,
            validation=self.validation.tokens,
            train_marks=self.train.marks,
            validation_marks=self.validation.marks,
        )


def separate(
    sources: Sequence[SourceTokens],
    tokenizer: Tokenizer,
    summary: Summary,
    contents: Contents,
) -> list[SourceTokens]:
    """`summary` is told of what changes."""
    sides = [Sides.of(source, tokenizer, contents) for source in sources]
    if any(each.train for each in sides):
        _keep_twins_together(sides, summary)
        _give_way(sides, summary)
    return [each.as_source(source) for each, source in zip(sides, sources, strict=True)]


def _give_way(sides: Sequence[Sides], summary: Summary) -> None:
    """Leaves out the training text that a given validation set has."""
    given = [each.validation for each in sides if each.is_given and each.validation]
    if not given:
        return
    training = [each.train for each in sides]
    twins = _twins_of(SharedText(given, training), training)
    is_much = sum(map(ranges.size, twins)) > ENOUGH_LEFT * sum(map(len, training))
    if is_much and given[0].keeps_texts_whole:  # The two sets share their passages or answers.
        twins = _twins_of(SharedText(given, training, enough=()), training)
    for each, found in zip(sides, twins, strict=True):
        each.train = each.cut(each.train, found)
        summary.left_out_of_training += ranges.size(found)


def _twins_of(overlap: SharedText, training: Sequence[TokenStream]) -> list[Ranges]:
    seen = overlap.seen()
    if not any(map(len, seen)):
        return [ranges.NONE] * len(training)
    return [overlap.twins_in(stream, seen) for stream in training]


def _keep_twins_together(sides: Sequence[Sides], summary: Summary) -> None:
    """Held-out text joins its twins in training. If too little is left, some twins join it."""
    chosen = [each for each in sides if each.validation and not each.is_given]
    if not chosen:
        return
    held_out = [each.validation for each in chosen]
    overlap, seen = _find_seen(held_out, [each.train for each in sides])
    kept = [_to_keep(overlap, n, held, seen[n]) for n, held in enumerate(held_out)]
    returned = list(map(ranges.difference, seen, kept))
    if not any(map(len, kept)):
        _move_to_training(chosen, returned, summary)
        return

    before = [(each.train, each.validation) for each in sides]
    _move_to_training(chosen, returned, Summary())
    twins = [overlap.twins_in(each.train, kept) for each in sides]
    moved = sum(map(ranges.size, twins))
    share = moved / sum(len(each.train) for each in sides)
    if share > ENOUGH_LEFT and _only_phrases_repeat(held_out, [train for train, _ in before]):
        for each, streams in zip(sides, before, strict=True):
            each.train, each.validation = streams
        return
    if share > 1 - ENOUGH_LEFT:
        raise UserError(
            "Nothing can be held out for validation, since the texts are nearly all copies of one "
            "another. Add other text, or name a validation set with --val."
        )
    summary.moved_to_training += sum(map(ranges.size, returned))
    for each, found in zip(sides, twins, strict=True):
        if each.is_given:
            each.train = each.cut(each.train, found)
            summary.left_out_of_training += ranges.size(found)
        else:
            each.move_to_validation(found)
            summary.moved_to_validation += ranges.size(found)
    if held_out[0].keeps_texts_whole:  # A whole example moves, so it may have twins of its own.
        _, seen = _find_seen([each.validation for each in chosen], [each.train for each in sides])
        _move_to_training(chosen, seen, summary)


def _find_seen(
    held_out: Sequence[TokenStream], training: Sequence[TokenStream]
) -> tuple[SharedText, list[Ranges]]:
    """What training has, and what it would have too once that were moved there."""
    overlap = SharedText(held_out, training)
    seen = [ranges.NONE] * len(held_out)
    new = overlap.seen()
    while any(map(len, new)):
        pairs = zip(held_out, new, strict=True)
        overlap.add(held.made_of(held.parts(each), held.opening()) for held, each in pairs)
        seen = list(map(ranges.union, seen, new))
        new = list(map(ranges.difference, overlap.seen(), seen))
    return overlap, seen


def _move_to_training(sides: Sequence[Sides], moved: Sequence[Ranges], summary: Summary) -> None:
    for each, found in zip(sides, moved, strict=True):
        each.move_to_training(found)
        summary.moved_to_training += ranges.size(found)


def _to_keep(overlap: SharedText, number: int, held: TokenStream, seen: Ranges) -> Ranges:
    """Of the seen text, from its end, so much that with its twins the side has its size again."""
    missing = float(ranges.size(seen))
    if len(held) - missing >= max(len(held) / 2, min(ENOUGH_TOKENS, 0.75 * len(held))):
        return ranges.NONE
    edges = np.union1d(seen, held.texts)
    pieces = np.column_stack([edges[:-1], edges[1:]])[ranges.contain(seen, edges[:-1])]
    copies = np.maximum(1, overlap.copies_of(number, pieces))
    kept: list[tuple[int, int]] = []
    for (start, stop), count in zip(pieces[::-1].tolist(), copies[::-1].tolist(), strict=True):
        wanted = int(max(missing / count, FEWEST_LETTERS / overlap.letters_a_token))
        if not kept and not held.keeps_texts_whole and stop - start > 1.5 * wanted:
            return np.array([[stop - wanted, stop]])
        if kept and stop - start > 2 * missing / count:
            break
        kept.append((start, stop))
        missing -= (stop - start) * count
    return ranges.union(np.array(kept))


def _only_phrases_repeat(held_out: Sequence[TokenStream], training: Sequence[TokenStream]) -> bool:
    """What stands throughout a corpus cannot be held out, and new text of its kind has it too."""
    return not any(map(len, SharedText(held_out, training).seen(with_templates=False)))
