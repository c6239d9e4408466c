"""The account of what went into a corpus and what was left out."""

from pydantic import BaseModel

from lm.data.rows import BrokenRow, Listener
from lm.tokenizer.core import END_OF_TEXT

PLACES_KEPT = 100
PLACES_SHOWN = 5


class Skipped(BaseModel):
    count: int = 0
    places: list[str] = []  # the first few


class Summary(BaseModel):
    files: int = 0
    documents: int = 0
    duplicates: int = 0
    markers: int = 0  # literal end-of-text markers, which stay text
    columns: list[str] = []
    reached_max_tokens: bool = False
    skipped: dict[str, Skipped] = {}

    def skip(self, reason: str, place: str) -> None:
        entry = self.skipped.setdefault(reason, Skipped())
        entry.count += 1
        if len(entry.places) < PLACES_KEPT:
            entry.places.append(place.encode("utf-8", "backslashreplace").decode())

    def notes(self) -> list[str]:
        lines = []
        if self.columns:
            lines.append(f"Text came from the column {', '.join(self.columns)}.")
        for reason, entry in self.skipped.items():
            more = "; ..." if entry.count > PLACES_SHOWN else ""
            places = "; ".join(entry.places[:PLACES_SHOWN])
            lines.append(f"Skipped {reason} ({entry.count:,}): {places}{more}")
        if self.markers:
            lines.append(
                f"{END_OF_TEXT} markers were kept as text ({self.markers:,}). To split documents "
                f"at them, add --split-on '{END_OF_TEXT}'."
            )
        if self.reached_max_tokens:
            lines.append("Reading stopped at the token budget.")
        return lines


class Tally(Listener):
    """Enters what readers leave out in a summary, unless muted while old ground is read again."""

    def __init__(self, summary: Summary, skip_broken: bool):
        self.summary, self.muted = summary, False
        self._skip_broken = skip_broken

    def broken(self, error: BrokenRow) -> None:
        if not self._skip_broken:
            raise BrokenRow(f"{error} To pass over such rows, add --skip-broken.") from None
        self.skipped("broken rows", str(error).removesuffix("."))

    def skipped(self, reason: str, place: str) -> None:
        if not self.muted:
            self.summary.skip(reason, place)
