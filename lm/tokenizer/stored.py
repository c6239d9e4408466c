"""Opening the tokenizer that a run or a store holds."""

from pathlib import Path

from lm import upgrades
from lm.files import read_json
from lm.records import check_version, validated
from lm.tokenizer import bpe, wordpiece
from lm.tokenizer.base import FILE_NAME, FORMAT_VERSION, Tokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / FILE_NAME
    record = upgrades.tokenizer(check_version(read_json(path), FORMAT_VERSION, path))
    if record.get("kind") == "wordpiece":
        return wordpiece.WordPieceTokenizer(validated(record, wordpiece.Definition, path))
    return bpe.stored_bpe(record, path)
