"""Which of lm's own formats a command means, where no objective says so."""

from collections.abc import Sequence

from lm.config.data import DataConfig
from lm.data.formats.answers import Answers
from lm.data.formats.base import ExampleFormat
from lm.data.formats.labels import Labels
from lm.data.formats.pairs import Pairs
from lm.data.formats.text import Text
from lm.data.store.manifest import Store
from lm.errors import UserError


def asks_for_answers(data: DataConfig) -> bool:
    return bool(data.answers_only or data.prompt or data.pairs or data.val_pairs)


def format_for(
    data: DataConfig, seq2seq: bool = False, labels: Sequence[str] = ()
) -> ExampleFormat:
    """By the options. `seq2seq` is for an encoder-decoder, and `labels` are a classifier's."""
    if data.label and seq2seq:
        raise UserError("--label is for a classifier, and --seq2seq for an encoder-decoder.")
    if data.label:
        return Labels(data, tuple(labels))
    if seq2seq:
        return Pairs(data)
    return Answers(data) if asks_for_answers(data) else Text(data)


def format_of_store(store: Store, seq2seq: bool = False) -> ExampleFormat:
    """One that can show a store and make rows of it, though a plug-in's format may have made it."""
    by_contents = {"documents": Text, "answers": Pairs if seq2seq else Answers, "labels": Labels}
    return by_contents[store.contents](DataConfig())
