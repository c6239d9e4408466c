"""The documents in one file, whatever it holds: text, a table, a page, or a PDF."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile

from lm.config.schema import DataConfig
from lm.data.readers import extraction
from lm.data.readers.compression import content_suffix
from lm.data.readers.json_rows import read_json_values
from lm.data.readers.members import File
from lm.data.readers.rows import BrokenRow, NoSuchColumn, ReadOptions, Row
from lm.data.readers.tables import read_rows, sniff_format, table_format
from lm.data.readers.text import (
    BLOCK,
    OTHER_ARCHIVES,
    BinaryFile,
    find_encoding,
    is_shifting,
    open_text,
    short_text,
)
from lm.data.sources import columns
from lm.data.sources.base import Document
from lm.data.store.summary import Tally
from lm.errors import UserError

# Any other ending, such as .py or .ipynb, says that the file is no table.
_SAYS_NOTHING = re.compile(r"|\.(te?xt|data?|raw|train|test|valid|val|dev|out)|.*[\d_-].*")
# What `datasets` saves beside the rows, each with a key that it always has.
_DESCRIPTIONS = {
    "state.json": b'"_data_files"',
    "dataset_info.json": b'"features"',
    "dataset_dict.json": b'"splits"',
}
_CACHED_STEP = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def file_documents(
    path: File, start: bytes, named: bool, config: DataConfig, tally: Tally
) -> Iterator[Document]:
    """`start` is its first bytes. If it was `named`, it is an error that it cannot be used."""
    is_new = config.recipe > 1
    if is_new and not named and _describes_a_data_set(path, start):
        tally.skipped("files that only describe a data set", str(path))
        return
    try:
        if kind := _table_kind(path, start, named, config, tally):
            wanted, guessing = columns.wanted(config), not (config.column or config.template)
            rows = read_rows(path, wanted, config.encoding, tally, guessing, kind)
            yield from columns.row_documents(rows, config, tally, str(path))
        elif is_new and (markup := extraction.kind_of(path, start)) and config.extract:
            yield from _extracted(path, markup, start, config, tally)
        elif is_new and markup in ("PDF", "Word"):
            if named:
                raise UserError(f"{path} is a {markup} file. To read its text, add --extract.")
            tally.skipped("PDF and Word files, whose text --extract would read", str(path))
        else:
            document = _whole(path, start, config, tally)
            if is_new and markup:
                tally.note("HTML was read with its tags; for its text alone, add --extract", path)
            yield document
    except NoSuchColumn as error:
        raise UserError(f"{error} {columns.advice(config)}") from None
    except BinaryFile:
        if start.startswith(OTHER_ARCHIVES):
            if named:
                raise UserError(f"{path}: lm reads zip and tar archives only. Unpack it.") from None
            tally.skipped("7z and RAR archives, which lm cannot open", str(path))
        elif named:
            raise
        else:
            tally.skipped("binary files", str(path))


def _whole(path: File, start: bytes, config: DataConfig, tally: Tally) -> Document:
    if not is_shifting(config.encoding) and (text := short_text(start)) is not None:
        return Document.of(text, str(path))
    return Document(str(path), partial(_pieces, path, find_encoding(path, config.encoding, tally)))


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


def _table_kind(
    path: File, start: bytes, named: bool, config: DataConfig, tally: Tally
) -> str | None:
    """A folder of source code holds JSON that is no table, such as package.json: that is text."""
    if kind := table_format(path):
        if config.recipe == 1 and kind in (".arrow", ".feather"):
            return None
        if named or kind != ".json" or _lists_objects(path, config) or _has_text(path, config):
            return kind
    elif config.recipe > 1 and _SAYS_NOTHING.fullmatch(suffix := content_suffix(path)):
        kind = sniff_format(start, columns.named(config) or ["text"])
        if (
            kind != ".json"
            or _has_text(path, config)
            or (not suffix and _lists_objects(path, config))
        ):
            return kind
    if kind:
        tally.skipped("looking for rows in JSON that is no table, and read it as text", str(path))
    return None


def _lists_objects(path: File, config: DataConfig) -> bool:
    wanted: Collection[str] = columns.named(config) or columns.TEXT_COLUMNS
    rows: list[Row] = []
    with suppress(UserError):
        values = read_json_values(path, ReadOptions((), config.encoding, Tally(False), False))
        objects = takewhile(lambda found: isinstance(found.value, dict), values)
        rows.extend(Row(found.value, found.place) for found in islice(objects, 2))
    return len(rows) > 1 or any(row.has(column) for row in rows for column in wanted)


def _has_text(path: File, config: DataConfig) -> bool:
    if config.recipe == 1:
        return False
    rows: list[Row] = []
    with suppress(UserError):
        found = read_rows(path, columns.wanted(config), config.encoding, Tally(True), kind=".json")
        rows.extend(islice(found, columns.ROWS_TO_GUESS_FROM))
    return columns.hold_text(rows, config)
