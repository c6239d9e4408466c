"""What the formats of examples share: each comes from a table's row, and is stored as records."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt64

from lm.data.derived import with_unseen_validation
from lm.data.formats.base import ExampleFormat, refuse_company
from lm.data.inputs import Source
from lm.data.packing import Packing
from lm.data.store.manifest import SourceTokens, Store
from lm.data.template import Template
from lm.data.token_records import TokenRecord
from lm.errors import UserError
from lm.ingest.readers import secrets
from lm.ingest.readers.rows import BrokenRow, Row
from lm.ingest.sources.base import Document, OtherFile, RowReader, documents
from lm.ingest.sources.contents import NO_TABLES, pass_over
from lm.ingest.summary import Summary, Tally
from lm.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class Example(Document):
    """Its pieces are all that it says, from which a tokenizer can be learned."""

    prompt: str  # Of a conversation, it is all before the first reply.
    answers: Sequence[str] = ()
    input: str = ""  # what a user would type to get this prompt

    def without_secrets(self, tally: Tally) -> "Example":
        """It masks every field, a subclass's too."""
        texts, counts = zip(*map(secrets.mask_and_count, self.pieces()), strict=True)
        if not any(counts):
            return self
        tally.masked(max(counts), self.place)  # Each text repeats the prompt.
        masked = {each.name: _masked(getattr(self, each.name)) for each in fields(self)}
        masked["pieces"] = lambda: texts
        return replace(self, **masked)


class RecordFormat(ExampleFormat, Packing):
    nothing_found = "There are no examples in"
    is_packed = True

    def check_can_be_divided(self, flag: str) -> None:
        raise UserError(f"{flag} is for documents. Examples are prepared in one process.")

    # From rows to examples

    @abstractmethod
    def read_row(self, row: Row) -> list[Example]:
        """For a row that cannot be used, it raises `row.error`."""

    def row_reader(self, first: Sequence[Row], tally: Tally, place: str) -> RowReader:
        self.check_columns(first, self.columns)
        return RowReader(self.columns, self.read_row)

    def check_columns(self, first: Sequence[Row], columns: Sequence[str]) -> None:
        present = column_names(first)
        for column in columns:
            if all(row.lacks(column) for row in first):
                nearest = get_close_matches(column, present, 1)
                hint = f"Did you mean {nearest[0]}? " if nearest else ""
                raise UserError(
                    f"{first[0].place}: there is no column {column} (it has "
                    f"{', '.join(present):.200}). {hint}{self.advice}."
                )

    @property
    def advice(self) -> str:
        return f"Give it the columns {', '.join(self.columns)}"

    def read_other_file(self, file: OtherFile, tally: Tally) -> Iterable[Document]:
        pass_over(file, self.data, tally)
        return []

    def divide(self, document: Document, tally: Tally) -> Iterable[Document]:
        if isinstance(document, Example):
            return [document]
        tally.skipped(NO_TABLES, document.place)
        return []

    def examples_in(self, source: Source, tally: Tally, tokenizer: Tokenizer) -> Iterator[Example]:
        if source.stored or source.token_files:
            raise UserError(
                f"{source.name} holds tokens, and examples come from tables. A store of examples "
                "cannot stand beside other sources."
            )
        for example in documents(source.text, self, tally):
            assert isinstance(example, Example)  # `divide` lets no other through.
            tally.tokenized(tokenizer, example.pieces(), example.place)
            yield example

    # From examples to records

    @abstractmethod
    def encode(self, example: Example, tokenizer: Tokenizer) -> list[TokenRecord]:
        """A record is the unit that is packed, and that leak checks move between the two splits."""

    def read_records(
        self, source: Source, tally: Tally, tokenizer: Tokenizer
    ) -> Iterator[tuple[Example, list[TokenRecord]]]:
        """Each example with its records, and with nothing stored."""
        for example in self.examples_in(source, tally, tokenizer):
            try:
                records = self.encode(example, tokenizer)
            except BrokenRow as error:
                tally.broken(error)
            else:
                yield example, records

    def held_out_by(self, example: Example) -> str:
        """Examples that share this go to the same split. Letter case and spacing do not count."""
        return " ".join(example.prompt.casefold().split())

    @abstractmethod
    def template(self) -> Template:
        """What a model's users must know of how its examples were made."""

    def encoder(self, tokenizer: Tokenizer) -> "ExampleEncoder":
        return ExampleEncoder(self, tokenizer)

    # Its store

    def tokenizer_key(self, tokenizer: Tokenizer) -> list[object]:
        return [tokenizer.fingerprint, tokenizer.eos, tokenizer.chat_template]

    def check_store(self, store: Store, is_used_alone: bool) -> None:
        super().check_store(store, is_used_alone)
        if not is_used_alone:
            raise refuse_company(store)

    def reuse(self, store: Store, tokenizer: Tokenizer, is_copied: bool) -> Store | None:
        if self.data.max_tokens and self.data.max_tokens < len(store.train):
            raise UserError(f"--max-tokens cannot cut {store.folder}, a store of examples.")
        return with_unseen_validation(store)


class ExampleEncoder:
    """Encodes the examples of one store. A format has a subclass if they depend on one another."""

    def __init__(self, example_format: RecordFormat, tokenizer: Tokenizer):
        self._format = example_format
        self._tokenizer = tokenizer

    def encode(self, example: Example, is_given: bool) -> list[TokenRecord]:
        """The validation sets that the user has given come after all the other sources."""
        return self._format.encode(example, self._tokenizer)

    def note_written(self, record: TokenRecord) -> None:
        """The token budget may end before a record that was encoded."""

    def hold_out(
        self, proposed: Bool[np.ndarray, " records"], keys: UInt64[np.ndarray, " records"]
    ) -> Bool[np.ndarray, " records"]:
        """Which records to hold out. Those that have the same key must stay together."""
        return proposed

    def template(self, sources: Sequence[SourceTokens], summary: Summary) -> Template:
        """`sources` have their final split."""
        return self._format.template()


def column_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(str(name) for row in rows for name in row.values))


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _masked(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each) for each in value]
    return secrets.masked(value) if isinstance(value, str) else value
