"""The tokenizer itself, and its file."""

import base64
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tiktoken
from jaxtyping import UInt32

from lm.errors import UserError, log
from lm.files import digest, read_versioned, write_json

FORMAT_VERSION = 1
FILE_NAME = "lm-tokenizer.json"
END_OF_TEXT = "<|endoftext|>"

# tiktoken's regex engine overflows its stack on very long runs of white space.
LONGEST_CHUNK = 65_536
# Qwen's and Llama's tokens join punctuation to a newline, so a cut there is the second choice.
_LAST_WORD_END = re.compile(r".*(?:\S(?= )|[^\W_](?=\n))|.*\S(?=\n)", re.DOTALL)
Normalizer = Literal["NFC", "NFD", "NFKC", "NFKD"]


class UnknownCharacters(UserError):
    """Text that a character vocabulary has no ids for."""


def without_surrogates(text: str) -> str:
    """Half a surrogate pair, which UTF-8 cannot hold, becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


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
    special: frozenset[int]  # ids that merges never give; end-of-text is one
    # The rest are for imported models.
    added: frozenset[int] = frozenset()  # special ids that their spelling in a text does give
    normalizer: Normalizer | None = None
    prefix: tuple[int, ...] = ()  # what the model expects before a text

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
        lengths[list(self.special - self.added)] = 1
        return lengths

    def encode(self, text: str) -> list[int]:
        """The end-of-text marker in a text is ordinary text. No prefix is added."""
        return [i for chunk in chunks([text]) for i in self.encode_chunk(chunk).tolist()]

    def encode_chunk(self, chunk: str) -> UInt32[np.ndarray, " tokens"]:
        """The same for one of `chunks`' cuts, with no Python list, so threads run side by side."""
        if not self.added:
            return self._encode_plain(chunk)
        parts = re.split(self._added_pattern, chunk)  # Every other one is an added token.
        encoded = [
            np.array([self._added_ids[part]], np.uint32) if n % 2 else self._encode_plain(part)
            for n, part in enumerate(parts)
        ]
        return np.concatenate(encoded)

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
                frozenset(record.get("added", ())),
                record.get("normalizer"),
                tuple(record.get("prefix", ())),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / FILE_NAME} is damaged ({error!r}).") from None

    def _encode_plain(self, text: str) -> UInt32[np.ndarray, " tokens"]:
        self._check(text)
        if self.normalizer:
            text = unicodedata.normalize(self.normalizer, text)
        try:
            if self._missing_bytes and self._lacks_a_byte(text.encode()):
                return self._encode_dropping_bytes(text)
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        except UnicodeEncodeError:
            return self._encode_plain(without_surrogates(text))

    def _lacks_a_byte(self, data: bytes) -> bool:
        return len(data.translate(None, self._missing_bytes)) < len(data)

    def _encode_dropping_bytes(self, text: str) -> UInt32[np.ndarray, " tokens"]:
        """Transformers drops a byte that has no token, after splitting; tiktoken would panic."""
        import regex

        log.warning("Warning: dropped characters, such as control codes, that have no token.")
        ids: list[int] = []
        for word in regex.findall(self.pattern, text):
            parts = [bytes([byte]) for byte in word.encode().translate(None, self._missing_bytes)]
            while True:
                pairs = (self._ranks.get(a + b) for a, b in pairwise(parts))
                found = [(rank, n) for n, rank in enumerate(pairs) if rank is not None]
                if not found:
                    break
                _, n = min(found)
                parts[n : n + 2] = [parts[n] + parts[n + 1]]
            ids += map(self._ranks.__getitem__, parts)
        return np.array(ids, np.uint32)

    def _check(self, text: str) -> None:
        if self.kind == "char" and (unknown := sorted(set(text) - self._characters)):
            listed = ", ".join(map(repr, unknown[:10])) + (", ..." if len(unknown) > 10 else "")
            raise UnknownCharacters(
                f"The character-level tokenizer has no token for {listed}, which its training text "
                "did not hold."
            )

    def _record(self) -> dict[str, Any]:
        extras = {"added": sorted(self.added), "normalizer": self.normalizer, "prefix": self.prefix}
        return {
            "kind": self.kind,
            "pattern": self.pattern,
            "end_of_text": self.end_of_text,
            "special": sorted(self.special),
            "tokens": [base64.b64encode(token).decode() for token in self.tokens],
        } | {name: value for name, value in extras.items() if value}

    @cached_property
    def _ranks(self) -> dict[bytes, int]:
        return {token: i for i, token in enumerate(self.tokens) if i not in self.special}

    @cached_property
    def _missing_bytes(self) -> bytes:
        return bytes(b for b in range(256) if self.kind == "bpe" and bytes([b]) not in self._ranks)

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return {self.tokens[i].decode(): i for i in self.added}

    @cached_property
    def _added_pattern(self) -> str:
        return f"({'|'.join(map(re.escape, sorted(self._added_ids, key=len, reverse=True)))})"

    @cached_property
    def _encoding(self) -> tiktoken.Encoding:
        # It is never allowed to match, but with no special token tiktoken searches at every byte.
        special = {END_OF_TEXT: self.end_of_text}
        return tiktoken.Encoding(
            self.kind, pat_str=self.pattern, mergeable_ranks=self._ranks, special_tokens=special
        )

    @cached_property
    def _characters(self) -> frozenset[str]:
        return frozenset(t.decode() for i, t in enumerate(self.tokens) if i not in self.special)


def byte_tokenizer() -> Tokenizer:
    return with_end_of_text("bytes", r"(?s).{1,16}", [bytes([byte]) for byte in range(256)])


def character_tokenizer(texts: Iterable[str]) -> Tokenizer:
    seen: set[str] = set()
    for text in texts:
        seen.update(text)
    return with_end_of_text("char", r"(?s).", [character.encode() for character in sorted(seen)])


def with_end_of_text(
    kind: Literal["bpe", "bytes", "char"], pattern: str, tokens: Sequence[bytes]
) -> Tokenizer:
    """A tokenizer of these tokens, and end-of-text after them."""
    last = len(tokens)
    return Tokenizer(kind, pattern, (*tokens, END_OF_TEXT.encode()), last, frozenset([last]))
