"""From sources to documents: a text file is one, and so is a row of a table."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lm import hub
from lm.config import DataConfig
from lm.data.rows import LONGEST_ROW, STRICT, BrokenRow, Row, fold
from lm.data.sources import HubDataset, TextSource
from lm.data.summary import Tally
from lm.data.tables import read_rows, table_format
from lm.data.text import BLOCK, BinaryFile, detect_encoding, open_text, read_short_text
from lm.data.walk import Files
from lm.errors import UserError

TEXT_COLUMNS = ("text", "content", "contents", "body", "document", "article", "story", "page")
ROWS_TO_GUESS_FROM = 20
_NOT_TEXT_NAME = re.compile(r"(.*[ _-])?(id|idx|index|url|date|time|timestamp|label|lang(uage)?)|")
_NOT_TEXT_VALUE = re.compile(r"[\d\s.,:/+%eE-]*")
_HUB_ADVICE = "Check hf:owner/name[:config[:split]], or download its files and give those."


@dataclass(frozen=True)
class Document:
    place: str
    pieces: Callable[[], Iterable[str]]  # reads it from the start; a file may outgrow memory

    @staticmethod
    def of(text: str, place: str) -> "Document":
        return Document(place, lambda: (text,))

    def digest(self) -> bytes | None:
        """A hash of the text, or None if it is blank."""
        hasher, blank = hashlib.sha256(), True
        for piece in self.pieces():
            hasher.update(piece.encode())
            blank = blank and not piece.strip()
        return None if blank else hasher.digest()[:16]


# A file, or a shard of a data set. It is read when called, so a resumed build skips it for free.
Unit = Callable[[], Iterator[Document]]


def units(sources: Sequence[TextSource], config: DataConfig, tally: Tally) -> Iterator[Unit]:
    def unit(read: Callable[..., Iterator[Document]], *arguments: object) -> Unit:
        if config.split_on is None:
            return partial(read, *arguments)
        marker = config.split_on
        return lambda: (part for whole in read(*arguments) for part in _split(whole, marker))

    for source in sources:
        if isinstance(source, Files):
            for path in source.walk(STRICT):  # What the walk leaves out is listed by the caller.
                yield unit(_file, Path(path), source.named, config, tally)
        elif isinstance(source, HubDataset):
            dataset = hub.stream_dataset(source.name, source.config, source.split, _HUB_ADVICE)
            for shard in range(dataset.num_shards):
                yield unit(_from_rows, _shard_rows(source.name, dataset, shard), config, tally)
        else:
            yield unit(iter, [Document.of(text, "Python's manual") for text in source.texts()])


def documents(
    sources: Sequence[TextSource], config: DataConfig, tally: Tally
) -> Iterator[Document]:
    for unit in units(sources, config, tally):
        yield from unit()


def _file(path: Path, named: bool, config: DataConfig, tally: Tally) -> Iterator[Document]:
    try:
        if _is_table(path, named, config):
            columns = [config.column] if config.column else TEXT_COLUMNS
            rows = read_rows(path, columns, config.encoding, tally, guessing=not config.column)
            yield from _from_rows(rows, config, tally, str(path))
            return
        if table_format(path):
            tally.skipped(
                "looking for rows in JSON that is no table, and read it as text", str(path)
            )
        if (text := read_short_text(path)) is not None:
            yield Document.of(text, str(path))
        else:
            detected = detect_encoding(path, config.encoding)
            yield Document(str(path), partial(_pieces, path, config.encoding, detected))
    except BinaryFile:
        if named:
            raise
        tally.skipped("binary files", str(path))


def _pieces(path: Path, encoding: str | None, detected: str) -> Iterator[str]:
    with open_text(path, encoding, detected) as file:
        while piece := file.read(BLOCK):
            yield piece


def _is_table(path: Path, named: bool, config: DataConfig) -> bool:
    """A folder of source code holds JSON that is no table, such as package.json: that is text."""
    kind = table_format(path)
    if kind != ".json" or named:
        return kind is not None
    rows: list[Row] = []
    try:
        rows.extend(islice(read_rows(path, (), config.encoding), 2))
    except UserError:
        if not rows:
            return False
    columns = [config.column] if config.column else TEXT_COLUMNS
    return len(rows) > 1 or any(row.has(column) for row in rows for column in columns)


def _shard_rows(name: str, dataset: Any, shard: int) -> Iterator[Row]:
    with hub.dataset_errors(name, _HUB_ADVICE):
        for number, values in enumerate(dataset.shard(dataset.num_shards, shard), start=1):
            yield Row(values, f"{name}, shard {shard + 1}, row {number}")


def _from_rows(
    rows: Iterator[Row], config: DataConfig, tally: Tally, place: str = "a shard"
) -> Iterator[Document]:
    first = list(islice(rows, ROWS_TO_GUESS_FROM))
    if not first:
        tally.skipped("empty tables", place)
        return
    column = _text_column(first, config.column)
    if column not in tally.summary.columns:
        tally.summary.columns.append(column)
    for row in chain(first, rows):
        try:
            text = row.text(column, may_be_empty=True)
        except BrokenRow as error:
            tally.broken(error)
        else:
            yield Document.of(text, row.place)


def _text_column(rows: Sequence[Row], named: str | None) -> str:
    names = list(dict.fromkeys(fold(name) for row in rows for name in row.values))
    if named and (fold(named) in names or any(row.has(named) for row in rows)):
        return named
    if not named:
        wordy = {
            fold(name)
            for row in rows
            for name, value in row.values.items()
            if isinstance(value, str) and not _NOT_TEXT_VALUE.fullmatch(value)
        }
        usual = [name for name in names if name in TEXT_COLUMNS and name in wordy]
        possible = [name for name in names if name in wordy and not _NOT_TEXT_NAME.fullmatch(name)]
        if "text" in names:
            return "text"
        # A usual name does not settle it if another column has far more text, as beside "p. 4".
        lengths = {
            name: sum(_text_length(row.get(name)) for row in rows if row.has(name))
            for name in names
            if not _NOT_TEXT_NAME.fullmatch(name)
        }
        candidates = usual or possible
        if len(candidates) == 1 and 2 * lengths[candidates[0]] >= max(lengths.values()):
            return candidates[0]
    problem = f"there is no column {named}" if named else "it is ambiguous which column is the text"
    lists = [name for name, value in rows[0].values.items() if isinstance(value, list)]
    wrapped = len(rows) == 1 and lists
    raise UserError(
        f"{rows[0].place}: {problem} (it has {', '.join(names):.200}). Name one with --column, or "
        "leave the file out with --exclude."
        + (f" If {lists[0]} holds the rows, save that list as the whole file." if wrapped else "")
    )


def _text_length(value: object) -> int:
    """Counts words inside lists and mappings too, as in a chat's messages."""
    if isinstance(value, dict | list):
        return sum(map(_text_length, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) and not _NOT_TEXT_VALUE.fullmatch(value) else 0


def _split(document: Document, marker: str) -> Iterator[Document]:
    rest = ""
    for piece in document.pieces():
        *parts, rest = (rest + piece).split(marker)
        yield from (Document.of(part, document.place) for part in parts)
        if len(rest) > LONGEST_ROW:
            raise UserError(
                f"{document.place} runs for over {LONGEST_ROW:,} characters without {marker!r}, "
                "which is the limit with --split-on."
            )
    yield Document.of(rest, document.place)
