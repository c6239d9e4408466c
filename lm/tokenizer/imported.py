"""Any tokenizer.json, kept as it came and run by `tokenizers`."""

import json
import re
import secrets
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import UInt32

from lm.errors import UserError
from lm.files import digest
from lm.tokenizer import equivalents
from lm.tokenizer.base import CONTEXT, Ids, Metadata, Tokenizer, UnknownCharacters, chunks
from lm.tokenizer.bpe import BpeTokenizer, without_surrogates
from lm.tokenizer.bytelevel import MATCHING, Json, is_byte_level, spell, unspell

# `tokenizers` finds every special token in a text, or none. So the copy that runs knows each only
# with this key before it, which no text holds, and which normalisers leave alone.
_KEY = secrets.token_hex(12)
_JOINS_NOTHING = "\ue000"  # a character for private use
_LARGEST_GAP = 65_536  # of ids with no token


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
        return kind_of(self.record["model"])

    @property
    def vocab_size(self) -> int:
        return len(self.spellings)

    @cached_property
    def fingerprint(self) -> str:
        record, named = self.record, self.metadata.named
        if self._tiktoken:
            return self._tiktoken.fingerprint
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
        if self.kind == "wordpiece":
            return True
        return not self._tiktoken and self.decode(self.encode("a")).startswith(" ")

    @cached_property
    def suffix(self) -> tuple[int, ...]:  # type: ignore[override]
        return around(self.record.get("post_processor"))[2]

    @cached_property
    def byte_lengths(self) -> UInt32[np.ndarray, " vocab"]:
        lengths = np.array([len(self.piece(i)) for i in range(self.vocab_size)], np.uint32)
        lengths[list(self._stay_text | self._unknown)] = 1
        return lengths

    def piece(self, token: int) -> bytes:
        spelling, model = self.spellings[token], self.record["model"]
        if self._tiktoken:
            return self._tiktoken.piece(token)
        if self.kind == "wordpiece":
            inside = spelling.removeprefix(model["continuing_subword_prefix"])
            return (f" {spelling}" if inside == spelling else inside).encode()
        if token in self._added_pieces:
            return spelling.encode()
        if self._is_byte_level:
            return unspell(spelling)
        if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        # A decoder treats the first token and the last differently, so this one is neither.
        decoder = self._backend.decoder
        decode = decoder.decode if decoder else " ".join
        left, both, text = map(decode, (["a"], ["a", "a"], ["a", spelling, "a"]))
        return str(text).removeprefix(left).removesuffix(both.removeprefix(left)).encode()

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
        is_fast = list(map(self._is_fast, texts))
        fast = [text for text, flag in zip(texts, is_fast, strict=True) if flag]
        by_tiktoken = iter(self._plain.encode_chunks(fast, [""] * len(fast)) if fast else ())
        rest = [
            ("" if self._tiktoken else before, text)  # Those put no space before a text.
            for before, text, flag in zip(befores, texts, is_fast, strict=True)
            if not flag
        ]
        by_backend = iter(self._continue(rest, self._stay_text))
        return [next(by_tiktoken if flag else by_backend) for flag in is_fast]

    def encode_ordinary(self, text: str) -> list[int]:
        if self._tiktoken:
            return self._tiktoken.encode_ordinary(text)
        return list(self._run([text], self.special_ids)[0].tolist())

    def encode_marked(self, text: str, mark: str, before: str = "") -> list[int]:
        strips = any(token[flag] for token in self.record["added_tokens"] for flag in MATCHING)
        if self._tiktoken and not strips:
            return super().encode_marked(text, mark)
        return list(self._continue([(before, text)], frozenset(), mark)[0].tolist())

    def lost_bytes(self, text: str, ids: Ids | None = None) -> int:
        text, lost = without_surrogates(text), 0
        if self._is_byte_level:
            if not self._missing_bytes:
                return 0
            data = text.encode()
            return len(data) - len(data.translate(None, self._missing_bytes))
        if self._unknown and (ids is None or np.isin([*self._unknown], ids).any()):
            found = self._backend.encode(text)
            spans = zip(self._file_ids[found.ids].tolist(), found.offsets, strict=True)
            lost = sum(len(text[a:b].strip().encode()) for i, (a, b) in spans if i in self._unknown)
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

    def _continue(
        self, pairs: Sequence[tuple[str, str]], as_text: frozenset[int], mark: str = ""
    ) -> list[UInt32[np.ndarray, " _"]]:
        """The ids of each text as it follows another. Alone, it might get a space put before it."""
        tails = [before[-CONTEXT:] for before, _ in pairs]
        wholes = [tail + text for tail, (_, text) in zip(tails, pairs, strict=True)]
        encoded = self._run(wholes, as_text, mark)
        for n in (n for n, tail in enumerate(tails) if tail):
            [head], whole = self._run([tails[n]], as_text, mark), encoded[n]
            if not _starts_with(whole, head):  # A token spans the cut.
                stand_ins = [_JOINS_NOTHING, _JOINS_NOTHING + pairs[n][1]]
                head, whole = self._run(stand_ins, as_text, mark)
            encoded[n] = whole[len(head) :] if _starts_with(whole, head) else whole
        return encoded

    def _run(
        self, texts: Sequence[str], as_text: frozenset[int], mark: str = ""
    ) -> list[UInt32[np.ndarray, " _"]]:
        if not texts:
            return []
        backend = self._backend
        keyed = [self._with_keys(without_surrogates(text), as_text, mark) for text in texts]
        try:
            encoded = backend.encode_batch_fast(keyed)
        except Exception as error:  # It has no narrower type.
            raise UnknownCharacters(f"The tokenizer has no token for some text: {error}.") from None
        return [self._file_ids[each.ids] for each in encoded]

    def _with_keys(self, text: str, as_text: frozenset[int], mark: str) -> str:
        """With the key before each special token that is to give its id."""
        parts = text.split(mark) if mark else [text]
        text, marked = "".join(parts), set(accumulate(map(len, parts[:-1])))
        if as_text >= self.special_ids or not self._spelled.search(text):
            return text
        found, cuts = self._finder.encode(text), []
        for number, (start, end) in zip(found.ids, found.offsets, strict=True):
            spelling = self._found[number]
            token, place = self.added_tokens.get(spelling), text.find(spelling, start, end)
            is_wanted = token in self.special_ids and token not in as_text
            if is_wanted and place >= 0 and place not in marked:
                cuts.append(place)
        return _KEY.join(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))

    def _is_fast(self, text: str) -> bool:
        if self._tiktoken is None or self._spelled.search(text):
            return False
        form = self._tiktoken.normalizer  # Python and `tokenizers` know different Unicode versions.
        is_normal = form is None or unicodedata.is_normalized(form, text)
        return is_normal and not self._plain.lost_bytes(text)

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
    def _added_pieces(self) -> frozenset[int]:
        """An added "é" may have the id of the byte 0xE9. As in `tokenizers`, it decodes as that."""
        known = self.record["model"]["vocab"] if self._is_byte_level else ()
        return self.special_ids | {i for s, i in self.added_tokens.items() if s not in known}

    @cached_property
    def _unknown(self) -> frozenset[int]:
        model = self.record["model"]
        token = model.get("unk_id") if self.kind == "unigram" else model.get("unk_token")
        token = model["vocab"].get(token) if isinstance(token, str) else token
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
        return _as_tiktoken(self.file, json.dumps(self.changes), self.end_of_text, self.prefix)

    @cached_property
    def _plain(self) -> BpeTokenizer:
        assert self._tiktoken
        return replace(self._tiktoken, added=frozenset(), normalizer=None)

    @cached_property
    def _all_added(self) -> list[Json]:
        """The file's added tokens, and as in Transformers, those that the settings only name."""
        listed = {token["id"]: token for token in self.record["added_tokens"]}
        plain = dict.fromkeys((*MATCHING, "normalized"), False) | {"special": True}
        return [
            listed.get(i, plain) | {"id": i, "content": s} for s, i in self.added_tokens.items()
        ]

    @cached_property
    def _finder(self) -> Any:
        """It finds the added tokens by the file's rules, and calls all else unknown."""
        model = {"type": "WordLevel", "vocab": {_KEY: 0}, "unk_token": _KEY}
        added = [token | {"id": n} for n, token in enumerate(self._all_added, start=1)]
        normalizer = self.record.get("normalizer")
        return open_backend({"model": model, "added_tokens": added, "normalizer": normalizer})

    @cached_property
    def _found(self) -> list[str]:
        return [_KEY, *self.added_tokens]

    @cached_property
    def _backend(self) -> Any:
        model = dict(self.record["model"])
        keyed = {s: _KEY + s for s, i in self.added_tokens.items() if i in self.special_ids}
        # Only a BPE's merges cannot reach a special token by its letters.
        if self.kind == "unigram":
            model["vocab"] = [(keyed.get(s, s), score) for s, score in model["vocab"]]
        elif self.kind == "bpe":
            model |= {"dropout": None, "vocab": _filled(model["vocab"])}
        else:
            model["vocab"] = {keyed.get(s, s): i for s, i in _filled(model["vocab"]).items()}
            model["unk_token"] = keyed.get(model["unk_token"], model["unk_token"])
        added = [t | {"content": keyed.get(t["content"], t["content"])} for t in self._all_added]
        unused = dict.fromkeys(("post_processor", "padding", "truncation"))
        return open_backend(self.record | unused | {"model": model, "added_tokens": added})

    @cached_property
    def _file_ids(self) -> UInt32[np.ndarray, " backend_ids"]:
        """The file's id for each of the backend's, which numbers added tokens by itself."""
        ids = np.arange(self.vocab_size + len(self.added_tokens), dtype=np.uint32)
        for spelling, i in self.added_tokens.items():
            ids[
                self._backend.token_to_id(_KEY + spelling if i in self.special_ids else spelling)
            ] = i
        return ids


