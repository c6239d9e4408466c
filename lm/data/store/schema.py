"""What a store's manifest holds. docs/formats.md explains each key."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from lm.config.addresses import SourceName
from lm.data.template import Template
from lm.ingest.summary import Summary
from lm.records import Record

# How to read a store's tokens, whichever format made them. Documents are parted by end-of-text.
# The others are records, whose marks set answers apart. With "labels", an answer is no text.
Contents = Literal["documents", "answers", "labels"]


class StoredFile(Record):
    bytes: NonNegativeInt
    modified: int
    sha256: str


class StoredSpan(Record):
    file: str
    dtype: Annotated[str, Field(pattern=r"^[<>|][iu][1248]$")]
    offset: NonNegativeInt
    tokens: NonNegativeInt


class SourceCounts(Record):
    name: SourceName
    train_tokens: NonNegativeInt
    validation_tokens: NonNegativeInt
    is_held_out: bool = False  # It was given with --val.
    is_given: bool = False  # The user chose its validation set, in that way or another.


class StoreManifest(Record):
    key: str
    fingerprint: str
    tokenizer: str
    reader: PositiveInt
    sources: tuple[SourceName, ...]
    by_source: tuple[SourceCounts, ...]
    summary: Summary
    files: dict[str, StoredFile]
    train: list[StoredSpan]
    validation: list[StoredSpan]
    example_format: str
    contents: Contents
    template: Template | None
    train_marks: list[StoredSpan]
    validation_marks: list[StoredSpan]

    @model_validator(mode="after")
    def _check_spans(self) -> Self:
        for key in ("train", "validation"):
            spans, marks = getattr(self, key), getattr(self, f"{key}_marks")
            tokens = sum(span.tokens for span in spans)
            if self.contents != "documents" and tokens != sum(span.tokens for span in marks):
                raise ValueError(f"{key}_marks does not have one for each token")
            for n, span in (*enumerate(spans), *enumerate(marks)):
                end = span.offset + span.tokens * int(span.dtype[-1])
                size = self.files[span.file].bytes if span.file in self.files else 0
                if span.tokens and end > size:
                    raise ValueError(f"{key}.{n} lies beyond what files has of {span.file}")
            if tokens != sum(getattr(source, f"{key}_tokens") for source in self.by_source):
                raise ValueError(f"by_source does not add up to the tokens in {key}")
        return self
