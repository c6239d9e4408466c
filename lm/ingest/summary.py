"""The account of what went into a corpus and what was left out."""

from collections.abc import Iterable

from pydantic import BaseModel

from lm.errors import Caution
from lm.ingest.readers import secrets
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import BrokenRow, Listener
from lm.tokenizer.base import END_OF_TEXT, Tokenizer, UnknownCharacters

PLACES_KEPT = 100
PLACES_SHOWN = 5
REMOVED_KEPT = 5  # for each rule
REMOVED_CHARACTERS = 1000  # that are kept of each


def printable_place(place: str) -> str:
    """It may be a broken row's message, which may quote the row."""
    return secrets.masked(place.encode("utf-8", "backslashreplace").decode())


class Mentions(BaseModel):
    count: int = 0
    places: list[str] = []  # the first few

    def add(self, place: str) -> None:
        self.count += 1
        if len(self.places) < PLACES_KEPT:
            self.places.append(printable_place(place))

    def absorb(self, more: "Mentions") -> None:
        self.count += more.count
        self.places = [*self.places, *more.places][:PLACES_KEPT]

    def __str__(self) -> str:
        more = "; ..." if self.count > PLACES_SHOWN else ""
        return f"({self.count:,}): {'; '.join(self.places[:PLACES_SHOWN])}{more}"


class RemovedText(BaseModel):
    place: str
    text: str  # its start
    repeats: str | None = None  # the place of the document that a near-duplicate is like


class Removals(BaseModel):
    """What one rule of cleaning removed."""

    count: int = 0
    bytes: int = 0
    sample: list[RemovedText] = []  # the first few

    def add(self, size: int, place: str, text: str) -> None:
        self.count += 1
        self.bytes += size
        if len(self.sample) < REMOVED_KEPT:
            self.sample.append(
                RemovedText(place=printable_place(place), text=text[:REMOVED_CHARACTERS])
            )

    def absorb(self, more: "Removals") -> None:
        self.count += more.count
        self.bytes += more.bytes
        self.sample = [*self.sample, *more.sample][:REMOVED_KEPT]


