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
    last: tuple[int, ...] = ()  # XLNet's [CLS], which has a token type of its own

    def size(self, is_pair: bool) -> int:
        """The tokens that it adds."""
        return len(self.before) + is_pair + len(self.after) + len(self.last)

    def around(self, texts: Sequence[Ids], limit: int) -> Framed:
        """Texts that are too long lose their ends, and of a pair, the longer goes first."""
        room, sizes = limit - self.size(len(texts) > 1), [len(text) for text in texts]
        if is_cut := sum(sizes) > room:
            shorter = int(np.argmin(sizes))
            kept = min(sizes[shorter], room // len(sizes))
            sizes = [kept if n == shorter else room - kept for n in range(len(sizes))]
        first, *second = (text[:size] for text, size in zip(texts, sizes, strict=True))
        opening = [*self.before, *first, *[self.between] * len(second)]
        ids = [*opening, *(i for text in second for i in text), *self.after, *self.last]
        ids = ids or [self.between]
        types = ((np.arange(len(ids)) >= len(opening)) & bool(second)).astype(np.int32)
        types[len(ids) - len(self.last) :] = 2
        read_at = 0 if self.reads_first else len(ids) - 1
        return Framed(np.array(ids, np.int32), types, read_at, is_cut)


def frame_for(family: Family, tokenizer: Tokenizer) -> Frame:
    if family == "causal":
        return Frame(tokenizer.prefix, tokenizer.end_of_text, (), reads_first=False)
    named, is_bert = tokenizer.metadata.named, family == "masked"
    cls, sep = (named.get(name, tokenizer.end_of_text) for name in ("cls_token", "sep_token"))
    if is_bert:
        return Frame((cls,), sep, (sep,), reads_first=True)
    last = (cls,) if tokenizer.suffix == (sep, cls) else ()
    return Frame((), sep, (sep,), reads_first=False, last=last)


def with_masks(text: str, family: Family, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """A text's ids as in pretraining, and the places of each [MASK] in it."""
    frame, (*parts, last) = frame_for(family, tokenizer), text.split(MASK)
    ids, places, before = list(frame.before), [], ""
    for part in parts:
        # A BPE's token carries the space before its word. As in RoBERTa, [MASK] takes all of it.
        ids += tokenizer.encode_after(before, part.rstrip() if tokenizer.joins_spaces else part)
        places.append(len(ids))
        ids.append(tokenizer.mask_id if family == "masked" else tokenizer.end_of_text)
        before = MASK
    ids += tokenizer.encode_after(before, last)
    return [*ids, *(frame.after if family == "masked" else ())], places
