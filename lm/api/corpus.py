"""Preparing a corpus, for `lm prepare` and for training alike."""

from pathlib import Path

from lm.config import DataConfig
from lm.data.prepare import prepare
from lm.data.store import Store
from lm.data.vocabulary import is_learned
from lm.errors import log
from lm.tokenizer.build import named_tokenizer
from lm.tokenizer.core import Tokenizer


def prepare_corpus(
    config: DataConfig, out: Path | None = None, tokenizer: Tokenizer | None = None
) -> Store:
    """`tokenizer`, if given, stands in for the one that `config` names."""
    if tokenizer is None and not is_learned(config.tokenizer):
        tokenizer = named_tokenizer(config.tokenizer)
    store = prepare(config, tokenizer, out)
    for line in store.describe():
        log.info("%s", line)
    return store
