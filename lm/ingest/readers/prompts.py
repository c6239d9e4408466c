"""Prompts, and texts to classify, from files and pipes: one whole, one a line, or one a row."""

import csv
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

from lm.errors import UserError
from lm.ingest.readers.compression import content_suffix, open_bytes, read_start
from lm.ingest.readers.rows import LONGEST_ROW, STRICT, NoSuchColumn, ReadOptions, Row, fold
from lm.ingest.readers.tables import FORMATS, SNIFFED_BYTES, sniff_format, table_format
from lm.ingest.readers.text import BLOCK, aligned_lines, bounded_lines, find_encoding, open_text

T = TypeVar("T")
MAX_PIPED = 64_000_000
MAX_BLANK = 1_000_000  # lines or rows
# Two or more names, with no space around what parts them, as a sentence would have.
_NAME = r'"?[A-Za-z_][\w.-]*(?: [\w.-]+)?"?'
_HEADER = re.compile(rf"(?:{_NAME})?([,;\t|])(?:{_NAME}\1)*{_NAME}")


def read_whole(path: Path, encoding: str | None = None) -> str:
    """One text, without the newline that ends its last line."""
    with _on_disk(path) as saved, open_text(saved, find_encoding(saved, encoding)) as file:
        text = file.read(LONGEST_ROW + 1)
        if len(text) > LONGEST_ROW:
            raise UserError(f"{saved} is longer than {LONGEST_ROW:,} characters, a prompt's limit.")
    return text.removesuffix("\n")


def has_header(text: str, columns: Sequence[str]) -> bool:
    """Whether a text is a CSV with these columns."""
    first, _, rest = text.partition("\n")
    names = {fold(name).strip('"') for name in re.split(r"[,;\t|]", first)}
    return bool(columns and rest.strip()) and names >= set(map(fold, columns))


def read_prompts(
    path: Path,
    encoding: str | None,
    columns: Sequence[str],
    prompt_of: Callable[[Row], T],
    aligned: bool = False,
) -> list[T | str | None]:
    """A table's header has one of `columns`. Each row gives a prompt, and a blank one None.

    With `aligned`, so does a blank line of plain text, so that answer n is that of line n.
    """
    with _on_disk(path) as saved:
        prompts: list[T | str | None]
        if _is_blank(saved):
            prompts = []
        elif kind := _format(saved, columns):
            rows = _rows(saved, kind, columns, encoding)
            prompts = [prompt_of(row) if row else None for row in rows]
        else:
            lines = _lines(saved, encoding, aligned)
            prompts = [line for line in lines if aligned or line]
        if all(prompt is None for prompt in prompts):
            raise UserError(f"{saved} holds no prompts.")
    return prompts


def read_texts(
    path: Path, encoding: str | None, columns: Sequence[str], is_named: bool
) -> list[Sequence[str] | None]:
    """For a classifier: each line, or each row's `columns`. Unless `is_named`, `text` will do.

    A line or row that lacks a text gives None.
    """
    spare = [] if is_named or len(columns) > 1 else ["text", "prompt"]
    wanted = list(dict.fromkeys([*columns, *spare]))

    def texts_of(row: Row) -> list[str] | None:
        names = columns
        if spare:
            names = [next((name for name in wanted if not row.lacks(name)), wanted[0])]
        texts = [row.text(name, may_be_empty=True) for name in names]
        return texts if all(map(str.strip, texts)) else None

    with _on_disk(path) as saved:
        texts: list[Sequence[str] | None]
        if _is_blank(saved):
            texts = []
        elif kind := _format(saved, wanted):
            texts = [texts_of(row) if row else None for row in _rows(saved, kind, wanted, encoding)]
        elif not spare:
            raise UserError(f"{saved} is no table, so it has no column {' and '.join(columns)}.")
        else:
            texts = [[line] if line else None for line in _lines(saved, encoding, aligned=True)]
        if not any(texts):
            raise UserError(f"{saved} holds no texts.")
    return texts


