"""What some held-out streams share with the training streams, documents and examples alike."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from jaxtyping import Float

from lm.data.leaks import ranges
from lm.data.leaks.prompts import PromptIndex, holds_conversations
from lm.data.leaks.ranges import Ranges
from lm.data.leaks.shingles import ShingleIndex
from lm.data.leaks.stream import Stream


class Overlap:
    """Its ranges come as a list, with one set for each held-out stream. Not all may be empty."""

    def __init__(
        self, held_out: Sequence[Stream], training: Sequence[Stream], only_answers: bool = False
    ):
        self._bounds = list(pairwise(accumulate(map(len, held_out), initial=0)))
        self._whole = held_out[0].made_of(held_out)
        only_answers |= holds_conversations(self._whole)  # which may share only a system turn
        self._shingles = ShingleIndex(self._whole, sum(map(len, training)), only_answers)
        self._prompts = None if self._whole.marks is None else PromptIndex(self._whole)
        self.add(training)

    @property
    def letters_a_token(self) -> float:
        return self._shingles.letters_a_token

    def add(self, training: Iterable[Stream]) -> None:
        for stream in training:
            # A model that has read a text has not been told its label.
            if stream.is_labelled or not self._whole.is_labelled:
                self._shingles.add(stream)
                if self._prompts:
                    self._prompts.add(stream)

    def seen(self, with_templates: bool = True) -> list[Ranges]:
        found = self._shingles.seen(with_templates)
        if self._prompts:
            found = ranges.union(found, self._prompts.seen())
        return [ranges.between(found, *bounds) for bounds in self._bounds]

    def copies_of(self, stream: int, held: Ranges) -> Float[np.ndarray, " ranges"]:
        """About how many times training has each of these ranges of one held-out stream."""
        held = held + self._bounds[stream][0]
        copies = self._shingles.copies_of(held)
        return np.maximum(copies, self._prompts.copies_of(held)) if self._prompts else copies

    def twins_in(self, training: Stream, held: Sequence[Ranges]) -> Ranges:
        pairs = zip(held, self._bounds, strict=True)
        wanted = ranges.union(*(each + start for each, (start, _) in pairs))
        found = self._shingles.twins_in(training, wanted)
        if self._prompts:
            found = ranges.union(found, self._prompts.twins_in(training, wanted))
        return found
