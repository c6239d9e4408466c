"""Checking and opening the tokenizer that a run or a store holds."""

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tiktoken
from pydantic import BeforeValidator, Field, model_validator

from lm import upgrades
from lm.errors import UserError
from lm.files import read_json
from lm.records import Record, check_version, validated
from lm.tokenizer.base import FILE_NAME, FORMAT_VERSION, Metadata, Tokenizer
from lm.tokenizer.bpe import BpeTokenizer, Normalizer
from lm.tokenizer.imported import ImportedTokenizer


def _from_base64(token: object) -> bytes:
    try:
        return base64.b64decode(token, validate=True)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError(f"tokens has {token!r:.60}, which is not base64") from None


class _StoredIds(Record):
    """What every kind of stored tokenizer has."""

    end_of_text: int
    prefix: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    named: Mapping[Annotated[str, Field(pattern="_token$")], int] = {}
    not_special: frozenset[int] = frozenset()
    chat_template: str | None = None

    def check_ids(self, size: int, **others: Iterable[int]) -> None:
        ids = {"end_of_text": [self.end_of_text], "prefix": self.prefix, "ends": self.ends}
        ids |= {"named": [*self.named.values()], "not_special": [*self.not_special]}
        for key, values in (*ids.items(), *others.items()):
            if beyond := [i for i in values if not 0 <= i < size]:
                raise ValueError(f"{key} has the id {beyond[0]}, which is not among the tokens")


class _StoredBpe(_StoredIds):
    kind: Literal["bpe", "bytes", "char"]
    pattern: str
    tokens: tuple[Annotated[bytes, BeforeValidator(_from_base64)], ...]
    special: frozenset[int]
    added: frozenset[int] = frozenset()
    normalizer: Normalizer | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        """tiktoken would panic at each of these, and only once it is used."""
        try:
            probe = {bytes([byte]): byte for byte in range(256)}
            tiktoken.Encoding("", pat_str=self.pattern, mergeable_ranks=probe, special_tokens={})
        except ValueError:
            raise ValueError(
                f"pattern is {self.pattern!r:.60}, which is no regular expression"
            ) from None
        if not self.pattern:
            raise ValueError("pattern is empty")
        self.check_ids(len(self.tokens), special=self.special, added=self.added)
        ordinary = [token for i, token in enumerate(self.tokens) if i not in self.special]
        if len(set(ordinary)) < len(ordinary) or not ordinary:
            raise ValueError("tokens has one twice, or only special ones")
        return self


class _StoredImport(_StoredIds):
    file: str
    changes: dict[str, Any]
    settings: dict[str, Any]
    known_as: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            size = ImportedTokenizer(self.file, self.changes, {}, self.end_of_text).vocab_size
        except (AttributeError, LookupError, TypeError, ValueError, UserError):
            raise ValueError("file is no tokenizer.json") from None
        self.check_ids(size)
        return self


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / FILE_NAME
    record = upgrades.tokenizer(check_version(read_json(path), FORMAT_VERSION, path))
    is_imported = "file" in record
    stored = dict(validated(record, _StoredImport if is_imported else _StoredBpe, path))
    stored["metadata"] = Metadata(**{key: stored.pop(key) for key in vars(Metadata())})
    return ImportedTokenizer(**stored) if is_imported else BpeTokenizer(**stored)
