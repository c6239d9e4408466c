"""The special tokens around a text, or a pair of them, and which token speaks for the whole.

GPT:    first <end> second             read at the last token, the only one that sees them all
BERT:   [CLS] first [SEP] second [SEP] read at [CLS]
XLNet:  first [SEP] second [SEP]       read at the last token: [CLS], if its own file adds that

A tokenizer with no [CLS] or [SEP] uses end-of-text for both, so that one serves all three.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from lm.config.model import Family
from lm.tokenizer.base import MASK, Ids, Tokenizer


class Framed(NamedTuple):
    ids: Int[np.ndarray, " tokens"]
    token_types: Int[np.ndarray, " tokens"]
    read_at: int
    is_cut: bool


@dataclass(frozen=True)
class Frame:
    before: tuple[int, ...]
    between: int
    after: tuple[int, ...]
    reads_first: bool
    blank: int  # the id that stands in the place of a token to be filled in
    last: tuple[int, ...] = ()  # XLNet's [CLS], which has a token type of its own
    after_in_pretraining: tuple[int, ...] = ()

    def size(self, is_pair: bool) -> int:
        """The tokens that it adds."""
        around_one = len(self.before) + len(self.after) + len(self.last)
        return around_one + 1 if is_pair else around_one

    def around(self, texts: Sequence[Ids], limit: int) -> Framed:
        """Texts that are too long lose their ends, and of a pair, the longer goes first."""
        is_pair = len(texts) > 1
        room = limit - self.size(is_pair)
        sizes = [len(text) for text in texts]
        is_cut = sum(sizes) > room
        if is_cut:
            shorter = int(np.argmin(sizes))
            kept = min(sizes[shorter], room // len(sizes))
            sizes = [kept if n == shorter else room - kept for n in range(len(sizes))]

        first = [*self.before, *texts[0][: sizes[0]]]
        parts: list[Sequence[int]]  # by token type
        if is_pair:
            parts = [[*first, self.between], [*texts[1][: sizes[1]], *self.after], self.last]
        else:
            parts = [[*first, *self.after], [], self.last]
        if not any(parts):  # The model needs a token to read.
            parts = [[self.between]]
        ids = np.array([token for part in parts for token in part], np.int32)
        types = np.array([n for n, part in enumerate(parts) for _ in part], np.int32)
        return Framed(ids, types, 0 if self.reads_first else len(ids) - 1, is_cut)


def _gpt_frame(tokenizer: Tokenizer) -> Frame:
    end = tokenizer.end_of_text
    return Frame(tokenizer.prefix, end, (), reads_first=False, blank=end)


def _bert_frame(tokenizer: Tokenizer) -> Frame:
    cls, sep = _cls_and_sep(tokenizer)
    return Frame(
        (cls,), sep, (sep,), reads_first=True, blank=tokenizer.mask_id, after_in_pretraining=(sep,)
    )


def _xlnet_frame(tokenizer: Tokenizer) -> Frame:
    cls, sep = _cls_and_sep(tokenizer)
    last = (cls,) if tokenizer.suffix == (sep, cls) else ()
    return Frame((), sep, (sep,), reads_first=False, blank=tokenizer.end_of_text, last=last)


def _cls_and_sep(tokenizer: Tokenizer) -> tuple[int, int]:
    named = tokenizer.metadata.named
    end = tokenizer.end_of_text
    return named.get("cls_token", end), named.get("sep_token", end)


_FRAMES = {"causal": _gpt_frame, "masked": _bert_frame, "permutation": _xlnet_frame}


def frame_for(family: Family, tokenizer: Tokenizer) -> Frame:
    return _FRAMES[family](tokenizer)


def with_masks(text: str, family: Family, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """A text's ids as in pretraining, and the places of each [MASK] in it."""
    frame = frame_for(family, tokenizer)
    *parts, last = text.split(MASK)
    ids = list(frame.before)
    places = []
    before = ""
    for part in parts:
        # A BPE's token carries the space before its word. As in RoBERTa, [MASK] takes all of it.
        ids += tokenizer.encode_after(before, part.rstrip() if tokenizer.joins_spaces else part)
        places.append(len(ids))
        ids.append(frame.blank)
        before = MASK
    ids += tokenizer.encode_after(before, last)
    return [*ids, *frame.after_in_pretraining], places
