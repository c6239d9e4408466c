"""From a table's rows to documents: by a template, from one column, or as conversations."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from functools import partial
from itertools import chain, islice

from lm.config.data import DataConfig
from lm.errors import UserError
from lm.ingest.readers import chats
from lm.ingest.readers.rows import BrokenRow, Row, fold
from lm.ingest.readers.templates import columns_of, fill
from lm.ingest.sources.base import Document
from lm.ingest.sources.examples import (
    Example,
    example_columns,
    example_maker,
    template_advice,
    templates_of,
)
from lm.ingest.sources.labels import labelled_maker
from lm.ingest.summary import Tally

TEXT_COLUMNS = ("text", "content", "contents", "body", "document", "article", "story", "page")
ROWS_TO_GUESS_FROM = 20
CHATS_READ_WHOLE = "Chat rows were read whole; to learn only the replies, add --answers-only"
PROSE_CHARACTERS = 30  # A cell of settings is usually shorter.
_NOT_TEXT_NAME = re.compile(r"(.*[ _-])?(id|idx|index|url|date|time|timestamp|label|lang(uage)?)|")
_NOT_TEXT_VALUE = re.compile(r"[\d\s.,:/+%eE-]*")


class NoWords(UserError):
    """A table of nothing but numbers, dates and ids."""


def named(config: DataConfig) -> list[str]:
    """The columns that the options name. A list of them counts too, so that it is refused."""
    if not (config.column or config.template or config.has_examples):
        return []
    if config.label:
        return example_columns(config)
    listed = [config.column, *re.split(r"[,;\t|]", config.column)] if config.column else []
    templates = templates_of(config) or [config.template or ""]
    return list(dict.fromkeys([*chain(*map(columns_of, templates)), *filter(None, listed)]))


def wanted(config: DataConfig) -> Sequence[str]:
    return named(config) or (chats.COLUMNS if config.has_examples else TEXT_COLUMNS)


def advice(config: DataConfig, column: str = "NAME") -> str:
    """For a table that the options do not fit."""
    if config.has_examples:
        way = template_advice(config)
    elif config.column:
        way = f"If tables differ, name each one's column, as in --column '{config.column}|{column}'"
    elif config.template:
        way = f"For tables that the template does not fit, add --column {column}"
    else:
        way = "Name one with --column, join several with --template, or give --prompt and --answer"
    return f"{way}; or leave the file out with --exclude."


def row_documents(
    rows: Iterator[Row], config: DataConfig, tally: Tally, place: str
) -> Iterator[Document]:
    first = list(islice(rows, ROWS_TO_GUESS_FROM))
    if not first:
        tally.skipped("empty tables", place)
        return
    read: Callable[[Row], str | Document | list[str] | list[Example]]
    if config.label:
        used, read = labelled_maker(first, config)
    elif config.has_examples:
        used, read = example_maker(first, config, tally)
    else:
        used, read = _choose(first, config, tally)
    tally.summary.columns += [
        column for column in dict.fromkeys(used) if column not in tally.summary.columns
    ]
    if getattr(read, "func", None) is _transcript:
        tally.note(CHATS_READ_WHOLE, place)
    for row in chain(first, rows):
        try:
            found = read(row)
        except BrokenRow as error:
            tally.broken(error)
        else:
            for each in found if isinstance(found, list) else [found]:
                yield Document.of(each, row.place) if isinstance(each, str) else each


def hold_text(rows: Sequence[Row], config: DataConfig) -> bool:
    """Whether JSON that might be a program's settings is a table of text."""
    names = [*named(config), *TEXT_COLUMNS]
    cells = [row.get(name) for row in rows if row.is_named for name in names if row.has(name)]
    if any(isinstance(cell, str) for cell in cells) or any(map(chats.chat_columns, rows)):
        return True
    texts = [value for row in rows for value in row.values.values() if isinstance(value, str)]
    prose = [text for text in texts if len(text) >= PROSE_CHARACTERS and " " in text]
    return 1 < len(rows) < 2 * len(prose)


