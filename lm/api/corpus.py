"""Preparing a corpus, for `lm prepare` and for training alike."""

from pathlib import Path

from lm.config import DataConfig
from lm.data.prepare import prepare
from lm.data.store import Store
from lm.errors import log
from lm.tokenizer.core import Tokenizer


def prepare_corpus(
    config: DataConfig, out: Path | None = None, tokenizer: Tokenizer | None = None
) -> Store:
    """`tokenizer`, if given, stands in for the one that `config` names."""
    store = prepare(config, tokenizer, out)
    for line in store.describe():
        log.info("%s", line)
    return store
