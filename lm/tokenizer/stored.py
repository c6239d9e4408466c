"""Opening the tokenizer that a run or a store holds."""

from pathlib import Path

from lm.files import read_json
from lm.records import check_version, validated
from lm.tokenizer import bpe, wordpiece
from lm.tokenizer.base import FILE_NAME, Tokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    record = read_json(path := folder / FILE_NAME)
    if isinstance(record, dict) and record.get("kind") == "wordpiece":
        check_version(record, wordpiece.FORMAT_VERSION, path)
        return wordpiece.WordPieceTokenizer(validated(record, wordpiece.Definition, path))
    return bpe.stored_bpe(check_version(record, bpe.FORMAT_VERSION, path), path)
