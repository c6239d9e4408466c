"""Rows from CSV and TSV as spreadsheets save them. Every cell is text, exactly as written."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from lm.data.rows import LONGEST_ROW, BrokenRow, Listener, Row, fold, too_long
from lm.errors import UserError

HEADER_LINES = 30  # how far down a header may be
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_NAME = re.compile(r"[^\W\d][\w.:/#()-]*( [\w.:/#()-]+){0,3}(?<!\.)")
_ONE_NAME = re.compile(r"[^\W\d][\w.-]*\w")


class _Header(NamedTuple):
    above: int  # how many lines come before it
    delimiter: str
    names: list[str]  # those that are not blank


def csv_rows(
    path: Path, lines: Iterator[str], columns: Collection[str], listener: Listener, guessing: bool
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    head = list(islice(lines, HEADER_LINES))
    if not "".join(head).strip() and not any(line.strip() for line in lines):
        return
    above, delimiter, _ = _find_header(path, head, columns, guessing)
    for number, title in enumerate(head[:above], start=1):
        if title.strip(" \t\n,;|"):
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
            header = cells
            _refuse_twins(place, header, columns)
        elif "".join(cells[len(header) :]).strip() or _spills(header, cells):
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


def _spills(header: list[str], cells: list[str]) -> bool:
    """Whether text runs into the nameless columns that spreadsheets leave at the right."""
    named = len(header)
    while named and not header[named - 1].strip():
        named -= 1
    return bool("".join(cells[named:]).strip())


def _refuse_twins(place: str, header: list[str], columns: Collection[str]) -> None:
    names = [fold(name) for name in header]
    for column in columns:
        if names.count(fold(column)) > 1:
            raise UserError(f"{place}: more than one column is named {column}.")


def _readings(head: Sequence[str]) -> Iterator[_Header]:
    """Each way to take one of the first lines as the header, the earliest first."""
    for above, line in enumerate(head):
        for delimiter in ("\t", ",", ";", "|", _ONE_COLUMN):
            cells = _record([line], delimiter)
            names = [cell.strip() for cell in cells if cell.strip()]
            if names and (len(cells) > 1 or delimiter == _ONE_COLUMN):
                yield _Header(above, delimiter, names)


def _record(lines: Sequence[str], delimiter: str) -> list[str]:
    try:
        return next(filter(any, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)), [])
    except csv.Error:
        return []


def _follows_title(head: Sequence[str], title: _Header, header: _Header) -> bool:
    """Whether a blank line sets `header` off from `title`, or their columns differ."""
    between = head[title.above + 1 : header.above]
    if header.above <= title.above or any(line.strip(" \t\n,;|") for line in between):
        return False
    return bool(between) or len(header.names) > len(title.names)


def _find_header(path: Path, head: list[str], columns: Collection[str], guessing: bool) -> _Header:
    wanted = {fold(name) for column in columns for name in (column, column.split(".")[0])}

    def hits(header: _Header) -> int:
        found = wanted.intersection(map(fold, header.names))
        # A cell such as "2" is more likely data than a name, unless all its neighbours are numbers.
        numbered = all(name.isdecimal() for name in header.names)
        return sum(numbered or not name.isdecimal() for name in found)

    def heads_a_table(header: _Header) -> bool:
        below = _record(head[header.above + 1 :], header.delimiter)
        looks_named = all(_NAME.fullmatch(name) for name in header.names)
        return looks_named and 1 < len(header.names) <= len(below)

    readings = list(_readings(head))
    table = next(filter(heads_a_table, readings), None)
    first = table or next(
        (h for h in readings[:1] if _ONE_NAME.fullmatch(head[h.above].strip('"\n ,;\t'))), None
    )
    best = max(readings, key=lambda h: (hits(h), h == table), default=None)
    if guessing and first and best and best.above > first.above:
        # Is that "text" a header below a title, or a cell below the header?
        could_head = heads_a_table(best) if table else len(best.names) == 1
        if hits(first) or not hits(best) or not could_head:
            return first
        if not _follows_title(head, first, best):
            raise UserError(
                f"{path}: it is ambiguous whether line {first.above + 1} or line {best.above + 1} "
                "is the header. Name the text's column with --column."
            )
    if best and hits(best):
        return best
    if guessing and first:
        return first
    shown = table or (readings[0] if readings else _Header(0, ",", []))
    where = f"{path}, line {shown.above + 1}"
    found = f"It reads {head[shown.above].strip()!r:.200}."
    if guessing:
        raise UserError(
            f"{where}: this does not look like a header. {found} Add a header line, or name the "
            "text's column with --column."
        )
    if any(column.isdecimal() for column in columns):
        found += " Columns go by name, not by number: add a header line."
    raise UserError(f"{where}: the header has no column {' or '.join(columns)}. {found}")
