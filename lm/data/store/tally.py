"""Keeping a summary up to date while files are read."""

from lm.data.readers.members import File
from lm.data.readers.rows import BrokenRow, Listener
from lm.data.store.summary import Places, Summary

_WAY_ON = "add --skip-broken."


class Tally(Listener):
    """Enters what readers leave out in a summary, unless muted while old ground is read again."""

    def __init__(self, skip_broken: bool, summary: Summary | None = None):
        self._skip_broken, self.summary, self.muted = skip_broken, summary or Summary(), False
        self._last_masked = ""

    def broken(self, error: BrokenRow, what: str = "rows") -> None:
        if not self._skip_broken:
            if str(error).endswith(_WAY_ON):  # It has come up from a row, or from an inner archive.
                raise error
            raise BrokenRow(f"{error} To pass over such {what}, {_WAY_ON}") from None
        self.skipped(f"broken {what}", str(error).removesuffix("."))

    def note(self, remark: str, path: File | str) -> None:
        if not self.muted:
            self.summary.noted.setdefault(remark, Places()).add(str(path))

    def masked(self, count: int, place: str) -> None:
        if not self.muted:
            self.summary.secrets += count
            if place != self._last_masked:  # A long file's are counted one by one.
                self.summary.masked.add(place)
        self._last_masked = place

    def count_files(self, count: int) -> None:
        self.summary.files += 0 if self.muted else count

    def skipped(self, reason: str, place: str) -> None:
        if not self.muted:
            self.summary.skipped.setdefault(reason, Places()).add(place)

    def guessed(self, encoding: str, place: str) -> None:
        if not self.muted:
            self.summary.guessed.setdefault(encoding, Places()).add(place)
