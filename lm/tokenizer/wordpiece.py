"""BERT's tokenizer, run by `tokenizers`: each word is cut into the longest pieces that it knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import UInt32
from pydantic import model_validator

from lm.errors import UserError
from lm.files import digest, write_json
from lm.records import Record, validated
from lm.tokenizer.base import FILE_NAME, FORMAT_VERSION, Metadata, Tokenizer
from lm.tokenizer.bpe import without_surrogates
from lm.tokenizer.metadata import read_settings, read_table, spelling_of

INSIDE = "##"  # marks a piece that goes on with a word
NAMED = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}
# The normaliser's options, and their names in tokenizer_config.json.
OPTIONS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}


class Definition(Record):
    tokens: tuple[str, ...]
    named: Mapping[str, int]
    special: tuple[int, ...]
    added: tuple[int, ...] = ()  # words that are found whole, before a text is split
    lowercase: bool = True
    strip_accents: bool | None = None  # by default, with `lowercase`
    handle_chinese_chars: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if missing := [name for name in NAMED if name not in self.named]:
            raise ValueError(f"its {missing[0]} is not among the tokens")
        ids = (*self.named.values(), *self.special, *self.added)
        if beyond := [i for i in ids if not 0 <= i < len(self.tokens)]:
            raise ValueError(f"it names the id {beyond[0]}, which is not among the tokens")
        return self


@dataclass(frozen=True)
class WordPieceTokenizer(Tokenizer):
    """It loses case, spacing and unknown words, so decoding does not give the text back."""

    definition: Definition = field(repr=False)
    metadata: Metadata = field(init=False, compare=False, repr=False)
    kind, prefix = "wordpiece", ()

    def __post_init__(self) -> None:
        named = self.definition.named
        vars(self).update(metadata=Metadata(named=named), end_of_text=named["sep_token"])

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._record())

    @cached_property
    def byte_lengths(self) -> UInt32[np.ndarray, " vocab"]:
        lengths = np.array([len(self.piece(i)) for i in range(len(self.definition.tokens))], "u4")
        lengths[list(self.special_ids)] = 1
        return lengths

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.definition.special)

    @property
    def added_tokens(self) -> Mapping[str, int]:
        found = self.definition
        return {found.tokens[i]: i for i in (*found.special, *found.added)}

    def encode_chunk(self, chunk: str) -> UInt32[np.ndarray, " tokens"]:
        return self.encode_chunks([chunk])[0]

    def encode_chunks(self, texts: Sequence[str]) -> list[UInt32[np.ndarray, " _"]]:
        encoded = self.backend.encode_batch_fast(list(map(without_surrogates, texts)))
        return [np.array(each.ids, np.uint32) for each in encoded]

    def piece(self, token: int) -> bytes:
        spelling = self.definition.tokens[token]
        return (spelling[len(INSIDE) :] if spelling.startswith(INSIDE) else f" {spelling}").encode()

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **self._record()})

    @cached_property
    def backend(self) -> Any:
        import tokenizers

        found = self.definition
        vocabulary = {s: i for i, s in enumerate(found.tokens) if i not in found.added}
        unknown = found.tokens[found.named["unk_token"]]
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=unknown))
        options = {name: getattr(found, name) for name in OPTIONS}
        backend.normalizer = tokenizers.normalizers.BertNormalizer(**options)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        backend.decoder = tokenizers.decoders.WordPiece()
        backend.add_special_tokens([found.tokens[i] for i in found.special])
        backend.add_tokens([found.tokens[i] for i in found.added])
        backend.encode_special_tokens = True  # "[SEP]" in a text is text.
        return backend

    def _record(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.definition.model_dump(mode="json")}


def is_wordpiece(folder: Path, record: Mapping[str, Any] | None) -> bool:
    """`record` is its tokenizer.json, if it has one."""
    if record is None:
        return (folder / "vocab.txt").exists()
    model = record["model"]
    return model.get("type") == "WordPiece" or "max_input_chars_per_word" in model


def read_wordpiece(folder: Path, record: Mapping[str, Any] | None) -> WordPieceTokenizer:
    """As in Transformers, tokenizer_config.json has the last word on case and accents."""
    settings = read_settings(folder)
    if record is None:
        kind = str(settings.get("tokenizer_class") or "BertTokenizer")
        if not kind.removesuffix("Fast").endswith("BertTokenizer"):
            raise UserError(f"{folder} has a {kind}, which lm reads only from a tokenizer.json.")
        lines = (folder / "vocab.txt").read_text("utf-8-sig").removesuffix("\n").split("\n")
        tokens, options = dict(enumerate(lines)), {}
        added = read_table(folder / "added_tokens.json")
        described = settings.get("added_tokens_decoder") or {}
        extra = [{"content": spelling, "id": i} for spelling, i in added.items()]
        extra += [token | {"id": int(i)} for i, token in described.items()]
    else:
        _check_steps(record, folder / "tokenizer.json")
        tokens = {i: spelling for spelling, i in record["model"]["vocab"].items()}
        options = {name: record["normalizer"][name] for name in OPTIONS}
        extra = record.get("added_tokens", [])
    options |= {ours: settings[theirs] for ours, theirs in OPTIONS.items() if theirs in settings}
    words = {token["id"] for token in extra if token["id"] not in tokens}
    tokens |= {token["id"]: token["content"] for token in extra}
    ids = {spelling: i for i, spelling in tokens.items()}
    spellings = {name: spelling_of(settings.get(name)) or usual for name, usual in NAMED.items()}
    named = {name: ids[spelling] for name, spelling in spellings.items() if spelling in ids}
    special = {*named.values(), *(token["id"] for token in extra if token.get("special"))}
    definition = options | {
        "tokens": [tokens[i] for i in range(len(tokens))],
        "named": named,
        "special": sorted(special),
        "added": sorted(words - special),
    }
    return WordPieceTokenizer(validated(definition, Definition, f"The tokenizer in {folder}"))


def _check_steps(record: Mapping[str, Any], path: Path) -> None:
    needs: dict[str, dict[str, object]] = {
        "normalizer": {"type": "BertNormalizer", "clean_text": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"continuing_subword_prefix": INSIDE, "max_input_chars_per_word": 100},
    }
    for step, values in needs.items():
        for key, value in values.items():
            if (record.get(step) or {}).get(key) != value:
                raise UserError(
                    f"In {path}, {step}.{key} is not {value}. lm reads only WordPiece tokenizers "
                    "that split text as BERT's does."
                )
