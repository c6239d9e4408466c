"""Prompts with answers, put as sampling will put them, and packed side by side into rows."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import numpy as np

from lm.config.schema import Config
from lm.data.corpus import ValidationSet
from lm.data.formats import packed_rows
from lm.data.formats.answer_columns import ChatExample, input_in
from lm.data.formats.base import Fitting, Stretch
from lm.data.formats.records import Example, RecordFormat
from lm.data.leaks.stream import TokenStream
from lm.data.packing import Packed
from lm.data.store.manifest import SourceTokens, Store, is_store
from lm.data.template import Template, split_prompt
from lm.data.token_records import ANSWER, PROMPT, SECOND, START, TokenRecord
from lm.errors import UserError
from lm.files import full_path
from lm.ingest.readers.chats import ChatMessage, has_conversation
from lm.ingest.readers.prompt_rows import check_prompt_is_one_cell
from lm.ingest.readers.rows import BrokenRow, Row
from lm.ingest.readers.templates import columns_of, fill
from lm.tokenizer.base import Ids, Tokenizer
from lm.tokenizer.replies import encode_replies, with_chat_template
from lm.tokenizer.stored import load_tokenizer
from lm.tokenizer.turns import with_turn_tokens

_ONLY_THE_PROMPT = "{prompt}"


class Prompted(RecordFormat):
    """A row has an answer in each of `answer_columns`, and each becomes a record.

    Its prompt is made by --prompt. Without that, the column `prompt` is a user's turn in the
    model's chat template.
    """

    contents = "answers"
    fitted_settings = ("train.sequence_length", "train.batch_size")
    how_to_give = "examples to train on. Name a table with --data"
    answer_columns: ClassVar[Sequence[str]] = ("answer",)
    share_to_spare: ClassVar[float] = 0  # of the longest examples, for which rows do not grow

    def check(self) -> None:
        super().check()
        why = "{} is for documents, and not for prompts and answers."
        self.refuse_options(("template", "split_on"), why)
        self.check_templates()

    def check_templates(self) -> None:
        columns = " and ".join(self.answer_columns)
        why = f"{{}} cannot be used, since the answers come from {columns}."
        self.refuse_options(("answer", "column", "pairs", "val_pairs", "label"), why)

    def template(self) -> Template:
        if self.data.prompt is None:
            return Template()
        return Template(prompt=self.data.prompt, answer=f"{{{self.answer_columns[0]}}}")

    # From rows to records

    @property
    def columns(self) -> list[str]:
        return [*columns_of(self.data.prompt or _ONLY_THE_PROMPT), *self.answer_columns]

    def read_row(self, row: Row) -> list[Example]:
        columns = self.columns
        for column in columns:
            if has_conversation(row, column):  # A CSV spells one as text, which would be learned.
                raise UserError(
                    f"{row.place}: {column} holds a list of messages, and this objective takes no "
                    "conversations. Put the text alone in each cell."
                )
        if self.data.prompt is None:
            check_prompt_is_one_cell(row, [*columns, *self.data.ignore_columns])
        template = self.data.prompt or _ONLY_THE_PROMPT
        prompt = fill(template, row)
        answers = [row.text(column) for column in self.answer_columns]
        # The line break keeps a secret at the start of an answer from joining the prompt's end.
        texts = [f"{prompt}\n{answer}" for answer in answers]
        return [Example(row.place, lambda: texts, prompt, answers, input_in(row, template))]

    def encode(self, example: Example, tokenizer: Tokenizer) -> list[TokenRecord]:
        try:
            if isinstance(example, ChatExample):
                return _of_conversation(example.messages, example.learned, tokenizer)
            if self._prompt_template is not None:
                return self._after_prompt(example, tokenizer)
            return [_as_reply(example.prompt, answer, tokenizer) for answer in example.answers]
        except UserError as error:
            raise BrokenRow(f"{example.place}: {error}") from None

    @cached_property
    def _prompt_template(self) -> str | None:
        return self.template().prompt

    def _after_prompt(self, example: Example, tokenizer: Tokenizer) -> list[TokenRecord]:
        """The prompt is tokenized alone, as when sampling, and the end token closes the answer."""
        prompt, spaces = split_prompt(example.prompt, tokenizer)
        ids = tokenizer.encode_prompt(prompt)
        records = []
        for answer in example.answers:
            reply = [*self.encode_answer(prompt, spaces + answer, tokenizer), tokenizer.eos]
            marks = [PROMPT] * len(ids) + [ANSWER] * len(reply)
            records.append(TokenRecord.of([*ids, *reply], marks))
        return records

    def encode_answer(self, prompt: str, answer: str, tokenizer: Tokenizer) -> Ids:
        return tokenizer.encode_after(prompt, answer)

    # Its store

    def with_own_tokens(self, of_a_run: Tokenizer) -> Tokenizer:
        """A store that was made without tokens for turns keeps the template that made it."""
        if self._prompt_template:
            return of_a_run
        stores = filter(is_store, map(full_path, self.data.sources))
        if any(load_tokenizer(folder) == of_a_run for folder in stores):
            return of_a_run
        return with_turn_tokens(of_a_run)

    def tokenizer_for(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer if self._prompt_template else with_chat_template(tokenizer)

    def check_store(self, store: Store, is_used_alone: bool) -> None:
        super().check_store(store, is_used_alone)
        assert store.template is not None
        self.check_stored_template(store.template, store)

    def check_stored_template(self, stored: Template, store: Store) -> None:
        if self.data.prompt and stored.both != self.template().both:
            raise UserError(
                f"{store.folder} was made with other templates. Leave out --prompt and --answer, "
                "or give the table that it was made from."
            )

    def would_make(self, store: Store) -> bool:
        stored = store.template or Template()
        return super().would_make(store) and stored.both == self.template().both

    def reuse(self, store: Store, tokenizer: Tokenizer, is_copied: bool) -> Store | None:
        """A store of conversations has the chat template that made it, which its run then keeps."""
        assert store.template is not None
        theirs = store.tokenizer.chat_template
        differs = not store.template.prompt and tokenizer.chat_template not in (None, theirs)
        if differs and with_chat_template(tokenizer).chat_template != theirs:
            raise UserError(
                f"{store.folder} was made with another chat template than this model's. Give the "
                "table that it was made from."
            )
        return super().reuse(store, tokenizer, is_copied)

    def shown(
        self, stream: TokenStream, store: Store, run: Config | None
    ) -> Iterator[list[Stretch]]:
        for record in stream.each_record():
            if run is not None and self.places(record.sizes) > run.sequence_length:
                continue
            marks = np.where(record.marks == START, PROMPT, record.marks)
            edges = [0, *(np.flatnonzero(np.diff(marks)) + 1).tolist(), len(marks)]
            yield [
                Stretch(
                    store.tokenizer.decode(record.tokens[start:stop].tolist()),
                    is_scored=marks[start] in (ANSWER, SECOND),
                )
                for start, stop in pairwise(edges)
            ]

    # Its rows

    def fit(self, config: Config, store: Store, fitting: Fitting) -> Config:
        if fitting.has_begun:
            return config
        if not fitting.is_branch and "train.sequence_length" not in fitting.asked:
            sides = self._both_sides(store, config)
            config = packed_rows.with_longer_rows(config, sides, fitting, self.share_to_spare)
        packed_rows.check_few_are_lost(self._both_sides(store, config), store, config)
        return config

    def _both_sides(self, store: Store, config: Config) -> list[Packed]:
        length = config.sequence_length
        training = self.training_rows(store.as_one_source(), store, config, length)
        return [training, Packed(store.validation, store.validation_marks, length, "", self)]

    def training_rows(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> Packed:
        identity = store.training_identity(source)
        last = self.last_token(store.tokenizer, config)
        return Packed(source.train, source.train_marks, window, identity, self, last)

    def last_token(self, tokenizer: Tokenizer, config: Config) -> int | None:
        """One that every record must end with in training."""
        return None

    def validation_set(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> ValidationSet:
        identity = store.validation_identity
        rows = Packed(source.validation, source.validation_marks, window, identity, self)
        count = self.predictions(rows)
        return ValidationSet(source.name, rows, count, count / max(1, len(rows)), weight=count)

    def predictions(self, rows: Packed) -> int:
        """How many terms the loss has for these rows: what `loss_mask` adds up to."""
        return rows.scored

    def check_rows(
        self, training: Packed, held_out: Packed, store: Store, config: Config
    ) -> list[str]:
        lost = packed_rows.too_long([training, held_out], store, config)
        if not (len(training) and len(held_out)):
            side = "validation" if len(training) else "training"
            why = lost or "Add one with another prompt, or name a set with --val."
            raise UserError(f"No example is left for {side}. {why}")
        examples = len(training.fitting)
        a_step = examples / len(training) * config.train.batch_size
        return [
            f"Examples: {examples:,} for training and {len(held_out.fitting):,} for validation; "
            f"about {a_step:,.1f} a step. Sequences are {self.describe_filling(training)}.",
            *filter(None, [lost, packed_rows.faster_rows(training)]),
        ]

    def describe_filling(self, rows: Packed) -> str:
        full = rows.filled / len(rows) / rows.length
        return f"{full:.0%} full, and {rows.scored / rows.filled:.0%} of their tokens are scored"


def _as_reply(prompt: str, answer: str, tokenizer: Tokenizer) -> TokenRecord:
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    [record] = _of_conversation(messages, [1], tokenizer)
    return record


def _of_conversation(
    messages: Sequence[ChatMessage], learned: Sequence[int], tokenizer: Tokenizer
) -> list[TokenRecord]:
    """One record, unless the template rewrites earlier turns, as some do with reasoning."""
    records = []
    tokens: list[int] = []
    marks: list[int] = []
    for prompt, reply in encode_replies(tokenizer, messages, learned):
        if prompt[: len(tokens)] != tokens:
            records.append(TokenRecord.of(tokens, marks))
            marks = []
        marks += [PROMPT] * (len(prompt) - len(marks)) + [ANSWER] * len(reply)
        tokens = prompt + reply
    return [*records, TokenRecord.of(tokens, marks)]
