"""From SOURCEs to a token store, which is made once for each content and set of options."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lm.config import DataConfig
from lm.data import splits, token_files, vocabulary
from lm.data.builder import Builder
from lm.data.inputs import Inputs, gather
from lm.data.store import WORK_FILE, DamagedStore, Store, is_store, open_store, write_store
from lm.data.summary import Summary, Tally
from lm.data.text import check_encoding
from lm.data.tokens import Span, Tokens
from lm.data.walk import exclusion
from lm.errors import UserError, log
from lm.files import LOCK_FILE, cache_folder, digest, locked
from lm.tokenizer.build import is_gpt2, named_tokenizer, names_gpt2
from lm.tokenizer.core import Tokenizer

RECIPE_VERSION = 1  # Part of each key: raise it if the same input would give other tokens.


def prepare(config: DataConfig, tokenizer: Tokenizer | None, out: Path | None = None) -> Store:
    """`tokenizer`, if given, stands in for the one that `config` names."""
    if tokenizer is None and not (
        vocabulary.is_learned(config.tokenizer) or names_gpt2(config.tokenizer)
    ):
        tokenizer = named_tokenizer(config.tokenizer)  # A bad name is refused before any reading.
    check_encoding(config.encoding)
    if vocabulary.is_learned(config.tokenizer) and config.tokenizer != "char":
        vocabulary.bpe_size(config.tokenizer)
    if out is not None:
        _check_destination(out)
    listing = Tally(Summary(), config.skip_broken)
    training, held_out = (gather(names, config, listing) for names in (config.sources, config.val))
    for pattern in config.exclude:
        if exclusion(pattern) not in listing.summary.skipped:
            log.warning("Warning: --exclude %s matched nothing.", pattern)
    if held_out.content and (training.stores or training.token_files):
        log.warning("Warning: the --val text is not looked for in tokens, so training may hold it.")
    options = config.model_dump(
        exclude={"sources", "val", "exclude", "tokenizer"}, exclude_defaults=True
    )
    content = digest([RECIPE_VERSION, training.content, held_out.content, options])
    tokenizer = _settle_tokenizer(tokenizer, training, held_out, config, content)

    only_a_store = len(training.content) == len(training.stores) == 1 and not held_out.content
    if only_a_store and out is None and (training.stores[0].validation or not config.max_tokens):
        return training.stores[0].up_to(config.max_tokens)
    key = digest([content, tokenizer.fingerprint])
    folder = (out or cache_folder("stores") / key[:32]).absolute()
    if any(
        store.folder.resolve() == folder.resolve() for store in training.stores + held_out.stores
    ):
        raise UserError(f"{out} is one of the sources. Choose another --out.")
    with locked(folder, wait=True):
        with suppress(DamagedStore):
            if (store := open_store(folder, under_lock=True)).key == key:
                _tidy(folder, key)
                return _with_listing(replace(store, sources=config.sources), listing.summary)
            log.info("Replacing the store in %s, which holds other text or options.", folder)
        _build(folder, key, tokenizer, training, held_out, config, listing.summary)
        return _with_listing(open_store(folder), listing.summary)


def _check_destination(out: Path) -> None:
    if out.is_file() or (out.is_dir() and not is_store(out) and set(os.listdir(out)) - {LOCK_FILE}):
        raise UserError(f"{out} exists and is no token store. Choose a new or empty folder.")


def _settle_tokenizer(
    tokenizer: Tokenizer | None,
    training: Inputs,
    held_out: Inputs,
    config: DataConfig,
    content: str,
) -> Tokenizer:
    stores, wants_gpt2 = training.stores + held_out.stores, names_gpt2(config.tokenizer)
    if tokenizer is None and wants_gpt2:  # A store's copy serves, since clusters are often offline.
        held = (store.tokenizer for store in stores if is_gpt2(store.tokenizer))
        tokenizer = next(held, None) if stores else named_tokenizer(config.tokenizer)
    elif tokenizer is None and stores:
        log.info("A store brings its own tokenizer, so no other is trained.")
        tokenizer = stores[0].tokenizer
    for store in stores:
        if store.tokenizer != tokenizer:
            raise UserError(
                f"The store {store.folder} was made with another tokenizer. Use its own "
                f"(data.tokenizer={store.folder}), or prepare its text again."
            )
    if tokenizer is not None:
        return tokenizer
    if files := training.token_files + held_out.token_files:
        raise UserError(
            f"{files[0]} holds token ids, which name no tokenizer. Name the one that made them, "
            "as in --tokenizer gpt2."
        )
    return vocabulary.learn_tokenizer(training.text, held_out.text, config, content)


def _build(
    folder: Path,
    key: str,
    tokenizer: Tokenizer,
    training: Inputs,
    held_out: Inputs,
    config: DataConfig,
    listing: Summary,
) -> None:
    def tokens(spans: Sequence[Span]) -> Tokens:
        return Tokens(spans, tokenizer.vocab_size)

    builder = Builder(folder, key, tokenizer, config, by_hash=not config.val)
    text_bytes = training.text_bytes + held_out.text_bytes
    train, validation, summary = builder.build(training.text, held_out.text, text_bytes)
    summary.files = listing.files

    more_train, more_validation = _existing_tokens(training, held_out, summary)
    if config.max_tokens is not None:
        room = config.max_tokens - len(tokens(train if config.val else train + validation))
        summary.reached_max_tokens |= len(tokens(more_train)) > room
        more_train = tokens(more_train).between(0, room)
    if not config.val and not more_validation:
        more_train, more_validation = splits.last_tenth(tokens(more_train))
    train, validation = train + more_train, validation + more_validation
    if not train and not validation:
        notes = _merged(summary, listing).notes()
        raise UserError("\n".join([f"There is no text in {', '.join(config.sources)}.", *notes]))
    if not train and config.val:
        raise UserError("Nothing is left for training: all the text is in the --val set too.")

    write_store(folder, key, tokenizer, tokens(train), tokens(validation), summary, config.sources)
    _tidy(folder, key)


def _tidy(folder: Path, key: str) -> None:
    """Removes what is left of the work, and of any other store that was in this folder."""
    (folder / WORK_FILE).unlink(missing_ok=True)
    for path in folder.iterdir():
        if re.fullmatch(r"[0-9a-f]{8}-[ab]-\d+\.tokens", path.name) and path.name[:8] != key[:8]:
            path.unlink()


def _existing_tokens(
    training: Inputs, held_out: Inputs, summary: Summary
) -> tuple[list[Span], list[Span]]:
    """Stores and token files keep their own division, unless a validation set is named."""
    train: list[Span] = []
    theirs: list[Span] = []
    for store in training.stores:
        train += store.train.spans
        theirs += store.validation.spans
    named = {path.resolve() for path in held_out.token_files}
    for path in training.token_files:
        if path.resolve() not in named:
            (theirs if token_files.is_validation(path) else train).append(token_files.span_of(path))
    summary.documents += sum(store.summary.documents for store in training.stores + held_out.stores)
    if not held_out.content:
        return train, theirs

    for path in sorted({span.path for span in theirs}):
        summary.skip("validation tokens that --val replaces", str(path))
    validation = [token_files.span_of(path) for path in held_out.token_files]
    for store in held_out.stores:
        validation += store.train.spans + store.validation.spans
    return train, validation


def _merged(summary: Summary, listing: Summary) -> Summary:
    return summary.model_copy(update={"skipped": listing.skipped | summary.skipped})


def _with_listing(store: Store, listing: Summary) -> Store:
    """What a walk leaves out does not change the store, so it is listed anew each time."""
    return replace(store, summary=_merged(store.summary, listing))
