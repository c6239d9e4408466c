"""Rows from an Excel workbook. Every cell is text, as a person would read it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from lm.errors import UserError
from lm.ingest.readers.archives import whole_package
from lm.ingest.readers.compression import reading
from lm.ingest.readers.csv_rows import HEADER_LINES, find_header, refuse_twins
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import ReadOptions, Row, Unusable, fold

Cells = list[str | Unusable]
_HELD_OUT = re.compile(r"(?i)(test|val|valid|validation|dev)([ _-]?(set|data))?")


class _Table(NamedTuple):
    sheet: str
    titles: list[Cells]  # the rows above its header
    header: list[str]
    rows: Iterator[Cells]


def sheet_rows(path: File, options: ReadOptions) -> Iterator[Row]:
    with reading(path):
        for table in _choose(path, options):
            place = f"{path}, sheet {table.sheet}, row"
            for number, cells in enumerate(table.titles, start=1):
                if any(cells):
                    options.listener.skipped("lines above a header", f"{place} {number}")
            refuse_twins(f"{place} {len(table.titles) + 1}", table.header, options.columns)
            for number, cells in enumerate(table.rows, start=len(table.titles) + 2):
                values = dict(zip(table.header, chain(cells, repeat("")), strict=False))
                if list(values.values()) == list(values) and len(values) > 1:
                    options.listener.skipped("repeated headers", f"{place} {number}")
                elif any(str(cell).strip() for cell in cells):
                    yield Row(values, f"{place} {number}", typed=False)
                    continue
                if options.keeps_blank_rows:
                    yield Row({}, f"{place} {number}")


def _choose(path: File, options: ReadOptions) -> list[_Table]:
    """The sheets that have the most of the wanted columns."""
    tables = []
    refused = {}
    for name, rows in _sheets(path, options):
        head = list(islice(rows, HEADER_LINES))
        if not any(map(any, head)) and not any(map(any, rows)):
            continue
        try:
            above = find_header(f"{path}, sheet {name}", _as_lines(head), options, "\t").above
        except UserError as error:
            refused[name] = error
            continue
        header = [str(cell).strip() for cell in head[above]]
        tables.append(_Table(name, head[:above], header, chain(head[above + 1 :], rows)))

    def hits(table: _Table) -> int:
        count = len(set(map(fold, options.columns)) & set(map(fold, table.header)))
        return min(count, 1) if options.guessing else count

    most = max(map(hits, tables), default=0)
    chosen = [table for table in tables if hits(table) == most]
    if refused and not chosen:
        raise next(iter(refused.values()))
    names = [table.sheet for table in chosen]
    if len(chosen) > 1 and any(map(_HELD_OUT.fullmatch, names)):
        raise UserError(
            f"{path}: its sheets ({', '.join(names):.200}) would be read as one table, though one "
            "is held out. Save each as a file of its own."
        )
    if not most and len({frozenset(map(fold, filter(None, t.header))) for t in chosen}) > 1:
        raise UserError(
            f"{path}: it is ambiguous which of its sheets ({', '.join(names):.200}) holds the "
            "text. Name the text's column with --column."
        )
    for name in [*refused, *(table.sheet for table in tables if table.sheet not in names)]:
        options.listener.skipped("sheets that lack the columns", f"{path}, sheet {name}")
    return chosen


def _as_lines(rows: list[Cells]) -> list[str]:
    """As a TSV file would begin, from the first column that is used to the last."""
    used = [n for cells in rows for n, cell in enumerate(cells) if cell] or [0]
    lines = []
    for cells in rows:
        padded = [*cells, *[""] * max(used)][min(used) : max(used) + 1]
        texts = (" ".join(str(cell).replace('"', "'").split())[:200] for cell in padded)
        lines.append("\t".join(texts) + "\n")
    return lines


def _sheets(path: File, options: ReadOptions) -> Iterator[tuple[str, Iterator[Cells]]]:
    from openpyxl import load_workbook

    package, _ = whole_package(path)
    # Programs that write formulas cannot compute them, and ask Excel to do so on opening.
    is_stale = b'fullCalcOnLoad="1"' in zipfile.ZipFile(package).read("xl/workbook.xml")
    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and charts that it drops
    values = load_workbook(package, read_only=True, data_only=True)
    formulas = load_workbook(package, read_only=True, data_only=False)

    def rows(name: str) -> Iterator[Cells]:
        for book in (values, formulas):
            book[name].reset_dimensions()  # Many programs record a wrong size.
        for cells, written in zip(values[name].rows, formulas[name].rows, strict=True):
            pairs = zip(cells, written, strict=True)
            yield [_shown(cell, source.data_type == "f", is_stale) for cell, source in pairs]

    for sheet in values.worksheets:
        if sheet.sheet_state == "visible":
            yield sheet.title, rows(sheet.title)
        else:
            options.listener.skipped("hidden sheets", f"{path}, sheet {sheet.title}")


def _shown(cell: Any, is_formula: bool, is_stale: bool) -> str | Unusable:
    value = cell.value
    if is_formula and cell.data_type == "n" and (value is None or (is_stale and value == 0)):
        return Unusable("a formula that was never computed; open the workbook in Excel and save it")
    if cell.data_type == "e":
        return Unusable(f"the error {value}")
    if value is None:
        return ""
    if isinstance(value, str):
        text = re.sub(r"_x(00[01][0-9A-F])_", lambda escape: chr(int(escape[1], 16)), value)
        return text.replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if cell.number_format.endswith("%"):
        return f"{100 * value:.15g}%"
    if re.fullmatch("0+", cell.number_format) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format))
    return str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel shows 15 digits.
