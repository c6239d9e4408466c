"""Sources with their targets, for an encoder-decoder. Each side fills a row of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lm.data.formats.answers import Answers
from lm.data.packing import Packed
from lm.data.store.manifest import Store
from lm.data.template import Template
from lm.data.token_records import Counts, RecordSizes
from lm.errors import UserError
from lm.tokenizer.base import Ids, Tokenizer


class Pairs(Answers):
    how_to_give = "pairs. Give --pairs SOURCES TARGETS, or a table as --data"
    keeps_texts_apart = True
    takes_text = False
    # A translator has pairs to spare, and every step would pay for the length of its longest.
    share_to_spare = 0.002

    @property
    def templates(self) -> tuple[str, str]:
        return self.data.prompt or "{source}", self.data.answer or "{target}"

    def nothing_in(self, notes: Sequence[str]) -> UserError:
        if not self.data.pairs:
            notes = [*notes, "For two text files, line by line, give --pairs SOURCES TARGETS."]
        return super().nothing_in(notes)

    def encode_answer(self, prompt: str, answer: str, tokenizer: Tokenizer) -> Ids:
        return tokenizer.encode_after("", answer)  # A translation is a text of its own.

    def key_options(self) -> dict[str, Any]:
        return super().key_options() | {"for_encoder": True}

    def check_stored_template(self, stored: Template, store: Store) -> None:
        if not stored.prompt:
            raise UserError(
                f"{store.folder} holds conversations, and an encoder-decoder needs pairs."
            )
        super().check_stored_template(stored, store)

    def estimated_epoch(self, tokens: int, examples: int, padded_to: int) -> int:
        return tokens // 2  # A step's tokens are counted on one side.

    def how_to_train(self, store: str) -> list[str]:
        return ["translator"]

    def places(self, sizes: RecordSizes) -> Counts:
        """The longer side decides. The end token, which the answer has, ends the source too."""
        return np.asarray(np.maximum(sizes.prompt + 1, sizes.answer))

    def describe_filling(self, rows: Packed) -> str:
        room = len(rows) * rows.length
        sources = int((rows.record_sizes.prompt[rows.fitting] + 1).sum())
        return f"{sources / room:.0%} full of sources, and {rows.scored / room:.0%} of targets"
