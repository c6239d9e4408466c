"""From SOURCEs to a token store, which is made once for each content and set of options."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from lm.config.data import DataConfig
from lm.data import token_files, vocabulary
from lm.data.assembly import assemble, make_store, with_own_validation
from lm.data.builder import Builder
from lm.data.classes import named_on_purpose
from lm.data.derived import with_unseen_validation
from lm.data.inputs import Inputs, check_kind, nothing_in
from lm.data.label_builder import LabelBuilder
from lm.data.leaks.separation import separate
from lm.data.mixture import check_weights
from lm.data.record_builder import RecordBuilder
from lm.data.store.destination import check_destination, open_or_build
from lm.data.store.manifest import (
    READER,
    Store,
)
from lm.errors import UserError, log
from lm.files import cache_folder, digest
from lm.ingest.sources.examples import template_warnings, templates_of
from lm.ingest.sources.hub import pinning
from lm.ingest.sources.unused import check_exclude, check_reading_options
from lm.ingest.summary import Tally
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.build import is_gpt2, named_tokenizer, names_gpt2
from lm.tokenizer.replies import with_chat_template


def prepare_corpus(
    config: DataConfig,
    out: Path | None = None,
    tokenizer: Tokenizer | None = None,
    once_listed: Callable[[], None] = lambda: None,
    quiet: bool = False,
    overwrite: bool = False,
) -> Store:
    """`tokenizer`, if given, stands in for the one that `config` names.

    `once_listed` is called between finding the files and tokenizing them, which may take hours.
    """
    is_learned = vocabulary.is_learned(config.tokenizer)
    if tokenizer is None and not (is_learned or names_gpt2(config.tokenizer)):
        tokenizer = named_tokenizer(config.tokenizer)  # A bad name is refused before any reading.
    if is_learned and config.tokenizer != "char":
        vocabulary.bpe_size(config.tokenizer)
    if out:
        check_destination(out)
    with pinning(config, out) as pinned:
        corpus = _Corpus(pinned)
        once_listed()
        store = corpus.store(tokenizer, out, overwrite)
    if not quiet:
        log.info("%s", "\n".join(store.describe()))
    return store


def _check_same_turns(store: Store, tokenizer: Tokenizer | None) -> None:
    """A store of conversations has the chat template that made it, which its run then keeps."""
    is_chats = store.template and not (store.template.prompt or store.labels)
    if is_chats and tokenizer and tokenizer.chat_template:
        theirs = store.tokenizer.chat_template
        if theirs not in (tokenizer.chat_template, with_chat_template(tokenizer).chat_template):
            raise UserError(
                f"{store.folder} was made with another chat template than this model's. Give the "
                "table that it was made from."
            )


class _Corpus:
    def __init__(self, config: DataConfig):
        tally = Tally(config.skip_broken)
        training = Inputs(config.training, config, tally, by_split=True)
        held_out = Inputs(config.held_out, config, tally)
        self.config, self.training, self.held_out = config, training, held_out
        self.listing, self.stores = tally.summary, training.stores + held_out.stores
        check_weights(config.weights, [s.name for s in training.sources if not s.is_held_out])
        own = [source.own_validation for source in training.sources if source.own_validation]
        self.given = [*held_out.sources, *own]  # the validation sets that are read as text
        check_exclude(config, [*training.text, *held_out.text], self.listing)
        not_options = {"sources", "val", "pairs", "val_pairs", "tokenizer", "weights"}
        options = config.model_dump(exclude=not_options, exclude_defaults=True)
        options |= {"for_encoder": True} if config.for_encoder else {}
        if labels := named_on_purpose(config.known_labels):
            options["labels"] = labels
        self.content = digest([READER, training.identity(), held_out.identity(), options])

    def store(self, given: Tokenizer | None, out: Path | None, overwrite: bool) -> Store:
        config, tokenizer = self.config, self.tokenizer(given)
        only_a_store = self.training.is_one_store and not config.held_out
        for source in self.stores:
            check_kind(source, config, only_a_store and out is None)
        if only_a_store and self.stores[0].marks:
            _check_same_turns(self.stores[0], given)
            return with_unseen_validation(self.stores[0].up_to(config.max_tokens))
        if config.has_examples and not (templates_of(config) or config.label):
            tokenizer = with_chat_template(tokenizer)
        if only_a_store and out is None and (self.stores[0].validation or not config.max_tokens):
            store = with_unseen_validation(self.stores[0].up_to(config.max_tokens))
            return replace(store, tokenizer=tokenizer)
        turns = [tokenizer.eos, tokenizer.chat_template] if config.has_examples else []
        key = digest([self.content, tokenizer.fingerprint, *turns])
        folder = (out or cache_folder("stores") / key[:32]).absolute()
        if folder.resolve() in self._folders_of_tokens():
            raise UserError(
                f"{out} is one of the sources, or holds their tokens. Choose another --out."
            )
        store = open_or_build(folder, key, partial(self._build, folder, key, tokenizer), overwrite)
        # What a walk leaves out does not change the store, so it is listed anew each time.
        store.summary.skipped = self.listing.skipped | store.summary.skipped
        store = store.renamed([s.name for s in (*self.training.sources, *self.held_out.sources)])
        # A base model and its chat model share a store, but not their end ids or template.
        return replace(store, sources=config.names, tokenizer=tokenizer)

    def _folders_of_tokens(self) -> set[Path]:
        """A store that was made from another refers to that one's shards."""
        sides = [side for store in self.stores for side in (store.train, store.validation)]
        shards = {span.path for side in sides for span in side.spans}
        folders = {path.parent for path in shards} | {store.folder for store in self.stores}
        return {folder.resolve() for folder in folders}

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
        token_files.check_character_ids(files, tokenizer)
        if tokenizer is None and files:
            raise UserError(
                f"{files[0]} holds token ids, which name no tokenizer. Name the one that made "
                "them, as in --tokenizer gpt2."
            )
        texts = self.training.text, [text for source in self.given for text in source.text]
        return tokenizer or vocabulary.learn_tokenizer(*texts, config, self.content)

    def _build(self, folder: Path, key: str, tokenizer: Tokenizer) -> Store:
        config, training, given = self.config, self.training.sources, self.given
        examples = None
        if config.has_examples:
            kind = LabelBuilder if config.label else RecordBuilder
            examples = kind(folder, key, tokenizer, config)
            built, summary = examples.build(training, given)
        else:
            written, summary = Builder(folder, key, tokenizer, config).build(training, given)
            built = assemble(self.training, given, written, config, tokenizer.vocab_size, summary)
        summary.files += self.listing.files
        summary.documents += sum(store.summary.documents for store in self.stores)
        summary.warnings += template_warnings(config)
        if not any(source.train or source.validation for source in built):
            raise nothing_in(config, self.listing.notes() + summary.notes())
        check_reading_options(config, summary)

        are_given = [source.brings_validation for source in training]
        are_given += [True] * len(self.held_out.sources)
        pairs = zip(with_own_validation(training, built), are_given, strict=True)
        sources = [source._replace(is_given=is_given) for source, is_given in pairs]
        sources = separate(sources, tokenizer, summary, bool(config.label))
        if any(are_given) and not any(source.train for source in sources):
            raise UserError(
                "Nothing is left for training: all the text is in the validation set too."
            )
        if config.val:  # It replaces a file of validation tokens that was given as a source.
            own, named = sources[: len(training)], sources[len(training) :]
            sources = [source for source in own if not source.is_held_out] + named
        template = examples.template_for(sources) if examples else None
        return make_store(folder, key, tokenizer, sources, summary, config.names, template)
