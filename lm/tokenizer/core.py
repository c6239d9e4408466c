"""The tokenizer itself, and its file."""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tiktoken
from jaxtyping import UInt32

from lm.errors import UserError
from lm.files import digest, read_versioned, write_json

FORMAT_VERSION = 1
FILE_NAME = "lm-tokenizer.json"
END_OF_TEXT = "<|endoftext|>"

# tiktoken's regex engine overflows its stack on very long runs of white space.
LONGEST_CHUNK = 65_536
_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


class UnknownCharacters(UserError):
    """Text that a character vocabulary has no ids for."""


def chunks(pieces: Iterable[str]) -> Iterator[str]:
    """Cuts a text at word ends, where no token can span the cut, however it arrived in pieces.

    Only a stretch of `LONGEST_CHUNK` characters with no word end is cut at an arbitrary place.
    """
    pending = ""
    for piece in pieces:
        pending += piece
        start = 0
        while len(pending) - start > LONGEST_CHUNK:
            word_end = _LAST_WORD_END.match(pending, start, start + LONGEST_CHUNK + 1)
            end = word_end.end() if word_end else start + LONGEST_CHUNK
            yield pending[start:end]
            start = end
        pending = pending[start:]
    if pending:
        yield pending


@dataclass(frozen=True)
class Tokenizer:
    """`tokens[i]` holds the bytes of id i. Among a BPE's merges, the lower id goes first."""

    kind: Literal["bpe", "bytes", "char"]
    pattern: str
    tokens: tuple[bytes, ...] = field(repr=False)
    end_of_text: int
    special: frozenset[int]  # ids that text never encodes to; end-of-text is one

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._record())

    @cached_property
    def token_bytes(self) -> UInt32[np.ndarray, " vocab"]:
        """How much text each id stands for. A special one counts as a one-byte separator."""
        lengths = np.array([len(token) for token in self.tokens], np.uint32)
        lengths[list(self.special)] = 1
        return lengths

    def encode(self, text: str) -> list[int]:
        """A marker such as `<|endoftext|>` in the text is ordinary text."""
        ids: list[int] = []
        for chunk in chunks([text]):
            self._check(chunk)
            ids += self._encoding.encode_ordinary(chunk)
        return ids

    def encode_chunk(self, chunk: str) -> UInt32[np.ndarray, " tokens"]:
        """The same for one of `chunks`' cuts, with no Python list, so threads run side by side."""
        self._check(chunk)
        return self._encoding.encode_to_numpy(chunk, disallowed_special=())

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.tokens[i] for i in ids).decode("utf-8", "replace")

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **self._record()})

    @staticmethod
    def load(folder: Path) -> "Tokenizer":
        record = read_versioned(folder / FILE_NAME, FORMAT_VERSION)
        try:
            return Tokenizer(
                record["kind"],
                record["pattern"],
                tuple(base64.b64decode(token, validate=True) for token in record["tokens"]),
                record["end_of_text"],
                frozenset(record["special"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / FILE_NAME} is damaged ({error!r}).") from None

    def _check(self, text: str) -> None:
        if self.kind == "char" and (unknown := sorted(set(text) - self._characters)):
            listed = ", ".join(map(repr, unknown[:10])) + (", ..." if len(unknown) > 10 else "")
            raise UnknownCharacters(
                f"The character-level tokenizer has no token for {listed}, which its training text "
                "did not hold."
            )

    def _record(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "pattern": self.pattern,
            "end_of_text": self.end_of_text,
            "special": sorted(self.special),
            "tokens": [base64.b64encode(token).decode() for token in self.tokens],
        }

    @cached_property
    def _encoding(self) -> tiktoken.Encoding:
        ranks = {token: i for i, token in enumerate(self.tokens) if i not in self.special}
        return tiktoken.Encoding(
            self.kind, pat_str=self.pattern, mergeable_ranks=ranks, special_tokens={}
        )

    @cached_property
    def _characters(self) -> frozenset[str]:
        return frozenset(t.decode() for i, t in enumerate(self.tokens) if i not in self.special)


def with_end_of_text(
    kind: Literal["bpe", "bytes", "char"], pattern: str, tokens: Sequence[bytes]
) -> Tokenizer:
    """A tokenizer of these tokens, and end-of-text after them."""
    last = len(tokens)
    return Tokenizer(kind, pattern, (*tokens, END_OF_TEXT.encode()), last, frozenset([last]))
