"""Whether a file is a table, where its name does not settle that."""

import re
from contextlib import suppress
from itertools import islice, takewhile

from lm.config.schema import DataConfig
from lm.data.readers.compression import content_suffix, read_start
from lm.data.readers.json_rows import read_json_values
from lm.data.readers.members import File
from lm.data.readers.rows import ReadOptions, Row
from lm.data.readers.tables import read_rows, sniff_format, table_format
from lm.data.sources import columns
from lm.data.store.tally import Tally
from lm.errors import UserError

# Any other ending, such as .py or .ipynb, says that the file is no table.
_SAYS_NOTHING = re.compile(
    r"|\.(te?xt|data?|raw|train|test|valid|val|dev|out|bak|orig|jl|jsonlines|tab)|.*[\d_-].*"
)
_USUALLY_PROSE = (".txt", ".text", ".raw")
_TEXT_IN_A_SENTENCE = re.compile(rb"(?i)[^\r\n]*(, text|text, )")


def table_kind(
    path: File, start: bytes, named: bool, config: DataConfig, tally: Tally
) -> str | None:
    """A folder of source code holds JSON that is no table, such as package.json: that is text."""
    if kind := table_format(path):
        if (named and kind == ".json") or is_plain_table(path, config):
            return kind
        if kind != ".json" or _is_json_table(path, config):
            return kind
    elif _SAYS_NOTHING.fullmatch(suffix := content_suffix(path)):
        kind = sniff_format(
            start, columns.named(config) or ["text"] * (suffix not in _USUALLY_PROSE)
        )
        if kind == ".csv" and not _is_csv(path, config):
            tally.note("What may be a table was read as prose; if it is one, add --column", path)
            return None
        if kind != ".json" or _is_json_table(path, config):
            return kind
        if not suffix and len(_first_objects(path, config)) > 1:
            return kind
    if kind == ".json":
        tally.note("JSON with no table of text in it was read as it is", path)
    return None


def is_plain_table(path: File, config: DataConfig) -> bool:
    if (kind := table_format(path)) != ".json":
        return kind not in (None, ".arrow", ".feather")
    rows, wanted = _first_objects(path, config), columns.named(config) or columns.TEXT_COLUMNS
    return len(rows) > 1 or any(row.has(column) for row in rows for column in wanted)


def _first_objects(path: File, config: DataConfig) -> list[Row]:
    rows: list[Row] = []
    with suppress(UserError):
        options = ReadOptions((), config.encoding, Tally(False), False)
        objects = takewhile(lambda f: isinstance(f.value, dict), read_json_values(path, options))
        rows.extend(Row(found.value, found.place) for found in islice(objects, 2))
    return rows


def _first_rows(path: File, kind: str, config: DataConfig, skips: bool) -> tuple[list[Row], bool]:
    """With whether they came without an error."""
    rows: list[Row] = []
    wanted, guessing = columns.wanted(config), not columns.named(config)
    try:
        found = read_rows(path, wanted, config.encoding, Tally(skips), guessing, kind)
        rows.extend(islice(found, columns.ROWS_TO_GUESS_FROM))
    except UserError:
        return rows, False
    return rows, True


def _is_json_table(path: File, config: DataConfig) -> bool:
    """A note may quote a row of JSON, so one row is no proof unless it is all that there is."""
    rows, is_clean = _first_rows(path, ".json", config, content_suffix(path) not in _USUALLY_PROSE)
    return (is_clean or len(rows) > 1) and columns.hold_text(rows, config)


def _is_csv(path: File, config: DataConfig) -> bool:
    """Prose has commas too. Unless the user named a column, it takes several rows, all alike."""
    is_named = bool(columns.named(config))
    rows, is_clean = _first_rows(path, ".csv", config, skips=is_named)
    widths = {len(row.values) for row in rows}
    if is_named:  # If it is broken, reading it will say how.
        return widths != {1} or content_suffix(path) not in _USUALLY_PROSE
    is_regular = is_clean and len(rows) > 1 and len(widths) == 1
    is_a_sentence = _TEXT_IN_A_SENTENCE.match(read_start(path, 200))
    return is_regular and not is_a_sentence and columns.hold_text(rows, config)
