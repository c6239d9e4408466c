"""The documents in one file, whatever it holds: text, a table, a page, or a PDF."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile

from lm.config.schema import DataConfig
from lm.data.readers import extraction
from lm.data.readers.compression import content_suffix, read_start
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
from lm.data.store.tally import Tally
from lm.errors import UserError

# Any other ending, such as .py or .ipynb, says that the file is no table.
_SAYS_NOTHING = re.compile(
    r"|\.(te?xt|data?|raw|train|test|valid|val|dev|out|bak|orig|jl|jsonlines|tab)|.*[\d_-].*"
)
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
    is_new = config.recipe > 1
    if is_new and not named and _describes_a_data_set(path, start):
        tally.skipped("files that only describe a data set", str(path))
        return
    try:
        if kind := _table_kind(path, start, named, config, tally):
            wanted, guessing = columns.wanted(config), not columns.named(config)
            rows = read_rows(path, wanted, config.encoding, tally, guessing, kind, config.recipe)
            found = columns.row_documents(rows, config, tally, str(path))
            # Earlier releases passed over such a file, so it must not stop a folder now.
            is_optional = is_new and not named and not _was_a_table(path, config)
            yield from _unless_unusable(found, config, tally) if is_optional else found
            if not table_format(path):
                tally.note("Read as tables, by their content", path)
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
            elif _MARKUP.match(start[:200]) or (
                config.extract and content_suffix(path) in _PAGE_PARTS
            ):
                tally.note("Markup was read as it is; convert it, or use --exclude", path)
            yield document
    except NoSuchColumn as error:
        raise UserError(f"{error} {columns.advice(config)}") from None
    except BinaryFile:
        if start.startswith(OTHER_ARCHIVES):
            if named:
                raise UserError(f"{path}: lm reads zip and tar archives only. Unpack it.") from None
            tally.skipped("7z and RAR archives, which lm cannot open", str(path))
        elif content_suffix(path) in _OFFICE:
            if named:
                raise UserError(f"lm cannot read {path}. Save it as CSV, text or .docx.") from None
            tally.skipped(
                "office files, which must first be saved as CSV, text or .docx", str(path)
            )
        elif named:
            raise
        else:
            tally.skipped("binary files", str(path))


def tolerates(config: DataConfig) -> bool:
    """Whether a command of an earlier release could have had these options."""
    return not (config.template or config.extract or config.has_examples)


def _was_a_table(path: File, config: DataConfig) -> bool:
    kind = table_format(path)
    return kind not in (None, ".arrow", ".feather") and (
        kind != ".json" or _lists_objects(path, config)
    )


def _unless_unusable(
    found: Iterator[Document], config: DataConfig, tally: Tally
) -> Iterator[Document]:
    try:
        first = list(islice(found, 1))
    except UserError as error:
        if not tolerates(config):
            raise
        tally.unreadable(error)
        return
    yield from chain(first, found)


def _whole(path: File, start: bytes, config: DataConfig, tally: Tally) -> Document:
    if not is_shifting(config.encoding) and (text := short_text(start)) is not None:
        return Document.of(text, str(path))
    return Document(
        str(path),
        partial(_pieces, path, find_encoding(path, config.encoding, tally, config.recipe)),
    )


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
        if (
            named
            or kind != ".json"
            or _lists_objects(path, config)
            or _has_text(path, config, kind)
        ):
            return kind
    elif config.recipe > 1 and _SAYS_NOTHING.fullmatch(suffix := content_suffix(path)):
        may_be_prose = suffix in (".txt", ".text", ".raw")
        kind = sniff_format(start, columns.named(config) or ["text"] * (not may_be_prose))
        if kind == ".csv":
            return kind if _has_text(path, config, kind) else None
        if kind != ".json" or _has_text(path, config, kind, is_strict=may_be_prose):
            return kind
        if not suffix and len(_first_objects(path, config)) > 1:
            return kind
    if kind:
        tally.note("JSON with no table of text in it was read as it is", path)
    return None


def _lists_objects(path: File, config: DataConfig) -> bool:
    rows, wanted = _first_objects(path, config), columns.named(config) or columns.TEXT_COLUMNS
    return len(rows) > 1 or any(row.has(column) for row in rows for column in wanted)


def _first_objects(path: File, config: DataConfig) -> list[Row]:
    rows: list[Row] = []
    with suppress(UserError):
        options = ReadOptions((), config.encoding, Tally(False), False, config.recipe)
        objects = takewhile(lambda f: isinstance(f.value, dict), read_json_values(path, options))
        rows.extend(Row(found.value, found.place) for found in islice(objects, 2))
    return rows


def _has_text(path: File, config: DataConfig, kind: str, is_strict: bool = False) -> bool:
    """By its first rows. Prose can pass for a CSV, so one of those needs several, all alike."""
    if config.recipe == 1:
        return False
    wanted, is_named = columns.wanted(config), bool(columns.named(config))
    tally = Tally(skip_broken=not is_strict and (is_named or kind != ".csv"))
    rows: list[Row] = []
    try:
        found = read_rows(path, wanted, config.encoding, tally, not is_named, kind)
        rows.extend(islice(found, columns.ROWS_TO_GUESS_FROM))
    except UserError:
        if is_strict or not (rows[1:] or is_named):
            return False
        if kind == ".csv":  # With a column's name for evidence, its faults are worth telling.
            return is_named
    if kind == ".csv" and not is_named:
        is_ragged = len({len(row.values) for row in rows}) > 1
        if (
            len(rows) < 2
            or is_ragged
            or re.match(rb"(?i)[^\r\n]*(, text|text, )", read_start(path, 200))
        ):
            return False
    return columns.hold_text(rows, config)
