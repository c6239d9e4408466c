"""Plain text: documents end to end, cut into windows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lm.config.schema import Config
from lm.data.corpus import ValidationSet
from lm.data.datasets import Dataset, Windows, windows_of
from lm.data.derived import with_unseen_validation
from lm.data.formats import text_columns
from lm.data.formats.base import ExampleFormat, Stretch
from lm.data.leaks.stream import TokenStream
from lm.data.store.manifest import SourceTokens, Store
from lm.errors import UserError
from lm.ingest.readers.members import File
from lm.ingest.readers.rows import Row
from lm.ingest.readers.templates import columns_of
from lm.ingest.sources.base import Document, OtherFile, RowReader, at_markers
from lm.ingest.sources.columns import TEXT_COLUMNS
from lm.ingest.sources.contents import text_documents
from lm.ingest.summary import Summary, Tally
from lm.tokenizer.base import Tokenizer


class Text(ExampleFormat):
    name = "text"
    contents = "documents"
    usual_columns = TEXT_COLUMNS

    def check(self) -> None:
        super().check()
        if (self.data.prompt is None) != (self.data.answer is None):
            raise UserError("--prompt and --answer go together.")
        of_examples = ("prompt", "pairs", "val_pairs", "answers_only", "label")
        self.refuse_options(of_examples, "{} makes examples, and this takes plain text.")

    def unused_option(self, summary: Summary) -> str | None:
        marker, template = self.data.split_on, self.data.template
        if marker and not summary.found_split_marker:
            hint = " A shell passes a newline as $'\\n'." if "\\n" in marker else ""
            return f"The marker of --split-on never occurred.{hint}"
        if template and not set(columns_of(template)) <= set(summary.columns):
            return "--template was not used, since no table has its columns."
        return super().unused_option(summary)

    # From files to documents

    @property
    def columns(self) -> list[str]:
        in_template = columns_of(self.data.template or "")
        return list(dict.fromkeys([*in_template, *text_columns.names_in(self.data.column)]))

    @property
    def advice(self) -> str:
        return text_columns.advice(self.data)

    def row_reader(self, first: Sequence[Row], tally: Tally, place: str) -> RowReader:
        return text_columns.TextColumns(first, self.data, tally, place).reader()

    def read_other_file(self, file: OtherFile, tally: Tally) -> Iterable[Document]:
        return text_documents(file, self.data, tally)

    def meet_unclear_table(self, path: File, error: UserError, tally: Tally) -> None:
        tally.skipped("tables with no clear column of text; to use them, add --column", str(path))

    def divide(self, document: Document, tally: Tally) -> Iterable[Document]:
        return at_markers(document, self.data.split_on, tally)

    # Its store

    def reuse(self, store: Store, tokenizer: Tokenizer, is_copied: bool) -> Store | None:
        must_be_split = self.data.max_tokens and not store.validation
        if is_copied or must_be_split:
            return None
        store = with_unseen_validation(store.up_to(self.data.max_tokens))
        return replace(store, tokenizer=tokenizer)

    def shown(
        self, stream: TokenStream, store: Store, run: Config | None
    ) -> Iterator[list[Stretch]]:
        tokenizer = store.tokenizer
        opening = [tokenizer.end_of_text, *tokenizer.prefix]
        for start, stop in stream.each_text():
            ids = stream.tokens.read(start, stop).tolist()
            if ids[: len(opening)] == opening:
                ids = ids[len(opening) :]
            elif ids[0] == tokenizer.end_of_text:
                ids = ids[1:]
            if text := tokenizer.decode(ids):
                yield [Stretch(text, is_scored=True)]

    # Its rows

    def for_longer_context(self, config: Config) -> Config:
        return config.changed({"train.sequence_length": config.model.context})

    def training_rows(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> Dataset:
        return Windows(source.train, window, store.training_identity(source))

    def validation_set(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> ValidationSet:
        windows = Windows(source.validation, window, store.validation_identity, keep_remainder=True)
        scored = len(source.validation) - 1  # Nothing comes before the first.
        return ValidationSet(source.name, windows, scored, window, weight=scored)

    def check_rows(
        self, training: Windows, held_out: Windows, store: Store, config: Config
    ) -> list[str]:
        windows_of(store, training.length)  # which refuses too little text
        return []

    def epoch_tokens(self, source: SourceTokens, rows: Dataset, window: int) -> int:
        return len(source.train)
