"""The alignment of words that an encoder-decoder's cross-attention implies."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from jaxtyping import Float

from lm.tokenizer.base import Tokenizer
from lm.tokenizer.labels import label

START, END = "⟨start⟩", "⟨end⟩"
# Chinese, Japanese and Thai put no spaces between words, so their tokens stay apart.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")


def by_words(
    cross: Float[np.ndarray, "layers heads target_tokens source_tokens"],
    target: Sequence[int],
    source: Sequence[int],
    tokenizer: Tokenizer,
) -> tuple[list[str], list[str], Float[np.ndarray, "layers heads target_words source_words"]]:
    """The target's words, the source's, and the weights between them.

    Those are summed over a source word's tokens, and averaged over a target word's. On each side,
    `cross` has one more token than the ids, for the end.
    """
    target_words, rows = _words(tokenizer, target)
    source_words, columns = _words(tokenizer, source)
    sums = np.add.reduceat(np.add.reduceat(cross, columns, axis=3), rows, axis=2)
    lengths = np.diff([*rows, len(target) + 1]).astype(np.float32)
    return target_words, source_words, sums / lengths[:, None]


def _words(tokenizer: Tokenizer, ids: Sequence[int]) -> tuple[list[str], list[int]]:
    """The words and punctuation, then the end token; and the token at which each starts."""
    pieces = [tokenizer.piece(i) for i in ids]
    starts = [0]
    for n in range(1, len(ids)):
        word = b"".join(pieces[starts[-1] : n]).decode(errors="replace")
        rest = b"".join(pieces[n:]).decode(errors="replace")
        is_inside_a_character = b"\x80" <= pieces[n][:1] < b"\xc0"
        if not (is_inside_a_character or word.isspace() or _joins(word[-1:], rest[:1])):
            starts.append(n)
    if ids:
        starts.append(len(ids))
    words = [b"".join(pieces[start:end]) for start, end in pairwise(starts)]
    return [*(label(word.strip() or word) for word in words), END], starts


def _joins(last: str, first: str) -> bool:
    """Whether two neighbouring characters belong to one word."""
    are_letters = all(c.isalnum() or unicodedata.category(c).startswith("M") for c in last + first)
    return are_letters and not _UNSPACED.match(first)
