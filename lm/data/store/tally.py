"""Keeping a summary up to date while files are read."""

import os
import re

from lm.data.readers.members import File
from lm.data.readers.rows import BrokenRow, Listener
from lm.data.store.summary import Places, Summary

# As in wiki.test.raw, test-00000-of-00001.parquet or test/0.jsonl, and unlike test_model.py.
_SPLIT_NAME = re.compile(
    r"(?:^|/|[._-](?=[^/]*$))(train|test|val|valid|validation|dev)(?:/[^/]*|[._-][^/]*|)$"
)
_CODE = re.compile(r"\.(py[ic]?|[jt]sx?|[ch](pp)?|cc|go|rs|java|rb|sh|ya?ml|toml|ipynb|md|rst)$")


class Tally(Listener):
    """Enters what readers leave out in a summary, unless muted while old ground is read again."""

    def __init__(self, skip_broken: bool, summary: Summary | None = None):
        self._skip_broken, self.summary, self.muted = skip_broken, summary or Summary(), False
        self.is_validation, self._held_out = False, set[str]()

    def broken(self, error: BrokenRow, what: str = "rows") -> None:
        if not self._skip_broken:
            raise BrokenRow(f"{error} To pass over such {what}, add --skip-broken.") from None
        self.skipped(f"broken {what}", str(error).removesuffix("."))

    def note(self, remark: str, path: File | str) -> None:
        if not self.muted:
            self.summary.noted.setdefault(remark, Places()).add(str(path))

    def unreadable(self, error: Exception) -> None:
        self.skipped("what could not be read", str(error).removesuffix("."))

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
