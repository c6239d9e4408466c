"""One side of a split: documents or examples, one after another, that can be cut and joined."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
from jaxtyping import Int

from lm.data.leaks.ranges import Positions, Ranges
from lm.data.store.manifest import SourceTokens, Store
from lm.data.store.tokens import Span, Tokens, joined, merged
from lm.data.token_records import ANSWER, START
from lm.tokenizer.base import Tokenizer


@dataclass(frozen=True, eq=False)
class Stream:
    tokens: Tokens
    tokenizer: Tokenizer
    marks: Tokens | None = None  # for examples
    is_labelled: bool = False

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, start: int, stop: int) -> Int[np.ndarray, " tokens"]:
        """End-of-text stands where a text begins, and `vocab_size` for an id that is no text."""
        ids, separator = self.tokens.read(start, stop), self.tokenizer.end_of_text
        if self.marks is not None:
            marks = self.marks.read(start, stop)
            ids[ids == separator] = self.tokenizer.vocab_size
            if self.is_labelled:
                ids[marks == ANSWER] = self.tokenizer.vocab_size
            ids[marks == START] = separator
        return ids

    @cached_property
    def texts(self) -> Ranges:
        """Each document or example. A stream may begin in the middle of one."""
        edges = np.concatenate([[0], *self._text_ends()])
        return np.column_stack([edges[:-1], edges[1:]])

    def each_text(self) -> Iterator[tuple[int, int]]:
        """The same, with no more of the stream read than is asked for."""
        return pairwise(chain([0], (end for ends in self._text_ends() for end in ends.tolist())))

    def _text_ends(self) -> Iterator[Positions]:
        if self.marks is None:
            searched, opening = self.tokens, self.tokenizer.end_of_text
        else:
            searched, opening = self.marks, START
        offset = 0
        for block in searched.blocks():
            starts = offset + np.flatnonzero(block == opening)
            yield starts[starts > 0]
            offset += len(block)
        if offset:
            yield np.array([offset])

    def part(self, start: int, stop: int) -> "Stream":
        marks = None if self.marks is None else self.marks.part(start, stop)
        return replace(self, tokens=self.tokens.part(start, stop), marks=marks)

    def parts(self, ranges: Ranges) -> list["Stream"]:
        return [self.part(start, stop) for start, stop in ranges.tolist()]

    def made_of(self, parts: Sequence["Stream"], separator: Sequence[Span] = ()) -> "Stream":
        """`separator` goes before a part of a document, so that it continues no other."""
        if self.marks is not None:
            marks = [self.marks.part(0, 0), *(p.marks for p in parts if p.marks is not None)]
            tokens = joined([self.tokens.part(0, 0), *(part.tokens for part in parts)])
            return replace(self, tokens=tokens, marks=joined(marks))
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


def streams_of(
    source: SourceTokens, tokenizer: Tokenizer, is_labelled: bool
) -> tuple[Stream, Stream]:
    """For training, and for validation."""
    train_marks, validation_marks = source.marks or (None, None)
    return (
        Stream(source.train, tokenizer, train_marks, is_labelled),
        Stream(source.validation, tokenizer, validation_marks, is_labelled),
    )


def training_streams(store: Store) -> list[Stream]:
    """One for each source."""
    sources, is_labelled = store.by_source(), bool(store.labels)
    return [streams_of(source, store.tokenizer, is_labelled)[0] for source in sources]
