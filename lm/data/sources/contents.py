"""The documents in one file, whatever it holds: text, a table, a page, or a PDF."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from lm.config.schema import DataConfig
from lm.data.readers import extraction
from lm.data.readers.compression import content_suffix
from lm.data.readers.members import File
from lm.data.readers.rows import BrokenRow, NoSuchColumn
from lm.data.readers.tables import read_rows, table_format
from lm.data.readers.text import (
    BLOCK,
    OTHER_ARCHIVES,
    BinaryFile,
    find_encoding,
    is_shifting,
    open_text,
    short_text,
)
from lm.data.sources import columns, detection
from lm.data.sources.base import Document
from lm.data.store.tally import Tally
from lm.errors import UserError

# What `datasets` saves beside the rows, each with a key that it always has.
_DESCRIPTIONS = {
    "state.json": b'"_data_files"',
    "dataset_info.json": b'"features"',
    "dataset_dict.json": b'"splits"',
}
_OFFICE = (".xlsx", ".xls", ".ods", ".doc", ".odt", ".epub", ".pptx", ".ppt", ".pages")
_MARKUP = re.compile(
    rb"\W{0,3}(\{\\rtf|<mediawiki|<doc id=|((Date|Message-ID|Subject): .*\n)*MIME-Version)"
)
_PAGE_PARTS = (".css", ".js", ".svg", ".xml")
_CACHED_STEP = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def file_documents(
    path: File, start: bytes, named: bool, config: DataConfig, tally: Tally
) -> Iterator[Document]:
    """`start` is its first bytes. If it was `named`, it is an error that it cannot be used."""
    if not named and _describes_a_data_set(path, start):
        tally.skipped("files that only describe a data set", str(path))
        return
    try:
        if kind := detection.table_kind(path, start, named, config, tally):
            yield from _from_table(path, kind, named, config, tally)
        else:
            yield from _from_text(path, start, named, config, tally)
    except NoSuchColumn as error:
        raise UserError(f"{error} {columns.advice(config)}") from None
    except BinaryFile as error:
        reason, message = "binary files", str(error)
        if start.startswith(OTHER_ARCHIVES):
            reason = "7z and RAR archives, which lm cannot open"
            message = f"{path}: lm reads zip and tar archives only. Unpack it."
        elif content_suffix(path) in _OFFICE:
            reason = "office files, which must first be saved as CSV, text or .docx"
            message = f"lm cannot read {path}. Save it as CSV, text or .docx."
        if named:
            raise UserError(message) from None
        tally.skipped(reason, str(path))


def _from_table(
    path: File, kind: str, named: bool, config: DataConfig, tally: Tally
) -> Iterator[Document]:
    wanted, guessing = columns.wanted(config), not columns.named(config)
    rows = read_rows(path, wanted, config.encoding, tally, guessing, kind)
    found = columns.row_documents(rows, config, tally, str(path))
    first = list(islice(found, 1))
    if not table_format(path):
        tally.note("Read as tables, by their content", path)
    yield from chain(first, found)


def _from_text(
    path: File, start: bytes, named: bool, config: DataConfig, tally: Tally
) -> Iterator[Document]:
    kind = extraction.kind_of(path, start)
    if kind and config.extract:
        yield from _extracted(path, kind, start, config, tally)
        return
    if kind in ("PDF", "Word"):
        if named:
            raise UserError(f"{path} is a {kind} file. To read its text, add --extract.")
        tally.skipped("PDF and Word files, whose text --extract would read", str(path))
        return
    if not is_shifting(config.encoding) and (text := short_text(start)) is not None:
        document = Document.of(text, str(path))
    else:
        encoding = find_encoding(path, config.encoding, tally)
        document = Document(str(path), partial(_pieces, path, encoding))
    if kind:
        tally.note("HTML was read with its tags; for its text alone, add --extract", path)
    elif _MARKUP.match(start[:200]) or (config.extract and content_suffix(path) in _PAGE_PARTS):
        tally.note("Markup was read as it is; convert it, or use --exclude", path)
    yield document


def _pieces(path: File, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        yield from iter(lambda: file.read(BLOCK), "")


def _extracted(
    path: File, kind: extraction.Kind, start: bytes, config: DataConfig, tally: Tally
) -> Iterator[Document]:
    try:
        text = extraction.extract(path, kind, start, config.encoding, tally)
    except BrokenRow as error:
        tally.broken(error, "files")
        return
    if text or kind != "PDF":
        yield Document.of(text, str(path))
    else:
        tally.skipped("PDFs with no text, such as scans, which need OCR", str(path))


def _describes_a_data_set(path: File, start: bytes) -> bool:
    key = _DESCRIPTIONS.get(path.name)
    return key in start if key else bool(_CACHED_STEP.fullmatch(path.name))
