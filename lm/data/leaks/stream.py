"""One side of a split: documents or examples, one after another, that can be cut and joined.

There is a class for each of a store's `Contents`, so no check needs the format that made it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import ClassVar

import numpy as np
from jaxtyping import Bool, Int

from lm.data.leaks.ranges import Offsets, Ranges, union
from lm.data.store.manifest import SourceTokens, Store
from lm.data.store.schema import Contents
from lm.data.store.tokens import NO_MARKS, Span, Tokens, joined, merged
from lm.data.token_records import ANSWER, START, TokenRecord
from lm.tokenizer.base import Tokenizer


@dataclass(frozen=True, eq=False)
class TokenStream:
    """Of documents."""

    tokens: Tokens
    tokenizer: Tokenizer
    marks: Tokens = NO_MARKS

    contents: ClassVar[Contents] = "documents"
    keeps_texts_whole: ClassVar[bool] = False  # A part of a document may move by itself.

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, start: int, stop: int) -> Int[np.ndarray, " tokens"]:
        """End-of-text stands where a text begins, and `vocab_size` for an id that is no text."""
        return self.tokens.read(start, stop)

    @cached_property
    def texts(self) -> Ranges:
        """Each document or example. A stream may begin in the middle of one."""
        edges = np.concatenate([[0], *self._text_ends()])
        return np.column_stack([edges[:-1], edges[1:]])

    def each_text(self) -> Iterator[tuple[int, int]]:
        """The same, with no more of the stream read than is asked for."""
        return pairwise(chain([0], (end for ends in self._text_ends() for end in ends.tolist())))

    def each_record(self) -> Iterator[TokenRecord]:
        for start, stop in self.each_text():
            yield TokenRecord(self.tokens.read(start, stop), self.marks.read(start, stop))

    def _text_ends(self) -> Iterator[Offsets]:
        return _ends(self.tokens, opening=self.tokenizer.end_of_text)

    def movable(self, found: Ranges) -> Ranges:
        """The least that can be moved or left out, and that holds these tokens."""
        return found

    def part(self, start: int, stop: int) -> "TokenStream":
        tokens, marks = self.tokens.part(start, stop), self.marks.part(start, stop)
        return replace(self, tokens=tokens, marks=marks)

    def parts(self, ranges: Ranges) -> list["TokenStream"]:
        return [self.part(start, stop) for start, stop in ranges.tolist()]

    def made_of(
        self, parts: Sequence["TokenStream"], separator: Sequence[Span] = ()
    ) -> "TokenStream":
        """`separator` goes before a part of a document, so that it continues no other."""
        spans: list[Span] = []
        for part in filter(len, parts):
            if spans and not (spans[-1].is_followed_by(part.tokens.spans[0]) or part.opening()):
                spans += separator
            spans += part.tokens.spans
        return replace(self, tokens=Tokens(merged(spans), self.tokens.vocab_size))

    def opening(self) -> list[Span]:
        """The ids that go before a document, if it begins with them."""
        if self.tokens.read(0, 1).tolist() != [self.tokenizer.end_of_text]:
            return []
        expected = [self.tokenizer.end_of_text, *self.tokenizer.prefix]
        has_prefix = self.tokens.read(0, len(expected)).tolist() == expected
        return self.tokens.between(0, len(expected) if has_prefix else 1)


class ExampleStream(TokenStream):
    """Of prompts with answers."""

    contents: ClassVar[Contents] = "answers"
    keeps_texts_whole = True

    def read(self, start: int, stop: int) -> Int[np.ndarray, " tokens"]:
        ids, marks = self.tokens.read(start, stop), self.marks.read(start, stop)
        ids[self._is_no_text(ids, marks)] = self.tokenizer.vocab_size
        ids[marks == START] = self.tokenizer.end_of_text
        return ids

    def _is_no_text(
        self, ids: Int[np.ndarray, " tokens"], marks: Int[np.ndarray, " tokens"]
    ) -> Bool[np.ndarray, " tokens"]:
        return np.asarray(ids == self.tokenizer.end_of_text)

    def _text_ends(self) -> Iterator[Offsets]:
        return _ends(self.marks, opening=START)

    def movable(self, found: Ranges) -> Ranges:
        if not len(found):
            return found
        ends = self.texts[:, 1]
        first = np.searchsorted(ends, found[:, 0], "right")
        last = np.searchsorted(ends, found[:, 1])
        return union(np.column_stack([self.texts[first, 0], self.texts[last, 1]]))

    def made_of(self, parts: Sequence[TokenStream], separator: Sequence[Span] = ()) -> TokenStream:
        tokens = joined([self.tokens.part(0, 0), *(part.tokens for part in parts)])
        marks = joined([NO_MARKS, *(part.marks for part in parts)])
        return replace(self, tokens=tokens, marks=marks)


class LabelledStream(ExampleStream):
    """Of texts with labels."""

    contents = "labels"

    def _is_no_text(
        self, ids: Int[np.ndarray, " tokens"], marks: Int[np.ndarray, " tokens"]
    ) -> Bool[np.ndarray, " tokens"]:
        return np.asarray(super()._is_no_text(ids, marks) | (marks == ANSWER))


STREAMS: dict[Contents, type[TokenStream]] = {
    kind.contents: kind for kind in (TokenStream, ExampleStream, LabelledStream)
}


def streams_of(
    source: SourceTokens, tokenizer: Tokenizer, contents: Contents
) -> tuple[TokenStream, TokenStream]:
    """For training, and for validation."""
    return (
        STREAMS[contents](source.train, tokenizer, source.train_marks),
        STREAMS[contents](source.validation, tokenizer, source.validation_marks),
    )


def training_streams(store: Store) -> list[TokenStream]:
    """One for each source."""
    return [streams_of(source, store.tokenizer, store.contents)[0] for source in store.by_source()]


def _ends(values: Tokens, opening: int) -> Iterator[Offsets]:
    """Where the texts end, a block at a time, if each one starts with the value `opening`."""
    offset = 0
    for block in values.blocks():
        starts = offset + np.flatnonzero(block == opening)
        yield starts[starts > 0]
        offset += len(block)
    if offset:
        yield np.array([offset])
