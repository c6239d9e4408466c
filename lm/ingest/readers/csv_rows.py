"""Rows from CSV and TSV as spreadsheets save them. Every cell is text, exactly as written."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice, product, repeat
from typing import NamedTuple

from lm.errors import UserError
from lm.ingest.readers.compression import content_suffix
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import (
    LONGEST_ROW,
    BrokenRow,
    NoSuchColumn,
    ReadOptions,
    Row,
    fold,
    too_long,
)
from lm.ingest.readers.text import bounded_lines, find_encoding, open_text

HEADER_LINES = 30  # how far down a header may be
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_ENOUGH_VOTES = 1000
_BLANK = " \t\n,;|"
_NAME = re.compile(r"[^\W\d][\w.:/#()-]*( [\w.:/#()-]+){0,3}(?<!\.)")


class _Header(NamedTuple):
    above: int  # how many lines come before it
    delimiter: str
    cells: list[str]  # without the blank ones at its end
    heads_columns: bool = False  # It has several cells, and so has the row below it.

    @property
    def has_names(self) -> bool:
        names = list(filter(None, self.cells))
        return all(map(_NAME.fullmatch, names)) and (len(self.cells) > 1 or " " not in names[0])


class _Rank(NamedTuple):
    """How likely a line is to be the header. The fields count in this order."""

    hits: int  # among the wanted columns
    heads_named_columns: bool
    has_names: bool


def csv_rows(path: File, options: ReadOptions) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    encoding = find_encoding(path, options.encoding, options.listener)
    with open_text(path, encoding) as file:
        lines = bounded_lines(path, file)
        head = list(islice(lines, HEADER_LINES))
        if not "".join(head).strip() and not any(line.strip() for line in lines):
            return
        header = find_header(str(path), head, options)
        for number, title in enumerate(head[: header.above], start=1):
            if title.strip(_BLANK):
                options.listener.skipped("lines above a header", f"{path}, line {number}")
        is_tsv = header.delimiter == "\t" or (
            header.delimiter == _ONE_COLUMN and content_suffix(path) == ".tsv"
        )
        is_quoted = not is_tsv or _quotes_its_cells(path, encoding, header.above)
        yield from _rows(path, chain(head[header.above :], lines), header, is_quoted, options)


def _rows(
    path: File, lines: Iterator[str], found: _Header, is_quoted: bool, options: ReadOptions
) -> Iterator[Row]:
    listener = options.listener
    delimiter = found.delimiter
    first = next(lines)
    reader = csv.reader(
        chain([first], lines),
        delimiter=delimiter,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=f"{delimiter} " in first and delimiter != "\t",
    )
    header: list[str] = []
    while True:
        lines_read = reader.line_num
        place = f"{path}, line {found.above + lines_read + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            problem = f"{place}: a quotation mark is not closed, or not doubled inside a cell."
            if not header or reader.line_num > lines_read + 1:
                raise UserError(problem) from None  # It swallowed lines, so rows cannot be told.
            listener.broken(BrokenRow(problem))
            continue
        if cells is None:
            return
        if not header:
            header = cells
            width = _width(cells)
            refuse_twins(place, header, options.columns)
        elif "".join(cells[width:]).strip():
            problem = f"there are more cells than columns. Quote the cells that hold {delimiter!r}"
            listener.broken(BrokenRow(f"{place}: {problem}."))
        elif not is_quoted and len(cells) < width and "".join(cells).count('"') % 2:
            problem = "cells are missing, and this file's other quotation marks are only text"
            listener.broken(BrokenRow(f"{place}: {problem}."))
        elif cells == header and len(header) > 1:
            listener.skipped("repeated headers", place)
            if options.keeps_blank_rows:
                yield Row({}, place)
        elif options.keeps_blank_rows:
            padded = chain(cells, repeat("")) if cells else ()  # A row may lack its last cells.
            yield Row(dict(zip(map(str.strip, header), padded, strict=False)), place, typed=False)
        elif "".join(cells).strip():
            yield Row(dict(zip(map(str.strip, header), cells, strict=False)), place, typed=False)


def _quotes_its_cells(path: File, encoding: str, above: int) -> bool:
    """Whether a TSV's quotation marks are where a program would put them, or are only text."""
    votes: Counter[str] = Counter()
    with open_text(path, encoding) as file:
        lines = islice(bounded_lines(path, file), above, None)
        taken = list[str]()
        if (header := next(lines)).count('"') > 1:
            return True
        width = header.count("\t") + 1
        reader = csv.reader(_noting(lines, taken), delimiter="\t", strict=True)
        while votes["quoted"] + votes["text"] < _ENOUGH_VOTES:
            taken.clear()
            try:
                votes.update(_votes(next(reader), taken, width))
            except csv.Error:
                votes["text"] += 1
            except StopIteration:
                break
        is_from_excel = file.newlines == "\r\n" or votes["quoted comma"] > 2
    if votes["quoted"] or votes["text"]:
        return votes["quoted"] > votes["text"]
    return is_from_excel and not votes["bare comma"]  # Excel quotes each cell that has a comma.