def open_backend(record: Json) -> Any:
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_str(json.dumps(record))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in Rust is no `Exception`.
        raise UserError(f"The tokenizer is damaged: {error!s:.200}.") from None


def kind_of(model: Json) -> str:
    """Older files do not name their model's type."""
    if isinstance(model["vocab"], list):
        return "unigram"
    if "merges" in model:
        return "bpe"
    return "wordpiece" if "max_input_chars_per_word" in model else "wordlevel"


def spellings_in(record: Json) -> list[str]:
    """Of each id. One that has no token gets a placeholder, which no text gives."""
    vocabulary = record["model"]["vocab"]
    added = {token["content"]: token["id"] for token in record["added_tokens"]}
    if isinstance(vocabulary, list):
        beyond = [s for s in sorted(added, key=added.__getitem__) if added[s] >= len(vocabulary)]
        return [spelling for spelling, _ in vocabulary] + beyond
    vocabulary = _filled(vocabulary | added)
    return sorted(vocabulary, key=vocabulary.__getitem__)


def around(post_processor: Json | None) -> tuple[tuple[int, ...], ...]:
    """The ids that go before a text, between the two of a pair, and after a text."""
    if post_processor is None:
        return (), (), ()
    text = 2**31
    model = {"type": "WordLevel", "vocab": {"a": text}, "unk_token": "a"}
    backend = open_backend({"model": model, "post_processor": post_processor})
    single, pair = backend.encode("a").ids, backend.encode("a", "a").ids
    if single.count(text) != 1:
        raise UserError("The tokenizer's post_processor repeats a text, or leaves it out.")
    place, places = single.index(text), [n for n, i in enumerate(pair) if i == text] or [0]
    return (
        tuple(single[:place]),
        tuple(pair[places[0] + 1 : places[-1]]),
        tuple(single[place + 1 :]),
    )


def _starts_with(ids: UInt32[np.ndarray, " tokens"], head: UInt32[np.ndarray, " fewer"]) -> bool:
    return np.array_equal(ids[: len(head)], head)


def _filled(vocabulary: dict[str, int]) -> dict[str, int]:
    ids = set(vocabulary.values())
    if len(ids) < len(vocabulary):
        raise UserError("The tokenizer gives one id to two tokens.")
    if not ids or min(ids) < 0 or max(ids) > len(ids) + _LARGEST_GAP:
        raise UserError("The tokenizer's ids are missing, negative, or far apart.")
    return vocabulary | {f"<|unused id {i}|>": i for i in range(max(ids)) if i not in ids}


# A command opens the same tokenizer several times: from a model, a run and a store.
@lru_cache(maxsize=2)
def _parsed(file: str) -> Json:
    return dict({"added_tokens": []} | json.loads(file))


@lru_cache(maxsize=2)
def _as_tiktoken(file: str, changes: str, end: int, prefix: tuple[int, ...]) -> BpeTokenizer | None:
    record = _parsed(file) | json.loads(changes)
    return equivalents.as_tiktoken(record, spellings_in(record), end, prefix)
