"""Rows from CSV and TSV as spreadsheets save them. Every cell is text, exactly as written."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice, product
from typing import NamedTuple

from lm.data.readers.members import File
from lm.data.readers.rows import (
    LONGEST_ROW,
    BrokenRow,
    NoSuchColumn,
    ReadOptions,
    Row,
    fold,
    too_long,
)
from lm.data.readers.text import bounded_lines, find_encoding, open_text
from lm.errors import UserError

HEADER_LINES = 30  # how far down a header may be
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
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


def csv_rows(path: File, options: ReadOptions) -> Iterator[Row]:
    with open_text(path, find_encoding(path, options.encoding, options.listener)) as file:
        yield from _rows(path, bounded_lines(path, file), options)


def _rows(path: File, lines: Iterator[str], options: ReadOptions) -> Iterator[Row]:
    columns, listener = options.columns, options.listener
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    head = list(islice(lines, HEADER_LINES))
    if not "".join(head).strip() and not any(line.strip() for line in lines):
        return
    above, delimiter, *_ = _find_header(path, head, options)
    for number, title in enumerate(head[:above], start=1):
        if title.strip(_BLANK):
            listener.skipped("lines above a header", f"{path}, line {number}")

    padded = f"{delimiter} " in head[above] and delimiter != "\t"
    taken: list[str] = []  # the lines of the current row
    reader = csv.reader(
        _noting(chain(head[above:], lines), taken),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=padded,
    )
    header: list[str] = []

    def each_is_a_tsv_row() -> bool:
        """Many TSV files quote nothing, so a quotation mark in one is only a character."""
        return delimiter == "\t" and {line.count("\t") + 1 for line in taken} == {len(header)}

    while True:
        place = f"{path}, line {above + reader.line_num + 1}"
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            problem = f"{place}: a quotation mark is not closed, or not doubled inside a cell."
            if not header or len(taken) > 1:
                raise UserError(problem) from None  # It swallowed lines, so rows cannot be told.
            if not each_is_a_tsv_row():
                listener.broken(BrokenRow(problem))
                continue
            cells = taken[0].removesuffix("\n").split("\t")
        if cells is None:
            return
        if len(taken) > 1 and each_is_a_tsv_row():
            raise UserError(
                f"{place}: it is ambiguous whether the quotation mark is text, or opens a cell of "
                f"{len(taken)} lines. Save the table as CSV or JSON Lines."
            )
        if not header:
            header, width = cells, _width(cells)
            _refuse_twins(place, header, columns)
        elif "".join(cells[width:]).strip():
            problem = f"there are more cells than columns. Quote the cells that hold {delimiter!r}"
            listener.broken(BrokenRow(f"{place}: {problem}."))
        elif cells == header and len(header) > 1:
            listener.skipped("repeated headers", place)
        elif "".join(cells).strip():
            yield Row(dict(zip(map(str.strip, header), cells, strict=False)), place, typed=False)


def _noting(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _width(cells: list[str]) -> int:
    """Without the blank columns that spreadsheets leave at the right."""
    return max((n for n, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def _refuse_twins(place: str, header: list[str], columns: Collection[str]) -> None:
    names = [fold(name) for name in header]
    for column in columns:
        if names.count(fold(column)) > 1:
            raise UserError(f"{place}: more than one column is named {column}.")


def _readings(head: Sequence[str]) -> Iterator[_Header]:
    """Each way to take one of the first lines as the header, the earliest first."""
    for (above, line), delimiter in product(enumerate(head), ("\t", ",", ";", "|", _ONE_COLUMN)):
        read = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        [record] = read([line])
        cells = [cell.strip() for cell in record[: _width(record)]]
        if line.strip(_BLANK) and cells and (len(record) > 1 or delimiter == _ONE_COLUMN):
            below = next(filter(None, read(head[above + 1 :])), [])
            yield _Header(above, delimiter, cells, len(cells) > 1 and len(below) > 1)


def _find_header(path: File, head: list[str], options: ReadOptions) -> _Header:
    """The first line that names the wanted columns, or if none does, the first line of names."""
    columns, guessing = options.columns, options.guessing
    wanted = {fold(name) for column in columns for name in (column, column.split(".")[0])}

    def rank(header: _Header) -> tuple[int, bool, bool]:
        found = wanted.intersection(map(fold, header.cells))
        if not "".join(header.cells).isdecimal():  # Among words, "2" is more likely data.
            found = {name for name in found if not name.isdecimal()}
        hits = bool(found) and (header.has_names or not header.above) if guessing else len(found)
        return hits, header.has_names and header.heads_columns, header.has_names

    readings = list(_readings(head))
    header = max(readings, key=rank, default=_Header(0, ",", [""]))
    where = f"{path}, line {header.above + 1}"
    reads = f"It reads {head[header.above].strip()!r:.200}."
    if not guessing and not rank(header)[0]:
        by_name = " Columns go by name, not by number: add a header line."
        reads += by_name * any(column.isdecimal() for column in columns)
        raise NoSuchColumn(f"{where}: the header has no column {' or '.join(columns)}. {reads}")
    if guessing and not any(rank(header)):
        raise UserError(
            f"{where}: this does not look like a header. {reads} Add a header line, or name the "
            "text's column with --column."
        )
    may_be_a_title = len(header.cells) == 1 and not rank(header)[0]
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
    if guessing and rivals and (rivals[1:] or head[rivals[0] + 1].strip(_BLANK)):
        raise _ambiguous(path, rivals[0], header.above)
    return header


def _ambiguous(path: File, first: int, second: int) -> UserError:
    return UserError(
        f"{path}: it is ambiguous whether line {first + 1} or line {second + 1} is the header. "
        "Name the text's column with --column."
    )
