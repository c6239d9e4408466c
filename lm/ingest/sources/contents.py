"""The documents in one file, whatever it holds: text, a table, or text in some wrapping."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

from lm.config.data import DataConfig
from lm.errors import UserError
from lm.ingest.readers import compression
from lm.ingest.readers.blobs import may_end_in_a_blob, without_blobs
from lm.ingest.readers.kinds import JSON_FILES, FileKind, kind_of
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import LONGEST_ROW, BrokenRow, NoSuchColumn, ReadOptions
from lm.ingest.readers.tables import FORMATS, read_rows, table_format
from lm.ingest.readers.text import (
    BLOCK,
    BinaryFile,
    find_encoding,
    is_shifting,
    open_text,
    short_text,
)
from lm.ingest.sources import columns, detection
from lm.ingest.sources.base import Document
from lm.ingest.summary import Tally
from lm.tokenizer.bpe import without_surrogates

# What `datasets` saves beside the rows, each with a key that it always has.
_DESCRIPTIONS = {
    "state.json": b'"_data_files"',
    "dataset_info.json": b'"features"',
    "dataset_dict.json": b'"splits"',
}
_BLOBS = "Base64 data, such as pictures, was left out of the text"
_CACHED_STEP = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def file_documents(
    path: File, start: bytes, named: bool, config: DataConfig, tally: Tally
) -> Iterator[Document]:
    """`start` is its first bytes. If it was `named`, it is an error that it cannot be used."""
    name = path.name
    suffix = compression.name_suffix(name)
    if not named and suffix in (".json", ".arrow") and _describes_a_data_set(name, start):
        tally.skipped("files that only describe a data set", str(path))
        return
    if name.startswith("~$"):
        tally.skipped("the lock files of office programs", str(path))
        return
    kind = None if suffix in FORMATS else kind_of(suffix, start)
    try:
        table = None if kind else detection.table_kind(path, suffix, start, named, config)
        if table == detection.OTHER_JSON:
            table, kind = None, kind_of("", start) or JSON_FILES
        if table:
            yield from _from_table(path, table, named, config, tally)
        elif kind and not kind.read and config.has_examples and not named:
            tally.skipped(kind.name, str(path))
        elif kind and not kind.read and (config.extract or not kind.is_markup):
            _leave_out(path, named, f"{kind.name}; to use them, {kind.way_on}", tally)
        elif config.has_examples:
            tally.skipped("files that are no tables, and so hold no examples", str(path))
        elif kind and kind.is_binary and not config.extract:
            _leave_out(path, named, f"{kind.name}; to use them, do without --no-extract", tally)
        elif kind and (config.extract or not kind.is_markup):
            yield from _extracted(path, kind, config, tally)
        else:
            yield _from_text(path, start, config, tally)
    except NoSuchColumn as error:
        raise UserError(f"{error} {columns.advice(config)}") from None
    except BinaryFile as error:
        if name.lower().endswith(compression.SUFFIXES) and not compression.is_compressed(path):
            raise compression.damaged(path, "it does not begin as its name says") from None
        if named:
            raise UserError(str(error)) from None
        tally.skipped("binary files", str(path))


def _leave_out(path: File, named: bool, reason: str, tally: Tally) -> None:
    if named:
        raise UserError(f"{path}: lm leaves out {reason}.")
    tally.skipped(reason, str(path))


def _from_table(
    path: File, kind: str, named: bool, config: DataConfig, tally: Tally
) -> Iterator[Document]:
    wanted, guessing = columns.wanted(config), not columns.named(config)
    rows = read_rows(path, wanted, config.encoding, tally, guessing, kind)
    found = columns.row_documents(rows, config, tally, str(path))
    try:
        first = list(islice(found, 1))
    except UserError as error:
        # Most workbooks that lie among documents are budgets and lists.
        is_workbook = FORMATS[kind] is FORMATS[".xlsx"] and not isinstance(error, BrokenRow)
        is_no_corpus = is_workbook or isinstance(error, columns.NoWords)
        if named or not guessing or config.has_examples or not is_no_corpus:
            raise
        tally.skipped("tables with no clear column of text; to use them, add --column", str(path))
        return
    if not table_format(path):
        tally.note("Read as tables, by their content", path)
    yield from chain(first, found)


def _from_text(path: File, start: bytes, config: DataConfig, tally: Tally) -> Document:
    place = str(path)
    if is_shifting(config.encoding) or (text := short_text(start)) is None:
        pieces = partial(_pieces, path, find_encoding(path, config.encoding, tally))
        return _cleaned(pieces, place, tally) if config.extract else Document(place, pieces)
    return _document(text, place, tally) if config.extract else Document.of(text, place)


def _pieces(path: File, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while piece := file.read(BLOCK):
            yield piece + file.readline(LONGEST_ROW) if may_end_in_a_blob(piece) else piece


def _cleaned(pieces: Callable[[], Iterator[str]], place: str, tally: Tally) -> Document:
    is_noted = False

    def cleaned() -> Iterator[str]:
        nonlocal is_noted
        for piece in pieces():
            if len(text := without_blobs(piece)) < len(piece) and not is_noted:
                tally.note(_BLOBS, place)
                is_noted = True
            yield text

    return Document(place, cleaned)


def _document(text: str, place: str, tally: Tally) -> Document:
    if len(cleaned := without_blobs(text)) < len(text):
        tally.note(_BLOBS, place)
    return Document.of(cleaned, place)


def _extracted(path: File, kind: FileKind, config: DataConfig, tally: Tally) -> Iterator[Document]:
    assert kind.read
    with compression.reading(path):
        for text, place in kind.read(path, ReadOptions((), config.encoding, tally, False)):
            yield _document(without_surrogates(text), place, tally)


def _describes_a_data_set(name: str, start: bytes) -> bool:
    key = _DESCRIPTIONS.get(name)
    return key in start if key else bool(_CACHED_STEP.fullmatch(name))
