"""The account of what went into a corpus and what was left out."""

from pydantic import BaseModel

from lm.data.readers.rows import BrokenRow, Listener
from lm.tokenizer.base import END_OF_TEXT

PLACES_KEPT = 100
PLACES_SHOWN = 5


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

    def notes(self) -> list[str]:
        lines = []
        if self.columns:
            lines.append(f"Text came from the column {', '.join(self.columns)}.")
        lines += [f"Skipped {reason} {places}" for reason, places in self.skipped.items()]
        for encoding, places in self.guessed.items():
            lines.append(
                f"Guessed the encoding {encoding}; if wrong, use --encoding. Files {places}"
            )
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

    def __init__(self, skip_broken: bool, summary: Summary | None = None):
        self._skip_broken, self.summary, self.muted = skip_broken, summary or Summary(), False

    def broken(self, error: BrokenRow) -> None:
        if not self._skip_broken:
            raise BrokenRow(f"{error} To pass over such rows, add --skip-broken.") from None
        self.skipped("broken rows", str(error).removesuffix("."))

    def skipped(self, reason: str, place: str) -> None:
        if not self.muted:
            self.summary.skipped.setdefault(reason, Places()).add(place)

    def guessed(self, encoding: str, place: str) -> None:
        if not self.muted:
            self.summary.guessed.setdefault(encoding, Places()).add(place)
