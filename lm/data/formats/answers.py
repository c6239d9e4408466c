"""Prompts with answers, and conversations. Only the answers are scored."""

from collections.abc import Sequence
from typing import ClassVar

from lm.config.schema import Config
from lm.data.corpus import Datasets
from lm.data.formats.answer_columns import ChatRows, TemplateRows
from lm.data.formats.mixed_text import mixed_with
from lm.data.formats.prompted import Prompted
from lm.data.formats.text_columns import names_in
from lm.data.store.manifest import Store
from lm.data.template import BARE, Template
from lm.data.vocabulary import is_learned
from lm.errors import UserError
from lm.ingest.readers import chats
from lm.ingest.readers.rows import Row
from lm.ingest.readers.templates import columns_of
from lm.ingest.sources.base import RowReader
from lm.ingest.summary import Tally
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.turns import without_turn_tokens


class Answers(Prompted):
    """A row is read by --prompt and --answer, or without those, as a conversation."""

    name = "answers"
    usual_columns = chats.COLUMNS
    how_to_give = "text to train on. Name a file or a folder with --data"
    keeps_texts_apart: ClassVar[bool] = False  # A prompt and its answer are two texts, not one.
    takes_text: ClassVar[bool] = True

    @property
    def templates(self) -> tuple[str, str] | None:
        """The prompt's and the answer's. With none, rows are conversations."""
        data = self.data
        if data.pairs or data.val_pairs:
            return data.prompt or "{source}\n", data.answer or "{target}"
        if data.prompt and data.answer:
            return data.prompt, data.answer
        return None

    def check_templates(self) -> None:
        data = self.data
        if self.templates is None and (data.prompt or data.answer):
            raise UserError("--prompt and --answer go together.")
        if self.templates and data.column:
            raise UserError("--column is for documents, and not for prompts and answers.")
        self.refuse_options(["label"], "{} is for a classifier, and not for prompts and answers.")

    def template(self) -> Template:
        prompt, answer = self.templates or (None, None)
        return Template(prompt=prompt, answer=answer)

    def warnings(self) -> list[str]:
        if self.templates is None:
            return []
        prompt, answer = self.templates
        warnings = []
        if prompt.endswith("}") and answer.startswith("{") and not self.keeps_texts_apart:
            warnings.append(
                "nothing stands between the prompt and the answer. End --prompt with \\n."
            )
        if set(columns_of(answer)) <= set(columns_of(prompt)):
            warnings.append("the prompt gives away the answer, since it has the same columns.")
        return warnings

    # From rows to examples

    @property
    def columns(self) -> list[str]:
        in_templates = [name for each in self.templates or () for name in columns_of(each)]
        return list(dict.fromkeys([*in_templates, *names_in(self.data.column)]))

    @property
    def advice(self) -> str:
        if self.templates and not self.data.prompt:
            return "Give it a header that names source and target, or give --prompt and --answer"
        return "Correct --prompt or --answer"

    def row_reader(self, first: Sequence[Row], tally: Tally, place: str) -> RowReader:
        if self.templates is None:
            conversations = ChatRows(first, self.data, tally)
            return RowReader(conversations.columns, conversations.read)
        self.check_columns(first, self.columns)
        ignored = self.data.ignore_columns
        rows = TemplateRows(self.templates, first, ignored, self.keeps_texts_apart, tally)
        return RowReader(rows.columns, rows.read)

    # Its store and its rows

    def check_stored_template(self, stored: Template, store: Store) -> None:
        if stored.both == BARE.both and not (self.keeps_texts_apart or self.data.prompt):
            raise UserError(
                f"{store.folder} was made for an encoder-decoder, so nothing stands between its "
                "sources and targets. Give the pairs themselves, or prepare them without --seq2seq."
            )
        super().check_stored_template(stored, store)

    def how_to_train(self, store: str) -> list[str]:
        named = self.data.tokenizer
        if named == "bytes" or is_learned(named):  # No model has this tokenizer.
            return ["small", "--answers-only", "--tokenizer", store]
        return ["instruct", "--init", named]

    def datasets(self, store: Store, config: Config, window: int) -> Datasets:
        examples = super().datasets(store, config, window)
        return mixed_with(examples, store.text, config, window) if store.text else examples

    def last_token(self, tokenizer: Tokenizer, config: Config) -> int | None:
        """PEFT stops an adapter at its base's end id alone.

        Where a template ends a turn with a token of its own, the model learns to write that next.
        """
        return without_turn_tokens(tokenizer).eos if config.lora.tokens else None
