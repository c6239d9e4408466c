"""The account of what went into a corpus and what was left out."""

from pydantic import BaseModel

from lm.config.schema import DataConfig
from lm.data.readers import secrets
from lm.data.readers.templates import columns_of
from lm.tokenizer.base import END_OF_TEXT

PLACES_KEPT = 100
PLACES_SHOWN = 5


class Places(BaseModel):
    count: int = 0
    places: list[str] = []  # the first few

    def add(self, place: str) -> None:
        self.count += 1
        if len(self.places) < PLACES_KEPT:
            printable = place.encode("utf-8", "backslashreplace").decode()
            self.places.append(secrets.masked(printable))  # A broken row's message may quote it.

    def __str__(self) -> str:
        more = "; ..." if self.count > PLACES_SHOWN else ""
        return f"({self.count:,}): {'; '.join(self.places[:PLACES_SHOWN])}{more}"


class Summary(BaseModel):
    files: int = 0
    documents: int = 0
    duplicates: int = 0
    markers: int = 0  # literal end-of-text markers, which stay text
    secrets: int = 0  # keys and passwords that were masked
    masked: Places = Places()  # the documents that held them
    text_bytes: int = 0  # that were tokenized
    lost_bytes: int = 0  # of those, the ones that the tokenizer has no token for
    lost: Places = Places()  # the documents that held them
    columns: list[str] = []
    reached_max_tokens: bool = False
    skipped: dict[str, Places] = {}  # by reason
    guessed: dict[str, Places] = {}  # by encoding
    noted: dict[str, Places] = {}  # by remark
    found_split_marker: bool = False
    warnings: list[str] = []
    # The tokens that were on both sides of the split, by what became of them.
    moved_to_training: int = 0
    moved_to_validation: int = 0
    left_out_of_training: int = 0
    seen_by_earlier_runs: int = 0  # and so taken out of validation
    longest: list[tuple[int, str]] = []  # the tokens and places of the longest examples

    def notes(self) -> list[str]:
        lines = []
        if self.columns:
            noun = "columns" if self.columns[1:] else "column"
            lines.append(f"Text came from the {noun} {', '.join(self.columns)}.")
        lines += [f"Skipped {reason} {places}" for reason, places in self.skipped.items()]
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
        return lines + [f"Warning: {warning}" for warning in self.warnings]

    def loss(self) -> str:
        return (
            f"The tokenizer has no token for {self.lost_bytes:,} of the text's "
            f"{self.text_bytes:,} bytes."
        )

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
