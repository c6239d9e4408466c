"""What some held-out streams share with the training streams, documents and examples alike."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from jaxtyping import Float

from lm.data.leaks import ranges
from lm.data.leaks.blocks import BlockReader
from lm.data.leaks.keys import KeyIndex, example_keys, short_text_keys
from lm.data.leaks.passages import PASSAGE_INDEXES, ExamplePart, PassageIndex
from lm.data.leaks.ranges import Ranges
from lm.data.leaks.shingles import ShingleIndex
from lm.data.leaks.stream import TokenStream
from lm.data.store.schema import Contents

# By what is held out, and then by what is trained on. Passages are compared beside these keys.
_KEYS_TO_COMPARE: dict[Contents, dict[Contents, str]] = {
    "documents": {"documents": "short texts", "answers": "short texts", "labels": "short texts"},
    "answers": {"documents": "short texts", "answers": "examples", "labels": "examples"},
    "labels": {"labels": "examples"},  # A model that has read a text has not been told its label.
}


class SharedText:
    """Its ranges come as a list, with one set for each held-out stream. Not all may be empty."""

    def __init__(
        self,
        held_out: Sequence[TokenStream],
        training: Sequence[TokenStream],
        enough: Collection[ExamplePart] = ("prompt", "answer"),
    ):
        self._bounds = list(pairwise(accumulate(map(len, held_out), initial=0)))
        self._whole = held_out[0].made_of(held_out)
        reader = BlockReader()
        shingles = ShingleIndex(self._whole, sum(map(len, training)), reader)
        self.letters_a_token = shingles.letters_a_token
        self._passages = PASSAGE_INDEXES[self._whole.contents](self._whole, shingles, enough)
        self._examples = KeyIndex(self._whole, example_keys)
        self._short_texts = KeyIndex(self._whole, partial(short_text_keys, reader))
        self.add(training)

    def add(self, training: Iterable[TokenStream]) -> None:
        for stream in training:
            for index in self._indexes_for(stream):
                index.add(stream)

    def seen(self, with_templates: bool = True) -> list[Ranges]:
        found = ranges.union(
            self._passages.seen(with_templates), self._examples.seen(), self._short_texts.seen()
        )
        return [ranges.between(found, *bounds) for bounds in self._bounds]

    def copies_of(self, stream: int, held: Ranges) -> Float[np.ndarray, " ranges"]:
        """About how many times training has each of these ranges of one held-out stream."""
        indexes = self._passages, self._examples, self._short_texts
        held = held + self._bounds[stream][0]
        return np.asarray(np.max([index.copies_of(held) for index in indexes], axis=0))

    def twins_in(self, training: TokenStream, held: Sequence[Ranges]) -> Ranges:
        pairs = zip(held, self._bounds, strict=True)
        wanted = ranges.union(*(each + start for each, (start, _) in pairs))
        return ranges.union(*(i.twins_in(training, wanted) for i in self._indexes_for(training)))

    def _indexes_for(self, training: TokenStream) -> list[PassageIndex | KeyIndex]:
        by_keys = {"short texts": self._short_texts, "examples": self._examples}
        keys = _KEYS_TO_COMPARE[self._whole.contents].get(training.contents)
        return [self._passages, by_keys[keys]] if keys else []