class Summary(BaseModel):
    files: int = 0
    documents: int = 0
    duplicates: int = 0
    markers: int = 0  # literal end-of-text markers, which stay text
    secrets: int = 0  # keys and passwords that were masked
    masked: Mentions = Mentions()  # the documents that held them
    text_bytes: int = 0  # that were tokenized
    lost_bytes: int = 0  # of those, the ones that the tokenizer has no token for
    lost: Mentions = Mentions()  # the documents that held them
    columns: list[str] = []
    reached_max_tokens: bool = False
    skipped: dict[str, Mentions] = {}  # by reason
    guessed: dict[str, Mentions] = {}  # by encoding
    noted: dict[str, Mentions] = {}  # by remark
    removed: dict[str, Removals] = {}  # by the rule of --dedupe or --filter
    found_split_marker: bool = False
    warnings: list[str] = []
    # The tokens that were on both sides of the split, by what became of them.
    moved_to_training: int = 0
    moved_to_validation: int = 0
    left_out_of_training: int = 0
    seen_by_earlier_runs: int = 0  # and so taken out of validation
    longest: list[tuple[int, str]] = []  # the tokens and places of the longest examples

    @property
    def removed_bytes(self) -> int:
        return sum(removals.bytes for removals in self.removed.values())

    def removals(self, rule: str) -> Removals:
        return self.removed.setdefault(rule, Removals())

    def absorb(self, more: "Summary") -> None:
        """Adds the account of the documents that were read next."""
        for name, value in more:
            own = getattr(self, name)
            if isinstance(value, bool):
                setattr(self, name, own or value)
            elif isinstance(value, int):
                setattr(self, name, own + value)
            elif isinstance(value, list):
                own += [item for item in value if item not in own]
            elif isinstance(value, dict):
                for key, entry in value.items():
                    own.setdefault(key, type(entry)()).absorb(entry)
            else:
                own.absorb(value)

    def removal_notes(self) -> list[str]:
        """With the rule that removed the most first."""
        rules = sorted(self.removed.items(), key=lambda rule: -rule[1].bytes)
        return [
            f"Removed {rule} ({each.count:,}, with {each.bytes:,} bytes)." for rule, each in rules
        ]

    def notes(self) -> list[str]:
        lines = []
        if self.columns:
            noun = "columns" if len(self.columns) > 1 else "column"
            lines.append(f"Text came from the {noun} {', '.join(self.columns)}.")
        lines += [f"Skipped {reason} {places}" for reason, places in self.skipped.items()]
        if self.removed:
            lines += [
                *self.removal_notes(),
                "The store keeps a sample for `lm inspect --removed`.",
            ]
        for encoding, places in self.guessed.items():
            lines.append(
                f"Guessed the encoding {encoding}; if wrong, use --encoding. Files {places}"
            )
        lines += [f"{remark}. Files {places}" for remark, places in self.noted.items()]
        if self.secrets:
            lines.append(
                f"Keys and passwords were replaced by {secrets.MASK} ({self.secrets:,}). "
                f"Documents {self.masked}"
            )
        if self.lost_bytes:
            lines.append(f"{self.loss()} The model does not see them. Documents {self.lost}")
        if self.markers:
            lines.append(
                f"{END_OF_TEXT} markers within lines were kept as text ({self.markers:,}). To "
                f"split documents at them, add --split-on '{END_OF_TEXT}'."
            )
        if self.moved_to_training or self.moved_to_validation:
            lines.append(
                f"To keep near-duplicates on one side of the split, {self.moved_to_training:,} "
                f"tokens were moved to training and {self.moved_to_validation:,} to validation."
            )
        if self.left_out_of_training:
            lines.append(
                f"{self.left_out_of_training:,} tokens were left out of training, since the "
                "validation set has the same text."
            )
        if self.seen_by_earlier_runs:
            lines.append(
                f"{self.seen_by_earlier_runs:,} tokens were taken out of validation, since the "
                "run that this one starts from was trained on the same text."
            )
        if self.reached_max_tokens:
            lines.append("Reading stopped at the token budget.")
        return [*lines, *map(Caution, self.warnings)]

    def loss(self) -> str:
        return (
            f"The tokenizer has no token for {self.lost_bytes:,} of the text's "
            f"{self.text_bytes:,} bytes."
        )


MOST_LOST = 0.1  # of the text's bytes
_ENOUGH_LOST = 1_000_000  # bytes, after which the rest of the text is not waited for
_WAY_ON = "add --skip-broken."


class Tally(Listener):
    """Enters what readers leave out in a summary, unless muted while old ground is read again."""

    def __init__(self, skip_broken: bool, summary: Summary | None = None, is_whole: bool = True):
        """Unless it `is_whole`, it is of a part of a corpus, whose losses are judged elsewhere."""
        self._is_whole = is_whole
        self._skip_broken = skip_broken
        self.summary = summary or Summary()
        self.muted = False
        self._last_masked = self._last_lost = ""

    def broken(self, error: BrokenRow, what: str = "rows") -> None:
        if not self._skip_broken:
            if str(error).endswith(_WAY_ON):  # It has come up from a row, or from an inner archive.
                raise error
            raise BrokenRow(f"{error} To pass over such {what}, {_WAY_ON}") from None
        self.skipped(f"broken {what}", str(error).removesuffix("."))

    def used_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.summary.columns:
                self.summary.columns.append(name)

    def note(self, remark: str, path: File | str) -> None:
        if not self.muted:
            self.summary.noted.setdefault(remark, Mentions()).add(str(path))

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
        if self._is_whole and self.summary.lost_bytes > _ENOUGH_LOST:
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
        if not self.muted:
            self.summary.files += count

    def skipped(self, reason: str, place: str) -> None:
        if not self.muted:
            self.summary.skipped.setdefault(reason, Mentions()).add(place)

    def guessed(self, encoding: str, place: str) -> None:
        if not self.muted:
            self.summary.guessed.setdefault(encoding, Mentions()).add(place)
