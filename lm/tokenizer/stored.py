"""Opening the tokenizer that a run or a store holds."""

from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from lm import upgrades
from lm.errors import UserError
from lm.files import read_json
from lm.records import check_version, validated
from lm.tokenizer.base import FILE_NAME, FORMAT_VERSION, Metadata, Tokenizer
from lm.tokenizer.bpe import BpeTokenizer, StoredBpe, StoredIds
from lm.tokenizer.imported import ImportedTokenizer


class _StoredImport(StoredIds):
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
    stored = dict(validated(record, _StoredImport if is_imported else StoredBpe, path))
    stored["metadata"] = Metadata(**{key: stored.pop(key) for key in vars(Metadata())})
    return ImportedTokenizer(**stored) if is_imported else BpeTokenizer(**stored)