def _choose(
    rows: Sequence[Row], config: DataConfig, tally: Tally
) -> tuple[Sequence[str], Callable[[Row], str | list[str]]]:
    """The columns that a table's text comes from, and how."""

    def lacks(column: str) -> bool:
        return all(row.lacks(column) for row in rows)

    lengths: Counter[str] = Counter()
    for name, value in (cell for row in rows for cell in row.values.items()):
        lengths[fold(name)] += 0 if _NOT_TEXT_NAME.fullmatch(fold(name)) else _text_length(value)
    guess, missing = _guess(rows, lengths), config.column
    chat = next(filter(None, map(chats.chat_columns, rows)), None)

    if template := config.template:
        used = columns_of(template)
        if not (missing := next(filter(lacks, used), None)):
            return used, partial(_filled, template, used)
    if config.column:
        for column in (config.column, *config.column.split("|")):
            if not lacks(column):
                if any(chats.has_conversation(row, column) for row in rows):
                    return [column], partial(_transcript, (column,), config, tally)
                return [column], _column_reader(rows, column)
        listed = [name.strip() for name in re.split(r"[,;\t]", config.column)]
        if not any(map(lacks, listed)):
            raise several_columns(listed)
    elif (
        chat
        and guess != "text"
        and not (template and get_close_matches(missing or "", lengths, 1, 0.8))
    ):
        return chat, partial(_transcript, chat, config, tally)
    elif guess and not template:
        return [guess], partial(_cell, guess)
    problem = (
        f"there is no column {missing}" if missing else "it is ambiguous which column is the text"
    )
    way_on = advice(config, "text" if guess == "text" else "NAME")
    if nearest := get_close_matches(fold(missing or ""), lengths, 1, 0.8):
        way_on = f"Did you mean {nearest[0]}? {way_on}"
    kind = UserError if missing or any(lengths.values()) else NoWords
    raise kind(f"{rows[0].place}: {problem} (it has {', '.join(lengths):.200}). {way_on}")


def _column_reader(rows: Sequence[Row], column: str) -> Callable[[Row], str | list[str]]:
    holding = [row for row in rows if row.has(column)]
    if holding and all(isinstance(row.get(column), list) for row in holding):
        return lambda row: list(_items(row.get(column), column, row.place))
    return partial(_cell, column)


def _items(value: object, column: str, place: str) -> Iterator[str]:
    """Each text in a list is a document, as are SQuAD's `paragraphs.context`."""
    if isinstance(value, list):
        yield from (text for item in value for text in _items(item, column, place))
    else:
        yield Row({column: value}, place).text(column, may_be_empty=True)


def several_columns(names: Sequence[str]) -> UserError:
    template = "\\n".join(f"{{{name}}}" for name in names)
    return UserError(f"--column takes one column. To join several, use --template '{template}'.")


def _cell(column: str, row: Row) -> str:
    return row.text(column, may_be_empty=True)


def _filled(template: str, used: Sequence[str], row: Row) -> str:
    is_blank = not "".join(row.text(column, may_be_empty=True) for column in used).strip()
    return "" if is_blank else fill(template, row)


def _transcript(used: tuple[str, ...], config: DataConfig, tally: Tally, row: Row) -> list[str]:
    """All of a document is learned, so it cannot hold a reply that must not be."""
    found = chats.conversation(row, used, config.ignore_columns)
    if found.unlearned:
        tally.skipped("rows with a reply not to learn; to use them, add --answers-only", row.place)
        return []
    return [chats.transcript(found.messages)]


def _guess(rows: Sequence[Row], lengths: Counter[str]) -> str | None:
    """`text`; else the only column of words with a usual name; else the only one of words."""
    if "text" in lengths:
        return "text"
    cells = (cell for row in rows for cell in row.values.items())
    is_text = {fold(name) for name, value in cells if isinstance(value, str)}
    wordy = [name for name in lengths if lengths[name] and name in is_text]
    candidates = [name for name in wordy if name in TEXT_COLUMNS] or wordy
    # A usual name does not settle it if another column has far more text, as beside "p. 4".
    if len(candidates) == 1 and 2 * lengths[candidates[0]] >= max(lengths.values()):
        return candidates[0]
    return None


def _text_length(value: object) -> int:
    """Counts words inside lists and mappings too, as in a chat's messages."""
    if isinstance(value, dict | list):
        return sum(map(_text_length, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) and not _NOT_TEXT_VALUE.fullmatch(value) else 0
