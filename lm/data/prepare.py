"""From SOURCEs to a token store, which is made once for each content and set of options."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lm.config.data import DataConfig
from lm.data import token_files, vocabulary
from lm.data.assembly import assemble, with_own_validation
from lm.data.builder import Builder
from lm.data.formats.base import ExampleFormat
from lm.data.formats.choosing import format_for
from lm.data.formats.records import RecordFormat
from lm.data.inputs import Inputs
from lm.data.leaks.separation import separate
from lm.data.mixture import check_weights
from lm.data.record_builder import RecordBuilder
from lm.data.store.destination import check_destination, open_or_build
from lm.data.store.in_bucket import check_bucket, open_or_upload
from lm.data.store.manifest import READER, SourceTokens, Store
from lm.data.workers.build import WorkerBuilder
from lm.data.workers.options import ONE_PROCESS, WorkOptions
from lm.errors import UserError, log, tell
from lm.files import cache_folder, digest
from lm.ingest.readers.tables import plugged_formats
from lm.ingest.sources.hub import pinning
from lm.ingest.sources.unused import check_exclude
from lm.ingest.summary import Summary, Tally
from lm.network.buckets import Bucket
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.build import is_gpt2, named_tokenizer, names_a_run, names_gpt2
from lm.tokenizer.turns import reads_tokens_of

# The settings that are not part of a store's key, or only by the content that they name.
_NOT_OPTIONS = {"sources", "val", "pairs", "val_pairs", "tokenizer", "weights"}
_NOT_OPTIONS |= {"text", "text_weights"}  # That text has a store of its own.


def prepare_corpus(
    example_format: ExampleFormat | DataConfig,
    out: Path | Bucket | None = None,
    tokenizer: Tokenizer | None = None,
    once_listed: Callable[[], None] = lambda: None,
    quiet: bool = False,
    overwrite: bool = False,
    work: WorkOptions = ONE_PROCESS,
) -> Store:
    """Settings alone stand for the format that they choose, as `lm prepare`'s options do.

    `tokenizer`, if given, stands in for the one that they name. `once_listed` is called between
    finding the files and tokenizing them, which may take hours.
    """
    if isinstance(example_format, DataConfig):
        example_format = format_for(example_format)
    example_format.check()
    _check_work(work, example_format)
    named = example_format.data.tokenizer
    is_learned = vocabulary.is_learned(named)
    if tokenizer is None and not (is_learned or names_gpt2(named)):
        tokenizer = named_tokenizer(named)  # A bad name is refused before any reading.
        if names_a_run(named):
            tokenizer = example_format.with_own_tokens(tokenizer)
    if is_learned and named != "char":
        vocabulary.bpe_size(named)
    if isinstance(out, Bucket):
        check_bucket(out)
    elif out:
        check_destination(out)
    with pinning(example_format.data, out) as pinned:
        corpus = _Preparation(replace(example_format, data=pinned), work)
        once_listed()
        store = corpus.store(tokenizer, out, overwrite)
    if not quiet:
        tell(store.describe())
    return store


def _check_work(work: WorkOptions, example_format: ExampleFormat) -> None:
    work.check()
    data = example_format.data
    if work.flag:
        example_format.check_can_be_divided(work.flag)
    if work.flag and data.max_tokens and data.tokenizer == "char":
        raise UserError(
            f"{work.flag} reads beyond --max-tokens, where --tokenizer char knows no characters. "
            "Choose another tokenizer, such as bytes."
        )


class _Preparation:
    def __init__(self, example_format: ExampleFormat, work: WorkOptions):
        data = example_format.data
        tally = Tally(data.skip_broken)
        self.format, self.work = example_format, work
        self.training = training = Inputs(data.training, example_format, tally, by_split=True)
        self.held_out = held_out = Inputs(data.held_out, example_format, tally)
        self.listing = tally.summary
        self.stores = training.stores + held_out.stores
        if work.cleans and (training.stores or training.token_files):
            raise UserError(
                "--dedupe and --filter work on text, and a source here is tokens already. Give "
                "the text that they were made from, or mix them in afterwards."
            )
        check_weights(data.weights, [s.name for s in training.sources if not s.is_held_out])
        own = [source.own_validation for source in training.sources if source.own_validation]
        self.given = [*held_out.sources, *own]  # the validation sets that are read as text
        check_exclude(data, [*training.text, *held_out.text], self.listing)
        options = data.model_dump(exclude=_NOT_OPTIONS, exclude_defaults=True)
        options |= example_format.key_options()
        if table_formats := plugged_formats():
            options["table_formats"] = table_formats
        self.content = digest([READER, training.identity(), held_out.identity(), options])

    def store(self, given: Tokenizer | None, out: Path | Bucket | None, overwrite: bool) -> Store:
        data = self.format.data
        tokenizer = self.tokenizer(given)
        only_a_store = self.training.is_one_store and not data.held_out
        for source in self.stores:
            self.format.check_store(source, is_used_alone=only_a_store and out is None)
        if only_a_store:
            as_it_is = self.format.reuse(self.stores[0], tokenizer, is_copied=out is not None)
            if as_it_is is not None:
                return as_it_is

        tokenizer = self.format.tokenizer_for(tokenizer)
        key = digest([self.content, *self.format.tokenizer_key(tokenizer), *self.work.key()])
        if isinstance(out, Bucket):
            build = partial(self._on_this_disk, None, key, tokenizer, overwrite, shared=out)
            store = open_or_upload(out, key, build, overwrite)
        else:
            store = self._on_this_disk(out, key, tokenizer, overwrite)
        # What a walk leaves out does not change the store, so it is listed anew each time.
        store.summary.skipped = self.listing.skipped | store.summary.skipped
        store = store.renamed([s.name for s in (*self.training.sources, *self.held_out.sources)])
        # A base model and its chat model share a store, but not their end ids or template.
        return replace(store, sources=data.names, tokenizer=tokenizer)

    def _on_this_disk(
        self,
        out: Path | None,
        key: str,
        tokenizer: Tokenizer,
        overwrite: bool,
        shared: Bucket | None = None,
    ) -> Store:
        """With no `out`, it is in the cache. Workers write to `shared`, if there is one."""
        folder = (out or cache_folder("stores") / key[:32]).absolute()
        if folder.resolve() in self._folders_of_tokens():
            raise UserError(
                f"{out} is one of the sources, or holds their tokens. Choose another --out."
            )
        build = partial(self._build, folder, key, tokenizer, shared)
        return open_or_build(folder, key, build, overwrite)

    def _folders_of_tokens(self) -> set[Path]:
        """A store that was made from another refers to that one's shards."""
        sides = [side for store in self.stores for side in (store.train, store.validation)]
        shards = {span.path for side in sides for span in side.spans}
        folders = {path.parent for path in shards} | {store.folder for store in self.stores}
        return {folder.resolve() for folder in folders}

    def tokenizer(self, tokenizer: Tokenizer | None) -> Tokenizer:
        config = self.format.data
        stores = self.stores
        if tokenizer is None and names_gpt2(config.tokenizer):
            # A store's copy serves, since clusters are often offline.
            held = (store.tokenizer for store in stores if is_gpt2(store.tokenizer))
            tokenizer = next(held, None) if stores else named_tokenizer(config.tokenizer)
        elif tokenizer is None and stores:
            log.info("A store brings its own tokenizer, so no other is trained.")
            tokenizer = stores[0].tokenizer
        for store in stores:
            if not tokenizer or not reads_tokens_of(tokenizer, store.tokenizer):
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
        return tokenizer or vocabulary.learn_tokenizer(*texts, self.format, self.content)

    def _build(self, folder: Path, key: str, tokenizer: Tokenizer, shared: Bucket | None) -> Store:
        data = self.format.data
        training = self.training.sources
        given = self.given
        if isinstance(self.format, RecordFormat):
            builder = RecordBuilder(folder, key, tokenizer, self.format)
            built, summary = builder.build(training, given)
            sources = self._split(built, tokenizer, summary)
            template = builder.template_for(sources)
        else:  # Documents may be many and huge, so they are streamed, and a build can be resumed.
            arguments = folder, key, tokenizer, self.format
            writer = (
                WorkerBuilder(*arguments, self.work, shared)
                if self.work.flag
                else Builder(*arguments)
            )
            written, summary = writer.build(training, given)
            built = assemble(self.training, given, written, data, tokenizer.vocab_size, summary)
            sources = self._split(built, tokenizer, summary)
            template = None
        store = Store(
            folder,
            key,
            tokenizer,
            sources[0].train,
            sources[0].validation,
            fingerprint="",
            summary=summary,
            sources=data.names,
            example_format=self.format.name,
            contents=self.format.contents,
            template=template,
        )
        return store.with_sources(sources).fingerprinted()

    def _split(
        self, built: Sequence[SourceTokens], tokenizer: Tokenizer, summary: Summary
    ) -> list[SourceTokens]:
        """The sources with their final split, once `summary` is complete and shows no mistake."""
        training = self.training.sources
        summary.files += self.listing.files
        summary.documents += sum(store.summary.documents for store in self.stores)
        summary.warnings += self.format.warnings()
        if not any(source.train or source.validation for source in built):
            raise self.format.nothing_in(self.listing.notes() + summary.notes())
        self.format.check_options_were_used(summary)

        are_given = [source.brings_validation for source in training]
        are_given += [True] * len(self.held_out.sources)
        pairs = zip(with_own_validation(training, built), are_given, strict=True)
        sources = [source._replace(is_given=is_given) for source, is_given in pairs]
        sources = separate(sources, tokenizer, summary, self.format.contents)
        if any(are_given) and not any(source.train for source in sources):
            raise UserError(
                "Nothing is left for training: all the text is in the validation set too."
            )
        if self.format.data.val:  # It replaces a file of validation tokens among the sources.
            own, named = sources[: len(training)], sources[len(training) :]
            sources = [source for source in own if not source.is_held_out] + named
        return sources
