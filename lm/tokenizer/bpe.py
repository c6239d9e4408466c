"""Byte-pair encoding, run by tiktoken. Bytes and characters are vocabularies with no merges."""

import base64
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import tiktoken
from jaxtyping import UInt32

from lm.errors import UserError
from lm.files import digest
from lm.tokenizer.base import END_OF_TEXT, Ids, Metadata, Tokenizer, UnknownCharacters, chunks
from lm.tokenizer.bytelevel import GPT2_PATTERN, STEPS, added_token, spell
from lm.upgrades import Json

Normalizer = Literal["NFC", "NFD", "NFKC", "NFKD"]
_MOST_LISTED = 10  # of the unknown characters, in an error


@dataclass(frozen=True, eq=False)
class BpeTokenizer(Tokenizer):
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
    metadata: Metadata = field(default_factory=Metadata, repr=False)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._record())

    @cached_property
    def byte_lengths(self) -> UInt32[np.ndarray, " vocab"]:
        lengths = np.array([len(token) for token in self.tokens], np.uint32)
        lengths[list(self.special - self.added)] = 1
        return lengths

    @cached_property
    def added_tokens(self) -> Mapping[str, int]:
        named = self.special.intersection(self.metadata.named.values())
        return {self.decode([i]): i for i in {self.end_of_text, *self.added, *named}}

    @property
    def special_ids(self) -> frozenset[int]:
        return self.special - self.metadata.not_special

    def encode_ordinary(self, text: str) -> list[int]:
        return [i for chunk in chunks([text]) for i in self._encode_plain(chunk).tolist()]

    def encode_chunk(self, chunk: str) -> UInt32[np.ndarray, " tokens"]:
        if not self.added:
            return self._encode_plain(chunk)
        encoded = []
        for n, part in enumerate(re.split(self._added_pattern, chunk)):
            is_added_token = n % 2 == 1
            if is_added_token:
                encoded.append(np.array([self._added_ids[part]], np.uint32))
            else:
                encoded.append(self._encode_plain(part))
        return np.concatenate(encoded)

    def encode_chunks(
        self, texts: Sequence[str], befores: Sequence[str]
    ) -> list[UInt32[np.ndarray, " _"]]:
        """In one call where it can be, since each call must wait for the GIL to come back."""
        is_plain = not (self.added or self.normalizer or self.kind == "char")
        joined = END_OF_TEXT.join(texts)
        if is_plain and joined.count(END_OF_TEXT) == len(texts) - 1 and not self.lost_bytes(joined):
            with suppress(UnicodeEncodeError):
                ids = self._encoding.encode_to_numpy(joined, allowed_special="all")
                cuts = [-1, *np.flatnonzero(ids == self.end_of_text).tolist(), len(ids)]
                if len(cuts) == len(texts) + 1:
                    return [ids[before + 1 : end] for before, end in pairwise(cuts)]
        return super().encode_chunks(texts, befores)

    def piece(self, token: int) -> bytes:
        return self.tokens[token]

    def for_thread(self) -> Self:
        return replace(self)  # Threads that share one of tiktoken's encoders slow each other down.

    def lost_bytes(self, text: str, ids: Ids | None = None) -> int:
        if not self._missing_bytes:
            return 0
        data = text.encode("utf-8", "replace")
        return len(data) - len(data.translate(None, self._missing_bytes))

    def save(self, folder: Path) -> None:
        self._save(folder, self._record())

    def huggingface_record(self) -> Json:
        is_char = self.kind == "char"
        spellings = [
            token.decode() if is_char or i in self.special else spell(token)
            for i, token in enumerate(self.tokens)
        ]
        ordinary = dict.fromkeys(s for i, s in enumerate(spellings) if i not in self.special)
        # tiktoken joins any two neighbours that spell a token, so every such pair is a merge.
        cuts = ([s[:n], s[n:]] for s in ordinary for n in range(1, len(s)))
        # No merge of bytes or characters spans two words, so any split suits them.
        if (steps := STEPS.get(self.pattern if self.kind == "bpe" else GPT2_PATTERN)) is None:
            raise UserError(f"Only lm can split text as this tokenizer does ({self.pattern:.60}).")
        return {
            "version": "1.0",
            "added_tokens": [
                added_token(i, spellings[i], i not in self.metadata.not_special)
                for i in sorted({self.end_of_text, *self.added})
            ],
            "normalizer": {"type": self.normalizer} if self.normalizer else None,
            "pre_tokenizer": None if is_char else {"type": "Sequence", "pretokenizers": steps},
            "post_processor": None,
            "decoder": {"type": "Fuse"} if is_char else steps[-1],
            "model": {
                "type": "BPE",
                # With an unknown-token that is not in the vocabulary, it fails and drops nothing.
                "unk_token": "[a character that this model never saw]" if is_char else None,
                "ignore_merges": self.special <= {self.end_of_text, *self.added},
                "vocab": {spelling: i for i, spelling in enumerate(spellings)},
                "merges": [pair for pair in cuts if pair[0] in ordinary and pair[1] in ordinary],
            },
        }

    def _encode_plain(self, text: str) -> UInt32[np.ndarray, " tokens"]:
        self._check(text)
        if self.normalizer:
            text = unicodedata.normalize(self.normalizer, text)
        if self.lost_bytes(text):  # tiktoken would panic.
            return np.array(self._dropping.encode(without_surrogates(text)).ids, np.uint32)
        try:
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        except UnicodeEncodeError:
            return self._encode_plain(without_surrogates(text))

    def _check(self, text: str) -> None:
        if self.kind == "char" and (unknown := sorted(set(text) - self._characters)):
            listed = ", ".join(map(repr, unknown[:_MOST_LISTED]))
            if len(unknown) > _MOST_LISTED:
                listed += ", ..."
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
        if self.kind != "bpe":
            return b""
        return bytes(byte for byte in range(256) if bytes([byte]) not in self._ranks)

    @cached_property
    def _dropping(self) -> Any:
        """`tokenizers` drops a byte that has no token, and merges what is left."""
        import tokenizers

        record: Json = self.huggingface_record() | {"added_tokens": []}
        record["model"]["vocab"] = {spell(token): i for token, i in self._ranks.items()}
        return tokenizers.Tokenizer.from_str(json.dumps(record))

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return {self.tokens[i].decode(): i for i in self.added}

    @cached_property
    def _added_pattern(self) -> str:
        return f"({'|'.join(map(re.escape, sorted(self._added_ids, key=len, reverse=True)))})"

    @cached_property
    def _encoding(self) -> tiktoken.Encoding:
        # It only parts texts. With no special token, tiktoken would search at every byte.
        special = {END_OF_TEXT: self.end_of_text}
        return tiktoken.Encoding(
            self.kind, pat_str=self.pattern, mergeable_ranks=self._ranks, special_tokens=special
        )

    @cached_property
    def _characters(self) -> frozenset[str]:
        return frozenset(t.decode() for i, t in enumerate(self.tokens) if i not in self.special)


def without_surrogates(text: str) -> str:
    """Half a surrogate pair, which UTF-8 cannot hold, becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def byte_tokenizer() -> BpeTokenizer:
    return with_end_of_text("bytes", r"(?s).{1,16}", [bytes([byte]) for byte in range(256)])


def character_tokenizer(texts: Iterable[str]) -> BpeTokenizer:
    seen: set[str] = set()
    for text in texts:
        seen.update(text)
    return with_end_of_text("char", r"(?s).", [character.encode() for character in sorted(seen)])


def with_end_of_text(
    kind: Literal["bpe", "bytes", "char"], pattern: str, tokens: Sequence[bytes]
) -> BpeTokenizer:
    """A tokenizer of these tokens, and end-of-text after them."""
    last = len(tokens)
    return BpeTokenizer(kind, pattern, (*tokens, END_OF_TEXT.encode()), last, frozenset([last]))
