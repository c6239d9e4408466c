"""From SOURCEs to a token store, which is made once for each content and set of options."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lm.config.schema import DataConfig
from lm.data import vocabulary
from lm.data.assembly import assemble
from lm.data.builder import Builder
from lm.data.label_builder import LabelBuilder
from lm.data.mixture import check_weights
from lm.data.record_builder import RecordBuilder
from lm.data.sources import token_files
from lm.data.sources.examples import template_warnings, templates_of
from lm.data.sources.files import exclusion
from lm.data.sources.inputs import Inputs, check_kind, nothing_in
from lm.data.store.manifest import (
    READER,
    WORK_FILE,
    DamagedStore,
    Marks,
    Store,
    is_store,
    open_store,
    write_store,
)
from lm.data.store.summary import Summary
from lm.data.store.tally import Tally
from lm.data.store.tokens import fingerprint, joined
from lm.errors import UserError, log
from lm.files import cache_folder, digest
from lm.locks import LEASE_FILE, LOCK_FILE, locked
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.build import is_gpt2, named_tokenizer, names_gpt2
from lm.tokenizer.chat import with_chat_template

_LOCKS = {LOCK_FILE, LEASE_FILE}


def prepare_corpus(
    config: DataConfig,
    out: Path | None = None,
    tokenizer: Tokenizer | None = None,
    once_listed: Callable[[], None] = lambda: None,
    quiet: bool = False,
) -> Store:
    """`tokenizer`, if given, stands in for the one that `config` names.

    `once_listed` is called between finding the files and tokenizing them, which may take hours.
    """
    is_learned = vocabulary.is_learned(config.tokenizer)
    if tokenizer is None and not (is_learned or names_gpt2(config.tokenizer)):
        tokenizer = named_tokenizer(config.tokenizer)  # A bad name is refused before any reading.
    if is_learned and config.tokenizer != "char":
        vocabulary.bpe_size(config.tokenizer)
    is_taken = out and out.exists() and (out.is_file() or set(os.listdir(out)) - _LOCKS)
    if out and is_taken and not is_store(out):
        raise UserError(f"{out} exists and is no token store. Choose a new or empty folder.")
    corpus = _Corpus(config)
    once_listed()
    store = corpus.store(tokenizer, out)
    if not quiet:
        log.info("%s", "\n".join(store.describe()))
    return store


class _Corpus:
    def __init__(self, config: DataConfig):
        tally = Tally(config.skip_broken)
        training, held_out = (
            Inputs(names, config, tally) for names in (config.training, config.held_out)
        )
        self.config, self.training, self.held_out = config, training, held_out
        self.listing, self.stores = tally.summary, training.stores + held_out.stores
        check_weights(config.weights, [s.name for s in training.sources if not s.is_held_out])
        if config.val and (training.stores or training.token_files):
            log.warning("Warning: --val text is not looked for in tokens, so they may hold it.")
        not_options = {"sources", "val", "pairs", "val_pairs", "tokenizer", "weights"}
        options = config.model_dump(exclude=not_options, exclude_defaults=True)
        options |= {"for_encoder": True} if config.for_encoder else {}
        self.content = digest([READER, training.identity(), held_out.identity(), options])

    def store(self, given: Tokenizer | None, out: Path | None) -> Store:
        config, tokenizer = self.config, self.tokenizer(given)
        only_a_store = self.training.is_one_store and not config.held_out
        for source in self.stores:
            check_kind(source, config, only_a_store and out is None)
        if only_a_store and self.stores[0].marks:
            return self.stores[0].up_to(config.max_tokens)  # with the chat template that made it
        if config.has_examples and not (templates_of(config) or config.label):
            tokenizer = with_chat_template(tokenizer)
        if only_a_store and out is None and (self.stores[0].validation or not config.max_tokens):
            return replace(self.stores[0].up_to(config.max_tokens), tokenizer=tokenizer)
        turns = [tokenizer.eos, tokenizer.chat_template] if config.has_examples else []
        key = digest([self.content, tokenizer.fingerprint, *turns])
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
        for pattern in config.exclude:
            if {exclusion(pattern), exclusion(pattern, True)}.isdisjoint(store.summary.skipped):
                log.warning("Warning: --exclude %s matched nothing.", pattern)
        store = store.renamed([s.name for s in (*self.training.sources, *self.held_out.sources)])
        # A base model and its chat model share a store, but not their end ids or template.
        return replace(store, sources=config.names, tokenizer=tokenizer)

    def tokenizer(self, tokenizer: Tokenizer | None) -> Tokenizer:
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
                    f"(data.tokenizer={store.folder}), or with --init, prepare its text again "
                    "with that model as the --tokenizer."
                )
        files = self.training.token_files + self.held_out.token_files
        if of_characters := next(filter(token_files.holds_characters, files), None):
            advice = (
                f"{of_characters} holds nanoGPT's character ids, as its meta.pkl shows, and other "
                "tokenizers read them as nonsense. Give the text that they were made from, with "
                "--tokenizer char."
            )
            if tokenizer is None:
                raise UserError(advice)
            if tokenizer.kind != "char":
                log.warning("Warning: %s", advice)
        if tokenizer is None and files:
            raise UserError(
                f"{files[0]} holds token ids, which name no tokenizer. Name the one that made "
                "them, as in --tokenizer gpt2."
            )
        texts = self.training.text, self.held_out.text
        return tokenizer or vocabulary.learn_tokenizer(*texts, config, self.content)

    def _build(self, folder: Path, key: str, tokenizer: Tokenizer) -> Store:
        config, inputs, template = self.config, (self.training, self.held_out), None
        if config.has_examples:
            builder = LabelBuilder if config.label else RecordBuilder
            sources, summary, template = builder(folder, key, tokenizer, config).build(*inputs)
        else:
            written, summary = Builder(folder, key, tokenizer, config).build(*inputs)
            sources = assemble(*inputs, written, config, tokenizer.vocab_size, summary)
        summary.files += self.listing.files
        summary.documents += sum(store.summary.documents for store in self.stores)
        summary.warnings += _warnings(config, summary)
        train, held = joined([s.train for s in sources]), joined([s.validation for s in sources])
        if not (train or held):
            raise nothing_in(config, self.listing.notes() + summary.notes())
        if not train and config.held_out:
            raise UserError("Nothing is left for training: all the text is in the --val set too.")
        counts = [source.counts() for source in sources]
        each = [source.marks for source in sources if source.marks]
        marks = Marks(*map(joined, zip(*each, strict=True))) if each else None
        identity = fingerprint(train, held, *marks or ())
        if template and template.labels:  # The tokens have only their numbers.
            identity = digest([identity, template.labels])
        store = Store(folder, key, tokenizer, train, held, identity, summary, config.names, counts)
        return replace(store, template=template, marks=marks)


def _warnings(config: DataConfig, summary: Summary) -> list[str]:
    warnings = summary.unused_options(config) + template_warnings(config)
    if "train" in summary.split_names and (held_out := summary.split_names.get("held out")):
        warnings.append(
            f"files that are named as test or validation sets are trained on {held_out}. Give a "
            "validation set with --val, and leave a test set out with --exclude."
        )
    return warnings


def _tidy(folder: Path, key: str) -> None:
    """Removes what is left of the work, and of any other store that was in this folder."""
    (folder / WORK_FILE).unlink(missing_ok=True)
    for path in folder.iterdir():
        if (
            re.fullmatch(r"[0-9a-f]{8}-[abc]-\d+\.(tokens|marks)", path.name)
            and path.name[:8] != key[:8]
        ):
            path.unlink()
