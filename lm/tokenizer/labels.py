"""Tokens as people can read them, though they may be blank, invisible or half a character."""

import unicodedata
from collections.abc import Sequence
from itertools import accumulate

from lm.tokenizer.base import Tokenizer

_SIGNS = {" ": "␣", "\n": "↵", "\t": "⇥"}


def label(token: bytes) -> str:
    """Of a token alone. Bytes that make no whole character are written as in `\\xe6`."""
    return _visible(token.decode("utf-8", "backslashreplace"))


def label_of(tokenizer: Tokenizer, token: int) -> str:
    """WordPiece keeps no spaces, so its tokens are shown as it spells them, as in `##ing`."""
    if tokenizer.kind == "wordpiece":
        return _visible(tokenizer.spelling(token))
    return label(tokenizer.piece(token))


def labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Of a text's tokens. Each that holds a part of a character shows it whole, as in `日 1/2`."""
    if tokenizer.kind == "wordpiece":
        return [label_of(tokenizer, i) for i in ids]
    pieces = [tokenizer.piece(i) for i in ids]
    owners = [n for n, piece in enumerate(pieces) for _ in piece]  # of each byte
    text = b"".join(pieces).decode("utf-8", "surrogateescape")
    sizes = [len(character.encode("utf-8", "surrogateescape")) for character in text]
    shown = [""] * len(ids)
    parts = [""] * len(ids)
    for character, size, end in zip(text, sizes, accumulate(sizes), strict=True):
        sharers = range(owners[end - size], owners[end - 1] + 1)
        for place, n in enumerate(sharers, start=1):
            shown[n] += character
            if len(sharers) > 1:
                parts[n] += f" {place}/{len(sharers)}"
    return [_visible(characters) + part for characters, part in zip(shown, parts, strict=True)]


def _visible(text: str) -> str:
    def show(character: str) -> str:
        is_hidden = unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zs", "Zl", "Zp")
        return _SIGNS.get(character, f"⟨U+{ord(character):04X}⟩" if is_hidden else character)

    # A combining mark needs something to sit on.
    base = "◌" if text and unicodedata.category(text[0]).startswith("M") else ""
    return base + "".join(map(show, text))
