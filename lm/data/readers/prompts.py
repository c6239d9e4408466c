"""Prompts from files and pipes: one whole, one a line, or a table with a `prompt` column."""

import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from lm.data.readers.compression import read_start
from lm.data.readers.json_rows import as_rows, json_lines
from lm.data.readers.rows import LONGEST_ROW, STRICT, ReadOptions, Row
from lm.data.readers.tables import SNIFFED_BYTES, read_rows, sniff_format, table_format
from lm.data.readers.templates import as_input
from lm.data.readers.text import aligned_lines, bounded_lines, find_encoding, open_text
from lm.errors import UserError

MAX_PIPED = 64_000_000


def read_whole(path: Path, encoding: str | None = None) -> str:
    """One text, without the newline that ends its last line."""
    with _on_disk(path) as saved, open_text(saved, find_encoding(saved, encoding)) as file:
        text = file.read(LONGEST_ROW + 1)
        if len(text) > LONGEST_ROW:
            raise UserError(f"{saved} is longer than {LONGEST_ROW:,} characters, a prompt's limit.")
    return text.removesuffix("\n")


def read_prompts(
    path: Path, encoding: str | None = None, columns: Sequence[str] = (), aligned: bool = False
) -> list[str]:
    """`columns` are a tuned run's. A table may have those in place of `prompt`.

    With `aligned`, blank lines stay, so that answer n is that of line n.
    """

    def prompt_of(row: Row) -> str:
        if not columns or (row.lacks(columns[0]) and row.has("prompt")):
            return row.text("prompt", may_be_empty=True)
        return as_input({name: row.text(name, may_be_empty=True) for name in columns})

    with _on_disk(path) as saved:
        if table_format(saved):
            prompts = list(map(prompt_of, read_rows(saved, [*columns, "prompt"], encoding)))
        else:
            with open_text(saved, found := find_encoding(saved, encoding)) as file:
                lines = list(bounded_lines(saved, file))
            prompts = [line.removesuffix("\n") for line in lines if line.strip()]
            # A pipe has no name to say that it is JSON Lines, so its first line must.
            if prompts and Row({"line": prompts[0]}, f"{saved}, line 1").has("line.prompt"):
                options = ReadOptions(["prompt"], encoding, STRICT, guessing=False)
                rows = as_rows(json_lines(saved, lines, STRICT), options)
                prompts = [row.text("prompt", may_be_empty=True) for row in rows]
            elif prompts and aligned:
                prompts = list(aligned_lines(saved, found))
        if not prompts:
            raise UserError(f"{saved} holds no prompts.")
    return prompts


def read_texts(
    path: Path, encoding: str | None, columns: Sequence[str], is_named: bool
) -> list[list[str]]:
    """For a classifier: each line, or each row's `columns`. Unless `is_named`, `text` will do."""
    spare = [] if is_named or columns[1:] else ["text", "prompt"]

    def texts_of(row: Row) -> list[str]:
        present = [[name] for name in (*columns, *spare) if spare and not row.lacks(name)]
        return [row.text(n, may_be_empty=True) for n in (*present, columns or spare[:1])[0]]

    with _on_disk(path) as saved:
        wanted = [*columns, *spare]
        if kind := table_format(saved) if saved.suffix else _piped_format(saved, wanted):
            texts = list(map(texts_of, read_rows(saved, wanted, encoding, kind=kind)))
        elif is_named or columns[1:]:
            raise UserError(f"{saved} is no table, so it has no column {' and '.join(columns)}.")
        else:
            texts = [[line] for line in aligned_lines(saved, find_encoding(saved, encoding))]
        if not any(text.strip() for parts in texts for text in parts):
            raise UserError(f"{saved} holds no texts.")
    return texts


def _piped_format(path: Path, columns: Sequence[str]) -> str | None:
    """A line that is only a column's name is a text, unless it is the first of several."""
    start = read_start(path, SNIFFED_BYTES)
    lines = start.splitlines()
    headers = lines[: len(lines) > 1] + [line for line in lines if re.search(rb"[,;\t|]", line)]
    return sniff_format(start, ()) or sniff_format(b"\n".join(headers), columns)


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
        (copy := Path(folder, "piped")).write_bytes(data)
        try:
            yield copy
        except UserError as error:
            raise UserError(str(error).replace(str(copy), name)) from None
