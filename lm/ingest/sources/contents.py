"""The documents in one file, whatever it holds: text, a table, or text in some wrapping."""

import re
from collections.abc import Callable, Iterable, Iterator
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
from lm.ingest.sources.base import Document, OtherFile, Reading
from lm.ingest.summary import Tally
from lm.tokenizer.bpe import without_surrogates

# What `datasets` saves beside the rows, each with a key that it always has.
_DESCRIPTIONS = {
    "state.json": b'"_data_files"',
    "dataset_info.json": b'"features"',
    "dataset_dict.json": b'"splits"',
}
NO_TABLES = "files that are no tables, and so hold no examples"
_BLOBS = "Base64 data, such as pictures, was left out of the text"
_CACHED_STEP = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def file_documents(
    path: File, start: bytes, named: bool, reading: Reading, tally: Tally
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
        table = None if kind else detection.table_kind(path, suffix, start, named, reading)
        if table == detection.OTHER_JSON:
            table = None
            kind = kind_of("", start) or JSON_FILES
        if table:
            yield from _from_table(path, table, named, reading, tally)
        else:
            yield from reading.read_other_file(OtherFile(path, start, kind, named), tally)
    except NoSuchColumn as error:
        raise UserError(f"{error} {reading.advice}; {columns.OR_EXCLUDE}") from None
    except BinaryFile as error:
        if name.lower().endswith(compression.SUFFIXES) and not compression.is_compressed(path):
            raise compression.damaged(path, "it does not begin as its name says") from None
        if named:
            raise UserError(str(error)) from None
        tally.skipped("binary files", str(path))


def text_documents(file: OtherFile, data: DataConfig, tally: Tally) -> Iterable[Document]:
    """The text of a file that is no table, taken out of any wrapping."""
    kind = file.kind
    if kind is None or (kind.is_markup and not data.extract):
        return [_from_text(file.path, file.start, data, tally)]
    if kind.read is None:
        _leave_out(file, f"{kind.name}; to use them, {kind.way_on}", tally)
        return []
    if kind.is_binary and not data.extract:
        _leave_out(file, f"{kind.name}; to use them, do without --no-extract", tally)
        return []
    return _extracted(file.path, kind, data, tally)


def pass_over(file: OtherFile, data: DataConfig, tally: Tally) -> None:
    """For a reading that takes only tables."""
    kind = file.kind
    if kind is None or kind.read is not None:
        tally.skipped(NO_TABLES, str(file.path))
    elif not file.is_named:
        tally.skipped(kind.name, str(file.path))
    elif kind.is_markup and not data.extract:
        tally.skipped(NO_TABLES, str(file.path))
    else:
        _leave_out(file, f"{kind.name}; to use them, {kind.way_on}", tally)


def _leave_out(file: OtherFile, reason: str, tally: Tally) -> None:
    if file.is_named:
        raise UserError(f"{file.path}: lm leaves out {reason}.")
    tally.skipped(reason, str(file.path))


def _from_table(
    path: File, kind: str, named: bool, reading: Reading, tally: Tally
) -> Iterator[Document]:
    guessing = not reading.columns
    rows = read_rows(path, reading.wanted_columns, reading.data.encoding, tally, guessing, kind)
    found = columns.row_documents(rows, reading, tally, str(path))
    try:
        first = list(islice(found, 1))
    except UserError as error:
        # Most workbooks that lie among documents are budgets and lists.
        is_workbook = FORMATS[kind] is FORMATS[".xlsx"] and not isinstance(error, BrokenRow)
        is_no_corpus = is_workbook or isinstance(error, columns.NoWords)
        if named or not guessing or not is_no_corpus:
            raise
        reading.meet_unclear_table(path, error, tally)
        return
    if not table_format(path):
        tally.note("Read as tables, by their content", path)
    yield from chain(first, found)


def _from_text(path: File, start: bytes, data: DataConfig, tally: Tally) -> Document:
    place = str(path)
    if is_shifting(data.encoding) or (text := short_text(start)) is None:
        pieces = partial(_pieces, path, find_encoding(path, data.encoding, tally))
        return _cleaned(pieces, place, tally) if data.extract else Document(place, pieces)
    return _document(text, place, tally) if data.extract else Document.of(text, place)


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


def _extracted(path: File, kind: FileKind, data: DataConfig, tally: Tally) -> Iterator[Document]:
    assert kind.read
    with compression.reading(path):
        for text, place in kind.read(path, ReadOptions((), data.encoding, tally, False)):
            yield _document(without_surrogates(text), place, tally)


def _describes_a_data_set(name: str, start: bytes) -> bool:
    key = _DESCRIPTIONS.get(name)
    return key in start if key else bool(_CACHED_STEP.fullmatch(name))
