"""The letters that tokens spell, and hashes of their shingles: runs of 32 letters.

Only letters, digits and pictographs count, without case or accents. So spacing, wrapping, quotation
marks and the tokenizer make no difference.
"""

import string
import unicodedata
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from jaxtyping import Int, UInt8, UInt64

from lm.data.leaks.ranges import Offsets
from lm.tokenizer.base import Tokenizer

SHINGLE = 32  # letters, or about seven words
WIDTH = 16  # bytes, which hold nearly any token
SEPARATOR = 0
DROPPED = 255
_ODD = 0x9E3779B97F4A7C15  # Multiplying by it spreads a number's bits upwards.
_FIRST_IDEOGRAPH = "\u3400"

Hashes = UInt64[np.ndarray, " shingles"]
Bytes = UInt8[np.ndarray, " bytes"]


class Speller:
    """Has each id's bytes, with ASCII folded already. Other characters may span several ids."""

    def __init__(self, tokenizer: Tokenizer):
        kept = (string.ascii_letters + string.digits).encode()
        others = bytes(byte for byte in range(128) if byte not in kept)
        pieces = [tokenizer.piece(token) for token in range(tokenizer.vocab_size)]
        self._ends_line = np.array([b"\n" in piece for piece in pieces] + [False])
        spellings = [piece.translate(None, others).lower() for piece in pieces]
        self._ends_line[tokenizer.end_of_text] = True
        for special in tokenizer.special_ids:
            spellings[special] = b""
        spellings[tokenizer.end_of_text] = bytes([SEPARATOR])
        spellings.append(b"")  # for `TokenStream.read`'s id that is no text
        self._lengths = np.array(list(map(len, spellings)), np.int32)
        self._beginnings = np.array(spellings, f"S{WIDTH}").view(f"V{WIDTH}")
        self._spellings = spellings

    def spell(self, ids: Int[np.ndarray, " tokens"]) -> "Letters":
        """Each id writes `WIDTH` bytes, and the next one writes over what was only padding."""
        lengths = self._lengths.take(ids)
        ends = np.cumsum(lengths, dtype=np.intp)
        data = np.empty(ends[-1] + WIDTH, np.uint8)
        places = np.ndarray(ends[-1] + 1, self._beginnings.dtype, data, strides=(1,))
        places[ends - lengths] = self._beginnings.take(ids)
        for n in np.flatnonzero(lengths > WIDTH).tolist():
            data[ends[n] - lengths[n] : ends[n]] = memoryview(self._spellings[ids[n]])
        letters, dropped = _fold_beyond_ascii(data[: ends[-1]])
        line_ends = ends[self._ends_line.take(ids)]
        return Letters(letters, line_ends - np.searchsorted(dropped, line_ends), ends, dropped)


@dataclass(frozen=True)
class Letters:
    letters: Bytes  # with a separator before each text
    _line_ends: Offsets
    _token_ends: Offsets  # in bytes, before any were dropped
    _dropped: Offsets

    @cached_property
    def edges(self) -> Offsets:
        """Text n lies between edges n and n + 1, which are separators or just outside."""
        return np.concatenate(
            [[-1], np.flatnonzero(self.letters == SEPARATOR), [len(self.letters)]]
        )

    def text_at(self, positions: Offsets) -> Offsets:
        return np.searchsorted(self.edges, positions, "right") - 1

    def line_around(self, positions: Offsets) -> Offsets:
        """The length of the line that holds each of these shingles, or else of all the letters."""
        ends = np.concatenate([[0], self._line_ends, [len(self.letters)]])
        line = np.searchsorted(self._line_ends, positions, "right")
        is_within = positions + SHINGLE <= ends[line + 1]
        return np.where(is_within, np.diff(ends)[line], len(self.letters))

    def token_at(self, positions: Offsets) -> Offsets:
        letters_before_each = self._dropped - np.arange(len(self._dropped))
        places = positions + np.searchsorted(letters_before_each, positions, "right")
        return np.where(positions < 0, 0, np.searchsorted(self._token_ends, places, "right"))

    def shingles(self, stride: int) -> tuple[Offsets, Hashes]:
        """About one in `stride`, chosen by their own letters, so that copies choose the same.

        Each text's first and last are chosen too, so that a short text has some.
        """
        count = len(self.letters)
        padded = np.concatenate([self.letters, np.full(SHINGLE, DROPPED, np.uint8)])
        beginnings = np.ndarray(count, "<u4", padded, strides=(1,)) * np.uint32(_ODD >> 32)
        is_chosen = beginnings <= np.uint32(2**32 // stride - 1)
        starts, stops = self.edges[:-1] + 1, self.edges[1:]
        starts, stops = starts[starts + SHINGLE <= stops], stops[starts + SHINGLE <= stops]
        is_chosen[starts] = is_chosen[stops - SHINGLE] = True

        positions = np.flatnonzero(is_chosen)
        windows = np.ndarray(count, f"V{SHINGLE}", padded, strides=(1,))[positions]
        hashes = np.zeros(len(positions), np.uint64)
        for word in windows.view("<u8").reshape(-1, SHINGLE // 8).T:
            hashes += word
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(_ODD)
        return positions, hashes


def _fold_beyond_ascii(data: Bytes) -> tuple[Bytes, Offsets]:
    """Each such character is folded where it lies. Also gives the places of the bytes that go."""
    high = np.flatnonzero(data >= 0x80)
    if not len(high):
        return data, high
    leads = high[data[high] >= 0xC0]
    padded = np.concatenate([data, np.zeros(4, np.uint8)])
    sizes = np.select([data[leads] >= 0xF0, data[leads] >= 0xE0], [4, 3], 2)  # of UTF-8, in bytes
    characters = np.ndarray(len(data), "<u4", padded, strides=(1,))[leads] & ((1 << 8 * sizes) - 1)
    distinct, which = np.unique(characters, return_inverse=True)
    folded = np.frombuffer(b"".join(map(_fold, distinct.tolist())), np.uint8).reshape(-1, 4)[which]
    data[high] = DROPPED
    for n in range(4):
        is_kept = folded[:, n] != DROPPED
        data[leads[is_kept] + n] = folded[is_kept, n]
    return data[data != DROPPED], high[data[high] == DROPPED]


@lru_cache(maxsize=1 << 16)
def _fold(character: int) -> bytes:
    """Four bytes for a character's UTF-8: one a letter, or three an ideograph, which says more."""
    encoded = character.to_bytes(4, "little").rstrip(b"\0")
    try:
        text = encoded.decode()
    except UnicodeDecodeError:
        text = ""
    codes: list[int] = []
    for letter in unicodedata.normalize("NFKD", text).casefold():
        if letter.isascii():
            if letter.isalnum():
                codes.append(ord(letter))
        elif letter.isalnum() or unicodedata.category(letter) == "So":
            digits = 3 if letter >= _FIRST_IDEOGRAPH else 1
            codes += [128 + ord(letter) // 127**n % 127 for n in range(digits)]
    return bytes(codes[: len(encoded)]).ljust(4, bytes([DROPPED]))