def _votes(cells: list[str], lines: list[str], width: int) -> Iterator[str]:
    """What one record, read as if it were quoted, says of the marks."""
    if not cells:
        return
    raw = lines[0].removesuffix("\n").split("\t")
    if len(lines) > 1 or len(raw) != len(cells):
        are_rows = all(line.count("\t") + 1 == width for line in lines if line.strip())
        yield "quoted" if len(cells) == width and (width == 1 or not are_rows) else "text"
        return
    for written, cell in zip(raw, cells, strict=True):
        if '"' in cell:
            yield "text" if written == cell else "quoted"
        elif "," in cell:
            yield "bare comma" if written == cell else "quoted comma"
        elif written != cell and cell:
            yield "text"


def _noting(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _width(cells: list[str]) -> int:
    """Without the blank columns that spreadsheets leave at the right."""
    return max((n for n, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def refuse_twins(place: str, header: list[str], columns: Collection[str]) -> None:
    names = [fold(name) for name in header]
    for column in columns:
        if names.count(fold(column)) > 1:
            raise UserError(f"{place}: more than one column is named {column}.")


def _readings(head: Sequence[str], delimiters: str) -> Iterator[_Header]:
    """Each way to take one of the first lines as the header, the earliest first."""
    for (above, line), delimiter in product(enumerate(head), delimiters + _ONE_COLUMN):
        read = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        [record] = read([line])
        cells = [cell.strip() for cell in record[: _width(record)]]
        if line.strip(_BLANK) and cells and (len(record) > 1 or delimiter == _ONE_COLUMN):
            below = next(filter(None, read(head[above + 1 :])), [])
            yield _Header(above, delimiter, cells, len(cells) > 1 and len(below) > 1)


def find_header(
    path: str, head: list[str], options: ReadOptions, delimiters: str = "\t,;|"
) -> _Header:
    """The first line that names the wanted columns, or if none does, the first line of names."""
    columns = options.columns
    guessing = options.guessing
    wanted = {fold(name) for column in columns for name in (column, column.split(".")[0])}

    def rank(header: _Header) -> _Rank:
        found = wanted.intersection(map(fold, header.cells))
        if not "".join(header.cells).isdecimal():  # Among words, "2" is more likely data.
            found = {name for name in found if not name.isdecimal()}
        hits = len(found)
        if guessing:  # One usual name is as good as several, if the line could be a header.
            hits = 1 if found and (header.has_names or not header.above) else 0
        return _Rank(hits, header.has_names and header.heads_columns, header.has_names)

    readings = list(_readings(head, delimiters))
    header = max(readings, key=rank, default=_Header(0, ",", [""]))
    where = f"{path}, line {header.above + 1}"
    reads = f"It reads {head[header.above].strip()!r:.200}."
    if not guessing and not rank(header).hits:
        if any(column.isdecimal() for column in columns):
            reads += " Columns go by name, not by number: add a header line."
        raise NoSuchColumn(f"{where}: the header has no column {' or '.join(columns)}. {reads}")
    if guessing and not any(rank(header)):
        raise UserError(
            f"{where}: this does not look like a header. {reads} Add a header line, or name the "
            "text's column with --column."
        )
    may_be_a_title = len(header.cells) == 1 and not rank(header).hits
    if guessing and may_be_a_title:
        after = header.above + 1
        below = next((n for n in range(after, len(head)) if head[n].strip(_BLANK)), after)
        if below > after and any(line.above == below and line.has_names for line in readings):
            raise _ambiguous(path, header.above, below)
    # Unless the user named it, no line above it may pass for a header or a row of the same table.
    rivals = [
        line.above
        for line in readings
        if line.above < header.above and line.delimiter == header.delimiter
        if len(line.cells) >= len(header.cells)
    ]
    if guessing and rivals and (len(rivals) > 1 or head[rivals[0] + 1].strip(_BLANK)):
        raise _ambiguous(path, rivals[0], header.above)
    return header


def _ambiguous(path: str, first: int, second: int) -> UserError:
    return UserError(
        f"{path}: it is ambiguous whether line {first + 1} or line {second + 1} is the header. "
        "Name the text's column with --column."
    )