def _is_blank(path: Path) -> bool:
    with open_bytes(path) as file:
        return not any(block.strip() for block in iter(lambda: file.read(BLOCK), b""))


def _lines(path: Path, encoding: str | None, aligned: bool) -> list[str | None]:
    """A blank one is None."""
    found = find_encoding(path, encoding)
    with open_text(path, found) as file:
        lines = aligned_lines(path, found) if aligned else bounded_lines(path, file)
        texts = (line.removesuffix("\n") if line.strip() else None for line in lines)
        return list(_with_few_blanks(path, texts, lambda text: text is None))


def _rows(
    path: Path, kind: str, columns: Collection[str], encoding: str | None
) -> Iterator[Row | None]:
    """A blank one is None. Empty lines at the table's end are no rows."""
    options = ReadOptions(columns, encoding, STRICT, guessing=False, keeps_blank_rows=True)
    empty_lines = 0
    for row in _with_few_blanks(path, FORMATS[kind](path, options), _is_blank_row):
        if row.values:
            yield from [None] * empty_lines
            yield None if _is_blank_row(row) else row
        empty_lines = 0 if row.values else empty_lines + 1


def _is_blank_row(row: Row) -> bool:
    return all(cell is None or not str(cell).strip() for cell in row.values.values())


def _with_few_blanks(path: Path, items: Iterable[T], is_blank: Callable[[T], bool]) -> Iterator[T]:
    blanks = 0
    for item in items:
        if is_blank(item):
            blanks += 1
        if blanks > MAX_BLANK:
            raise UserError(f"{path} has over {MAX_BLANK:,} blank lines or rows. Remove them.")
        yield item


def _format(path: Path, columns: Sequence[str]) -> str | None:
    """A table's. A pipe has no name to tell it, so its start must."""
    if kind := table_format(path):
        return kind
    start = read_start(path, SNIFFED_BYTES)
    # Its shape is in its ASCII, so no encoding need be known.
    lines = start.replace(b"\0", b"").decode("ascii", "ignore").strip().splitlines()
    if content_suffix(path):
        first = "".join(lines[:1]).lower()
        is_json = first.startswith("{") and any(f'"{fold(name)}"' in first for name in columns)
        return ".jsonl" if is_json else None
    # A line that is only a column's name is a text, unless it is the first of several.
    headers = [line for line in lines if re.search(r"[,;\t|]", line)]
    if len(lines) > 1:
        headers.insert(0, lines[0])
    kind = sniff_format(start, ()) or sniff_format("\n".join(headers).encode(), columns)
    return kind or (".csv" if _has_a_header(lines) else None)


def _has_a_header(lines: Sequence[str]) -> bool:
    """Whether names head rows of as many cells, though none is a column that is wanted."""
    if len(lines) < 2 or not (header := _HEADER.fullmatch(lines[0])):
        return False
    names, *rows = filter(None, csv.reader(lines, delimiter=header[1]))
    return all(len(row) == len(names) for row in rows[:-1] or rows)  # The last may be cut short.


@contextmanager
def _on_disk(path: Path) -> Iterator[Path]:
    """Finding an encoding takes more than one pass, so `-` and pipes are copied to a file."""
    is_stdin = str(path) == "-"
    if not is_stdin and (path.is_file() or not path.exists()):
        yield path
        return
    name = "standard input" if is_stdin else str(path)
    with nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as stream:
        data = stream.read(MAX_PIPED + 1)
    if len(data) > MAX_PIPED:
        raise UserError(f"{name} has over {MAX_PIPED:,} bytes, the limit for a pipe.")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "piped")
        copy.write_bytes(data)
        try:
            yield copy
        except UserError as error:
            message = str(error).replace(str(copy), name)
            if isinstance(error, NoSuchColumn):
                message += " If it is no table, save it as a .txt file."
            raise UserError(message) from None
