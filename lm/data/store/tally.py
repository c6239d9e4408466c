"""Keeping a summary up to date while files are read."""

from collections.abc import Iterable

from lm.data.readers.members import File
from lm.data.readers.rows import BrokenRow, Listener
from lm.data.store.summary import Places, Summary
from lm.tokenizer.base import Tokenizer, UnknownCharacters

MOST_LOST = 0.1  # of the text's bytes
_ENOUGH_LOST = 1_000_000  # bytes, after which the rest of the text is not waited for
_WAY_ON = "add --skip-broken."


class Tally(Listener):
    """Enters what readers leave out in a summary, unless muted while old ground is read again."""

    def __init__(self, skip_broken: bool, summary: Summary | None = None):
        self._skip_broken, self.summary, self.muted = skip_broken, summary or Summary(), False
        self._last_masked = self._last_lost = ""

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

    def tokenized(self, tokenizer: Tokenizer, texts: Iterable[str], place: str) -> None:
        for text in texts:
            self.count_bytes(
                place, len(text.encode("utf-8", "replace")), tokenizer.lost_bytes(text)
            )

    def count_bytes(self, place: str, size: int, lost: int) -> None:
        """`lost` are those that the tokenizer dropped, or gave its unknown token."""
        self.summary.text_bytes += size
        self.summary.lost_bytes += lost
        if lost and place != self._last_lost:
            self.summary.lost.add(place)
            self._last_lost = place
        if self.summary.lost_bytes > _ENOUGH_LOST:
            self.check_little_is_lost()

    def check_little_is_lost(self) -> None:
        summary = self.summary
        if summary.lost_bytes > MOST_LOST * summary.text_bytes:
            raise UnknownCharacters(
                f"{summary.loss()} That is over {MOST_LOST:.0%}, and the model would not see them. "
                "Choose a model or a --tokenizer that knows this text, or leave these documents "
                f"out {summary.lost}"
            )

    def count_files(self, count: int) -> None:
        self.summary.files += 0 if self.muted else count

    def skipped(self, reason: str, place: str) -> None:
        if not self.muted:
            self.summary.skipped.setdefault(reason, Places()).add(place)

    def guessed(self, encoding: str, place: str) -> None:
        if not self.muted:
            self.summary.guessed.setdefault(encoding, Places()).add(place)
