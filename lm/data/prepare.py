"""From SOURCEs to a token store, which is made once for each content and set of options."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lm.config.schema import DataConfig
from lm.data import vocabulary
from lm.data.builder import Builder
from lm.data.readers.text import check_encoding
from lm.data.sources import token_files
from lm.data.sources.files import exclusion
from lm.data.sources.inputs import Inputs
from lm.data.store import splits
from lm.data.store.manifest import WORK_FILE, DamagedStore, Store, is_store, open_store, write_store
from lm.data.store.summary import Summary, Tally
from lm.data.store.tokens import Span, Tokens, fingerprint
from lm.errors import UserError, log
from lm.files import cache_folder, digest
from lm.locks import LEASE_FILE, LOCK_FILE, locked
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.build import is_gpt2, named_tokenizer, names_gpt2

RECIPE_VERSION = 1  # Part of each key: raise it if the same input would give other tokens.
_LOCKS = {LOCK_FILE, LEASE_FILE}


def prepare_corpus(
    config: DataConfig,
    out: Path | None = None,
    tokenizer: Tokenizer | None = None,
    once_listed: Callable[[], None] = lambda: None,
) -> Store:
    """`tokenizer`, if given, stands in for the one that `config` names.

    `once_listed` is called between finding the files and tokenizing them, which may take hours.
    """
    is_learned = vocabulary.is_learned(config.tokenizer)
    if tokenizer is None and not (is_learned or names_gpt2(config.tokenizer)):
        tokenizer = named_tokenizer(config.tokenizer)  # A bad name is refused before any reading.
    check_encoding(config.encoding)
    if is_learned and config.tokenizer != "char":
        vocabulary.bpe_size(config.tokenizer)
    is_taken = out and out.exists() and (out.is_file() or set(os.listdir(out)) - _LOCKS)
    if out and is_taken and not is_store(out):
        raise UserError(f"{out} exists and is no token store. Choose a new or empty folder.")
    corpus = _Corpus(config)
    once_listed()
    store = corpus.store(tokenizer, out)
    log.info("%s", "\n".join(store.describe()))
    return store


class _Corpus:
    def __init__(self, config: DataConfig):
        tally = Tally(config.skip_broken)
        training, held_out = (
            Inputs(names, config, tally) for names in (config.sources, config.val)
        )
        self.config, self.training, self.held_out = config, training, held_out
        self.listing, self.stores = tally.summary, training.stores + held_out.stores
        for pattern in config.exclude:
            if exclusion(pattern) not in self.listing.skipped:
                log.warning("Warning: --exclude %s matched nothing.", pattern)
        if config.val and (training.stores or training.token_files):
            log.warning("Warning: --val text is not looked for in tokens, so they may hold it.")
        not_options = {"sources", "val", "exclude", "tokenizer"}
        options = config.model_dump(exclude=not_options, exclude_defaults=True)
        self.content = digest([RECIPE_VERSION, training.identity(), held_out.identity(), options])

    def store(self, given: Tokenizer | None, out: Path | None) -> Store:
        config, tokenizer = self.config, self._tokenizer(given)
        only_a_store = self.stores and len(self.training.sources) == 1 and not config.val
        if only_a_store and out is None and (self.stores[0].validation or not config.max_tokens):
            return replace(self.stores[0].up_to(config.max_tokens), tokenizer=tokenizer)
        key = digest([self.content, tokenizer.fingerprint])
        folder = (out or cache_folder("stores") / key[:32]).absolute()
        if any(store.folder.resolve() == folder.resolve() for store in self.stores):
            raise UserError(f"{out} is one of the sources. Choose another --out.")
        with locked(folder, wait=True):
            store = None
            with suppress(DamagedStore):
                if (store := open_store(folder, under_lock=True)).key != key:
                    log.info("Replacing %s, a store of other text or options.", folder)
            if store is None or store.key != key:
                write_store(store := self._build(folder, key, tokenizer))
            _tidy(folder, key)
        # What a walk leaves out does not change the store, so it is listed anew each time.
        store.summary.skipped = self.listing.skipped | store.summary.skipped
        # A base model and its chat model share a store, but not their end ids or template.
        return replace(store, sources=config.sources, tokenizer=tokenizer)

    def _tokenizer(self, tokenizer: Tokenizer | None) -> Tokenizer:
        config, stores = self.config, self.stores
        if tokenizer is None and names_gpt2(config.tokenizer):
            # A store's copy serves, since clusters are often offline.
            held = (store.tokenizer for store in stores if is_gpt2(store.tokenizer))
            tokenizer = next(held, None) if stores else named_tokenizer(config.tokenizer)
        elif tokenizer is None and stores:
            log.info("A store brings its own tokenizer, so no other is trained.")
            tokenizer = stores[0].tokenizer
        for store in stores:
            if not tokenizer or store.tokenizer.fingerprint != tokenizer.fingerprint:
                raise UserError(
                    f"The store {store.folder} was made with another tokenizer. Use its own "
                    f"(data.tokenizer={store.folder}), or prepare its text again."
                )
        if tokenizer is None and (files := self.training.token_files + self.held_out.token_files):
            raise UserError(
                f"{files[0]} holds token ids, which name no tokenizer. Name the one that made "
                "them, as in --tokenizer gpt2."
            )
        texts = self.training.text, self.held_out.text
        return tokenizer or vocabulary.learn_tokenizer(*texts, config, self.content)

    def _build(self, folder: Path, key: str, tokenizer: Tokenizer) -> Store:
        config, tokens = self.config, partial(Tokens, vocab_size=tokenizer.vocab_size)
        builder = Builder(folder, key, tokenizer, config)
        train, validation, summary = builder.build(self.training, self.held_out)
        summary.files = self.listing.files

        more_train, more_validation = self._existing_tokens(summary)
        if config.max_tokens is not None:
            room = config.max_tokens - len(tokens(train if config.val else train + validation))
            summary.reached_max_tokens |= len(tokens(more_train)) > room
            more_train = tokens(more_train).between(0, room)
        if not config.val and not more_validation:
            more_train, more_validation = splits.last_tenth(tokens(more_train))
        both = tokens(train + more_train), tokens(validation + more_validation)
        if not any(both):
            notes = self.listing.notes() + summary.notes()
            raise UserError(
                "\n".join([f"There is no text in {', '.join(config.sources)}.", *notes])
            )
        if not both[0] and config.val:
            raise UserError("Nothing is left for training: all the text is in the --val set too.")
        return Store(folder, key, tokenizer, *both, fingerprint(*both), summary, config.sources)

    def _existing_tokens(self, summary: Summary) -> tuple[list[Span], list[Span]]:
        """Stores and token files keep their own division, unless a validation set is named."""
        train = [span for store in self.training.stores for span in store.train.spans]
        theirs = [span for store in self.training.stores for span in store.validation.spans]
        named = {path.resolve() for path in self.held_out.token_files}
        for path in self.training.token_files:
            if path.resolve() not in named:
                side = theirs if token_files.is_validation(path) else train
                side.append(token_files.span_of(path))
        summary.documents += sum(store.summary.documents for store in self.stores)
        if not self.config.val:
            return train, theirs

        for path in sorted({span.path for span in theirs}):
            Tally(False, summary).skipped("validation tokens that --val replaces", str(path))
        validation = [token_files.span_of(path) for path in self.held_out.token_files]
        for store in self.held_out.stores:
            validation += store.train.spans + store.validation.spans
        return train, validation


def _tidy(folder: Path, key: str) -> None:
    """Removes what is left of the work, and of any other store that was in this folder."""
    (folder / WORK_FILE).unlink(missing_ok=True)
    for path in folder.iterdir():
        if re.fullmatch(r"[0-9a-f]{8}-[ab]-\d+\.tokens", path.name) and path.name[:8] != key[:8]:
            path.unlink()
