"""Keys that near-duplicates share: datatrove's MinHash, with FineWeb's sizes.

A signature is 14 bands of 8 hashes, over a document's runs of five words. Two documents that share
a fraction s of those runs have a band in common with probability 1 - (1 - s^8)^14.
"""

import hashlib
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import regex
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupSignature
from datatrove.utils.text import TextNormConfig
from datatrove.utils.word_tokenizers import WordTokenizer
from jaxtyping import UInt64

# `_BetweenSpaces` removes accents, far sooner. FineWeb makes every number 0, which would leave one
# document of all the sums, logs or tables that have the same words.
_NORMS = TextNormConfig(norm_unicode_diacritics=False, norm_numbers=False)
_CONFIG = MinhashConfig(n_grams=5, num_buckets=14, hashes_per_bucket=8, seed=1, norm_config=_NORMS)
_ACCENTS = regex.compile(r"\p{Mn}+")
_SHINGLES_AT_ONCE = 1024  # Each takes 112 numbers.


class _BetweenSpaces(WordTokenizer):  # type: ignore[misc]
    """By then datatrove has made punctuation into spaces, so spaCy would only take time."""

    def word_tokenize(self, text: str) -> list[str]:
        if not text.isascii():
            text = _ACCENTS.sub("", unicodedata.normalize("NFD", text))
        return text.split()

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]


# It writes to its folder only as a step of a pipeline, which it is not here.
_SIGNER: Any = MinhashDedupSignature("memory://", _CONFIG, language=_BetweenSpaces())


class MinHash:
    """Of one document, which may come in many chunks."""

    def __init__(self) -> None:
        self._bands: UInt64[np.ndarray, "bands hashes"] | None = None

    def add(self, text: str) -> None:
        shingles = _SIGNER.get_shingles(text)
        for first in range(0, len(shingles), _SHINGLES_AT_ONCE):
            some = shingles[first : first + _SHINGLES_AT_ONCE]
            bands = np.array(_SIGNER.get_signature(some), "<u8")
            self._bands = bands if self._bands is None else np.minimum(self._bands, bands)

    def band_keys(self) -> Iterator[bytes]:
        """Sixteen bytes for each band. A document of fewer than five words has none."""
        for number, band in enumerate(() if self._bands is None else self._bands):
            yield hashlib.blake2b(band.tobytes(), digest_size=16, salt=bytes([number])).digest()
