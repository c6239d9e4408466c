"""Any tokenizer.json, kept as it came and run by `tokenizers`."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import UInt32

from lm.files import digest
from lm.tokenizer import equivalents
from lm.tokenizer.backend import Backend
from lm.tokenizer.base import Ids, Metadata, Tokenizer, chunks
from lm.tokenizer.bpe import BpeTokenizer, without_surrogates
from lm.tokenizer.bytelevel import MATCHING, is_byte_level, spell, unspell
from lm.tokenizer.contents import algorithm_of, spellings_in, surround_of
from lm.upgrades import Json


@dataclass(frozen=True, eq=False)
class ImportedTokenizer(Tokenizer):
    file: str = field(repr=False)
    changes: Json = field(repr=False)  # the parts of the file that `settings` overrule
    settings: Json = field(repr=False)  # from tokenizer_config.json
    end_of_text: int
    prefix: tuple[int, ...] = ()
    metadata: Metadata = field(default_factory=Metadata, repr=False)
    known_as: str | None = None  # the fingerprint that an earlier format gave it

    @cached_property
    def record(self) -> Json:
        return _parsed(self.file) | self.changes

    @cached_property
    def spellings(self) -> list[str]:
        return spellings_in(self.record)

    @cached_property
    def kind(self) -> str:  # type: ignore[override]
        return algorithm_of(self.record["model"])

    @property
    def vocab_size(self) -> int:
        return len(self.spellings)

    @cached_property
    def fingerprint(self) -> str:
        if self._tiktoken:
            return self._tiktoken.fingerprint
        record = self.record
        named = self.metadata.named
        parts = [record.get(part) for part in ("normalizer", "pre_tokenizer", "model")]
        return (
            self.known_as
            or equivalents.wordpiece_fingerprint(record, self.spellings, named, self.special_ids)
            or digest([*parts, record["added_tokens"], sorted(self._stay_text), self.prefix])
        )

    @cached_property
    def added_tokens(self) -> Mapping[str, int]:
        added = [token["id"] for token in self.record["added_tokens"]]
        ids = (*added, self.end_of_text, *self.metadata.named.values())
        return {self.spellings[i]: i for i in ids}

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.added_tokens.values()) - self.metadata.not_special

    @property
    def joins_spaces(self) -> bool:
        return self.kind != "wordpiece"

    @cached_property
    def adds_space(self) -> bool:
        return self.decode(self.encode("a")).startswith(" ")

    @cached_property
    def suffix(self) -> tuple[int, ...]:  # type: ignore[override]
        return surround_of(self.record.get("post_processor")).after

    @cached_property
    def byte_lengths(self) -> UInt32[np.ndarray, " vocab"]:
        lengths = np.array([len(self.piece(i)) for i in range(self.vocab_size)], np.uint32)
        lengths[list(self._stay_text | self._unknown)] = 1
        return lengths

    def piece(self, token: int) -> bytes:
        spelling = self.spellings[token]
        model = self.record["model"]
        if self.kind == "wordpiece":
            inside = spelling.removeprefix(model["continuing_subword_prefix"])
            return (f" {spelling}" if inside == spelling else inside).encode()
        if token in self.special_ids:
            return spelling.encode()
        if self._is_byte_level:
            return spelling.encode() if token in self._added_words else unspell(spelling)
        if token in self._normalized:  # Under Llama 2's normaliser, it takes the space before it.
            spelling = self._backend.normalize(spelling)
        if model.get("byte_fallback") and (byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling)):
            return bytes.fromhex(byte[1])
        return self._backend.decode_inside(spelling).encode()

    def huggingface_record(self) -> Json:
        return self.record

    def spelling(self, token: int) -> str:
        return self.spellings[token] if self.kind == "wordpiece" else self.decode([token])

    def encode(self, text: str) -> list[int]:
        return self.encode_after("", text)

    def encode_after(self, before: str, text: str) -> list[int]:
        parts = list(chunks([text])) if self._tiktoken else [text]
        encoded = self.encode_chunks(parts, [before] * len(parts))
        return [i for ids in encoded for i in ids.tolist()]

    def encode_chunk(self, chunk: str) -> UInt32[np.ndarray, " tokens"]:
        return self.encode_chunks([chunk], [""])[0]

    def encode_chunks(
        self, texts: Sequence[str], befores: Sequence[str]
    ) -> list[UInt32[np.ndarray, " _"]]:
        if not self._tiktoken:
            return self._backend.encode(list(zip(befores, texts, strict=True)), self._stay_text)
        if all(map(self._is_fast, texts)):
            return self._plain.encode_chunks(texts, befores)
        return [
            self._plain.encode_chunk(text)
            if self._is_fast(text)
            else self._backend.encode([("", text)], self._stay_text)[0]
            for text in texts
        ]

    def encode_ordinary(self, text: str) -> list[int]:
        if self._tiktoken:
            return self._tiktoken.encode_ordinary(text)
        return list(self._backend.encode([("", text)], self.special_ids)[0].tolist())

    def encode_marked(self, text: str, mark: str, before: str = "") -> list[int]:
        strips = any(token[flag] for token in self.record["added_tokens"] for flag in MATCHING)
        if self._tiktoken and not strips and self._is_normal(text):
            return super().encode_marked(text, mark)
        return list(self._backend.encode([(before, text)], frozenset(), mark)[0].tolist())

    def lost_bytes(self, text: str, ids: Ids | None = None) -> int:
        text = without_surrogates(text)
        if self._is_byte_level:
            if not self._missing_bytes:
                return 0
            data = text.encode()
            return len(data) - len(data.translate(None, self._missing_bytes))
        lost = 0
        if self._unknown and (ids is None or np.isin([*self._unknown], ids).any()):
            spans = self._backend.spans(text)
            lost = sum(len(part.strip().encode()) for i, part in spans if i in self._unknown)
        dropped = filter(self._is_dropped, set(text))
        return lost + sum(text.count(c) * len(c.encode()) for c in dropped)

    def for_thread(self) -> Self:
        if not self._tiktoken:
            return self
        other = self.with_metadata()
        vars(other)["_plain"] = self._plain.for_thread()
        return other

    def save(self, folder: Path) -> None:
        keys = ("file", "changes", "settings", "end_of_text", "prefix", "known_as")
        self._save(folder, {key: getattr(self, key) for key in keys})

    def _is_fast(self, text: str) -> bool:
        """Whether tiktoken can encode it with no more than its merges."""
        if self._spelled.search(text) or self._plain.lost_bytes(text):
            return False
        return self._is_normal(text)

    def _is_normal(self, text: str) -> bool:
        """Other text goes to `tokenizers`, whose version of Unicode is not Python's."""
        form = self._tiktoken.normalizer if self._tiktoken else None
        return not form or unicodedata.is_normalized(form, text)

    def _is_dropped(self, character: str) -> bool:
        """White space and accents are not missed: a normaliser means to remove them."""
        if character not in self._dropped:
            is_text = not character.isspace() and unicodedata.category(character)[0] != "M"
            self._dropped[character] = is_text and not self.decode(self.encode(character)).strip()
        return self._dropped[character]

    @cached_property
    def _dropped(self) -> dict[str, bool]:
        return {}

    @cached_property
    def _stay_text(self) -> frozenset[int]:
        """The special tokens that their spelling in a plain text does not give."""
        if self.kind != "bpe":
            return self.special_ids
        added = {token["id"] for token in self.record["added_tokens"]}
        return (self.special_ids - added) | {self.end_of_text}

    @cached_property
    def _added_words(self) -> frozenset[int]:
        """An added "é" may have the id of the byte 0xE9. As in `tokenizers`, it decodes as that."""
        may_be_bytes = () if self._tiktoken else self.record["model"]["vocab"]
        return frozenset(i for s, i in self.added_tokens.items() if s not in may_be_bytes)

    @cached_property
    def _normalized(self) -> frozenset[int]:
        """The added tokens that are looked for after a text is normalised."""
        return frozenset(t["id"] for t in self.record["added_tokens"] if t["normalized"])

    @cached_property
    def _unknown(self) -> frozenset[int]:
        model = self.record["model"]
        is_unigram = self.kind == "unigram"
        token = model.get("unk_id") if is_unigram else model["vocab"].get(model.get("unk_token"))
        return frozenset(() if token is None else [token])

    @cached_property
    def _is_byte_level(self) -> bool:
        return is_byte_level(self.record)

    @cached_property
    def _missing_bytes(self) -> bytes:
        known = set(self.spellings)
        return bytes(byte for byte in range(256) if spell(bytes([byte])) not in known)

    @cached_property
    def _spelled(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.added_tokens)))

    @cached_property
    def _tiktoken(self) -> BpeTokenizer | None:
        """The same tokenizer for tiktoken, if there is one."""
        return _as_tiktoken(self.file, json.dumps(self.changes), self.end_of_text, self.prefix)

    @cached_property
    def _plain(self) -> BpeTokenizer:
        """That one for the texts that are `_is_fast`. It then encodes many in one call."""
        assert self._tiktoken
        return replace(self._tiktoken, added=frozenset(), normalizer=None)

    @cached_property
    def _backend(self) -> Backend:
        return Backend(self.record, self.vocab_size, self.added_tokens, self.special_ids)


# A command opens the same tokenizer several times: from a model, a run and a store.
@lru_cache(maxsize=2)
def _parsed(file: str) -> Json:
    return dict({"added_tokens": []} | json.loads(file))


@lru_cache(maxsize=2)
def _as_tiktoken(file: str, changes: str, end: int, prefix: tuple[int, ...]) -> BpeTokenizer | None:
    record = _parsed(file) | json.loads(changes)
    return equivalents.as_tiktoken(record, spellings_in(record), end, prefix)
