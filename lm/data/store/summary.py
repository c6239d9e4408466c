"""The account of what went into a corpus and what was left out."""

import os
import re

from pydantic import BaseModel

from lm.config.schema import DataConfig
from lm.data.readers.members import File
from lm.data.readers.rows import BrokenRow, Listener
from lm.data.readers.templates import columns_of
from lm.tokenizer.base import END_OF_TEXT

PLACES_KEPT = 100
PLACES_SHOWN = 5
# As in wiki.test.raw, test-00000-of-00001.parquet or test/0.jsonl, and unlike test_model.py.
_SPLIT_NAME = re.compile(
    r"(?:^|/|[._-](?=[^/]*$))(train|test|val|valid|validation|dev)(?:/[^/]*|[._-][^/]*|)$"
)
_CODE = re.compile(r"\.(py[ic]?|[jt]sx?|[ch](pp)?|cc|go|rs|java|rb|sh|ya?ml|toml|ipynb|md|rst)$")


class Places(BaseModel):
    count: int = 0
    places: list[str] = []  # the first few

    def add(self, place: str) -> None:
        self.count += 1
        if len(self.places) < PLACES_KEPT:
            self.places.append(place.encode("utf-8", "backslashreplace").decode())

    def __str__(self) -> str:
        more = "; ..." if self.count > PLACES_SHOWN else ""
        return f"({self.count:,}): {'; '.join(self.places[:PLACES_SHOWN])}{more}"


class Summary(BaseModel):
    files: int = 0
    documents: int = 0
    duplicates: int = 0
    markers: int = 0  # literal end-of-text markers, which stay text
    columns: list[str] = []
    reached_max_tokens: bool = False
    skipped: dict[str, Places] = {}  # by reason
    guessed: dict[str, Places] = {}  # by encoding
    noted: dict[str, Places] = {}  # by remark
    found_split_marker: bool = False
    split_names: dict[str, Places] = {}  # files that are named as "train", or as "held out"
    warnings: list[str] = []

    def notes(self) -> list[str]:
        lines = []
        if self.columns:
            lines.append(f"Text came from the column {', '.join(self.columns)}.")
        lines += [f"Skipped {reason} {places}" for reason, places in self.skipped.items()]
        for encoding, places in self.guessed.items():
            lines.append(
                f"Guessed the encoding {encoding}; if wrong, use --encoding. Files {places}"
            )
        lines += [f"{remark}. Files {places}" for remark, places in self.noted.items()]
        if self.markers:
            lines.append(
                f"{END_OF_TEXT} markers were kept as text ({self.markers:,}). To split documents "
                f"at them, add --split-on '{END_OF_TEXT}'."
            )
        if self.reached_max_tokens:
            lines.append("Reading stopped at the token budget.")
        return lines + [f"Warning: {warning}" for warning in self.warnings]

    def unused_options(self, config: DataConfig) -> list[str]:
        """Warnings, for when all has been read."""
        unused, marker = [], config.split_on
        if marker and not self.found_split_marker:
            hint = " A shell passes a newline as $'\\n'." * ("\\n" in marker)
            unused.append(f"the marker of --split-on never occurred.{hint}")
        if config.template and not set(columns_of(config.template)) <= set(self.columns):
            unused.append("--template was not used, since no table has its columns.")
        elif config.column and not self.columns:
            unused.append("--column was not used, since no file was read as a table.")
        return unused


class Tally(Listener):
    """Enters what readers leave out in a summary, unless muted while old ground is read again."""

    def __init__(self, skip_broken: bool, summary: Summary | None = None):
        self._skip_broken, self.summary, self.muted = skip_broken, summary or Summary(), False
        self.is_validation, self._held_out = False, set[str]()

    def broken(self, error: BrokenRow, what: str = "rows") -> None:
        if not self._skip_broken:
            raise BrokenRow(f"{error} To pass over such {what}, add --skip-broken.") from None
        self.skipped(f"broken {what}", str(error).removesuffix("."))

    def note(self, remark: str, path: File) -> None:
        if not self.muted:
            self.summary.noted.setdefault(remark, Places()).add(str(path))

    def count_files(self, count: int) -> None:
        self.summary.files += 0 if self.muted else count

    def opened(self, path: File) -> None:
        name = str(path).lower().replace(os.sep, "/")
        if self.muted or not (found := _SPLIT_NAME.search(name)) or _CODE.search(name):
            return
        if self.is_validation:
            self._held_out.add(os.path.abspath(name))
        elif os.path.abspath(name) not in self._held_out:
            kind = "train" if found[1] == "train" else "held out"
            self.summary.split_names.setdefault(kind, Places()).add(str(path))

    def skipped(self, reason: str, place: str) -> None:
        if not self.muted:
            self.summary.skipped.setdefault(reason, Places()).add(place)

    def guessed(self, encoding: str, place: str) -> None:
        if not self.muted:
            self.summary.guessed.setdefault(encoding, Places()).add(place)
