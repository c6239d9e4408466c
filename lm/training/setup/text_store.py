"""The store of the plain text that a run mixes with its examples, and the split of the two."""

from collections.abc import Sequence
from dataclasses import replace

from lm.config.data import DataConfig
from lm.data.derived import ValidationWasSeen, with_unseen_validation
from lm.data.formats.mixed_text import text_format
from lm.data.formats.text_columns import CHATS_READ_WHOLE
from lm.data.prepare import prepare_corpus
from lm.data.store.manifest import Store, is_store
from lm.errors import UserError
from lm.files import full_path
from lm.ingest.sources.columns import TEXT_COLUMNS
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.turns import without_turn_tokens


def prepare_text(data: DataConfig, tokenizer: Tokenizer) -> Store:
    """With no tokens for turns, so their spellings stay text, and pretraining's store serves."""
    store = prepare_corpus(text_format(data), tokenizer=without_turn_tokens(tokenizer), quiet=True)
    if files := store.summary.noted.get(CHATS_READ_WHOLE):
        raise UserError(
            f"{files.places[0]} holds conversations, among plain text. Give each kind its own "
            "--data, so that the conversations go through the model's chat template."
        )
    if not any(is_store(full_path(name)) for name in data.text):
        _check_is_no_table_of_examples(store)
    return replace(store, sources=data.text)


def _check_is_no_table_of_examples(text: Store) -> None:
    """A table with a misspelt column must not be learned as text."""
    if others := [name for name in text.summary.columns if name.casefold() not in TEXT_COLUMNS]:
        raise UserError(
            f"There are no examples in {', '.join(text.sources)}, and its column {others[0]} may "
            "not be plain text. Give it the other examples' columns. To mix it in as text, make "
            "a store of it with `lm prepare`, and give that."
        )


def joined_apart(examples: Store, text: Store, earlier: Sequence[Store]) -> Store:
    """`examples` with their `text`, split so that neither trains on what the other holds out.

    Only the examples have been kept apart from the `earlier` corpora so far.
    """
    names = ", ".join(text.sources)
    # If its own validation set was seen, the last corpus lends one, so those of its kind go last.
    earlier = sorted(earlier, key=lambda each: each.tokenizer == text.tokenizer)
    try:
        text = with_unseen_validation(text, earlier)
    except ValidationWasSeen:
        raise UserError(
            f"The model was trained on most of what would be held out of {names}. Mix in the whole "
            "corpus that it was trained on, or text that it has not seen."
        ) from None
    try:
        if all(each.fingerprint != text.fingerprint for each in earlier):
            examples = with_unseen_validation(examples, [text])
    except ValidationWasSeen:
        raise UserError(
            f"Most of the validation examples are also in {names}, which would be trained on. "
            "Name other examples with --val, or mix in other text."
        ) from None
    try:
        return replace(examples, text=with_unseen_validation(text, [examples]))
    except ValidationWasSeen:
        raise UserError(
            f"The examples repeat most of what is held out of {names}, so its "
            "validation loss would mislead. Make them from its training text alone, or mix in "
            "other text."
        ) from None
