"""Reading JSON Lines, JSON arrays, CSV, TSV and Parquet, a row at a time."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NoReturn, TextIO

from lm.data.rows import BrokenRow, Row, fold
from lm.data.text import BLOCK, open_bytes, open_text
from lm.errors import UserError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
LONGEST_ROW = 16_000_000  # characters
HEADER_LINES = 30  # how far down a header may be
_NO_DELIMITER = "\x1f"
_JSON = json.JSONDecoder(parse_float=str, parse_int=str)  # Numbers are text too: 1.10 is not 1.1.

OnBroken = Callable[[BrokenRow], None]


def _stop(error: BrokenRow) -> NoReturn:
    raise error


def table_format(path: Path) -> str | None:
    suffix = path.suffix.lower()
    return suffix if suffix in FORMATS else None


def read_rows(
    path: Path, columns: Collection[str], encoding: str | None = None, on_broken: OnBroken = _stop
) -> Iterator[Row]:
    """The rows of a table. In CSV, the header is the line that best names `columns`."""
    kind = table_format(path)
    if kind is None:
        raise UserError(f"{path} is not a table that lm reads: {', '.join(FORMATS)}.")
    if kind == ".parquet":
        yield from _parquet_rows(path)
        return
    with open_text(path, encoding) as file:
        if kind in (".csv", ".tsv"):
            yield from _csv_rows(path, _lines(path, file), columns, on_broken)
            return
        head = file.read(4096).lstrip()
        file.seek(0)
        if head.startswith("[") or re.match(r"\{\s*\n", head):
            yield from _json_values(path, file, on_broken)
        else:
            yield from _json_lines(path, _lines(path, file), on_broken)


def _too_long(path: Path, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: the row is longer than {LONGEST_ROW:,} characters, or never ends. "
        "Split it, or save it as a text file, which may have any size."
    )


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 2), ""), start=1):
        if len(line) > LONGEST_ROW + 1:
            raise _too_long(path, number)
        if line != "\x1a":  # DOS's end-of-file mark
            yield line.removeprefix("\ufeff")  # Joined files keep each part's byte-order mark.


def _object_row(value: object, place: str, on_broken: OnBroken) -> Iterator[Row]:
    if isinstance(value, dict):
        yield Row(value, place)
    else:
        on_broken(BrokenRow(f'{place}: a row should be a JSON object, like {{"text": "..."}}.'))


def _json_lines(path: Path, lines: Iterable[str], on_broken: OnBroken) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                value = _JSON.decode(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply").removesuffix(" at")
                on_broken(BrokenRow(f"{place}: this is not valid JSON ({reason})."))
            else:
                yield from _object_row(value, place, on_broken)


def _json_values(path: Path, file: TextIO, on_broken: OnBroken) -> Iterator[Row]:
    """The items of a JSON array, or indented objects one after another, never all in memory."""
    between = re.compile(r"[\s,]*")
    text, at, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        nonlocal text, at
        more = file.read(max(BLOCK, len(text) - at))
        text, at = text[at:] + more, 0
        return bool(more)

    while True:
        gap = between.match(text, at)
        assert gap is not None
        line, at = line + gap.group().count("\n"), gap.end()
        if at == len(text):
            if read_more():
                continue
            if in_array:
                raise UserError(f"{path}, line {line}: the file ends before its array does.")
            return
        if text[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = _JSON.raw_decode(text, at)
        except RecursionError:
            raise UserError(f"{path}, line {line}: the JSON is nested too deeply.") from None
        except json.JSONDecodeError as error:
            where = line + text.count("\n", at, error.pos)
            maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if maybe_cut and len(text) - at > LONGEST_ROW:
                raise _too_long(path, line) from None
            if maybe_cut and read_more():
                continue
            reason = error.msg.removesuffix(" at")
            raise UserError(f"{path}, line {where}: this is not valid JSON ({reason}).") from None
        if end - at > LONGEST_ROW:
            raise _too_long(path, line)
        yield from _object_row(value, f"{path}, line {line}", on_broken)
        line, at = line + text.count("\n", at, end), end


def _find_header(path: Path, head: list[str], columns: Collection[str]) -> tuple[int, str]:
    """The header's line index and its delimiter. Titles and `sep=` lines above it name nothing."""
    wanted = {fold(name) for column in columns for name in (column, column.split(".")[0])}
    best, best_rank = (0, ","), (0, 0)
    for index, line in enumerate(head):
        for delimiter in "\t,;|":
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = {fold(cell) for cell in cells} - {""}
            # A line of one name may be a title; but two equally good lines mean the first.
            rank = (len(names & wanted), min(len(names), 2))
            if rank > best_rank and (rank[0] > best_rank[0] or not best_rank[0]):
                best, best_rank = (index, delimiter if len(cells) > 1 else _NO_DELIMITER), rank
    if not best_rank[0]:
        raise UserError(
            f"{path}, line {best[0] + 1}: the header has no column named "
            f"{' or '.join(columns)}. It reads {head[best[0]].strip()!r:.200}."
        )
    return best


def _csv_rows(
    path: Path, lines: Iterator[str], columns: Collection[str], on_broken: OnBroken
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    head = list(islice(lines, HEADER_LINES))
    if not "".join(head).strip():
        return
    skipped, delimiter = _find_header(path, head, columns)
    reader = csv.reader(
        chain(head[skipped:], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in head[skipped] and delimiter != "\t",
    )
    header: list[str] = []
    while True:
        number = skipped + reader.line_num + 1
        place = f"{path}, line {number}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_long(path, number) from None
            problem = f"{place}: a quotation mark is not closed, or not doubled inside a cell."
            if not header or skipped + reader.line_num > number:
                raise UserError(problem) from None  # It swallowed lines, so rows cannot be told.
            on_broken(BrokenRow(problem))
            continue
        if cells is None:
            return
        if not header:
            header = [cell.strip() for cell in cells]
            twice = [c for c in columns if [fold(name) for name in header].count(fold(c)) > 1]
            if twice:
                raise UserError(f"{place}: more than one column is named {twice[0]}.")
        elif any(cell.strip() for cell in cells[len(header) :]):
            on_broken(
                BrokenRow(
                    f"{place}: {len(cells)} cells, but the header has {len(header)}. "
                    f"Put quotation marks around cells that hold {delimiter!r}."
                )
            )
        elif any(cell.strip() for cell in cells) and (cells != header or len(header) == 1):
            yield Row(dict(zip(header, cells, strict=False)), place)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
            batches = table.iter_batches(batch_size=64, use_threads=False)
            rows = (values for batch in batches for values in batch.to_pylist())
            for number, values in enumerate(rows, start=1):
                yield Row(values, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}).") from None
