"""All that a run's weights were trained on: its own corpus, and those of the runs before it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lm.config.data import DataConfig
from lm.config.schema import Config
from lm.data.derived import is_derived_from, with_unseen_validation
from lm.data.formats.base import ExampleFormat
from lm.data.prepare import prepare_corpus
from lm.data.store.manifest import READER, Store
from lm.errors import UserError
from lm.exchange.models import find_run
from lm.files import digest, full_path
from lm.network.downloads import no_downloads
from lm.objectives import objective_of
from lm.registry import MissingPlugin
from lm.runs.folder import RunFolder
from lm.runs.record import Corpus
from lm.training.setup import own_tokens, resume
from lm.training.setup.text_store import joined_apart, prepare_text


class Lineage(NamedTuple):
    stores: list[Store]  # with the latest last
    lost: list[str]  # the sources of the corpora whose tokens are gone
    missing_plugins: list[MissingPlugin]  # with which some of those could be made again


def lineage_of(run: RunFolder) -> Lineage:
    found, parent = _find(corpora_of(run), run), run.record().parent
    if parent and not (run.record().earlier or _start_of(run)):
        found.lost.insert(0, f"its parent, {Path(parent.path).name}")
    return found


def corpora_of(run: RunFolder) -> list[Corpus]:
    """With its own last. Where it records no others, the run that it started from may know."""
    corpora, visited = [run.record().corpus], {run.record().id}
    while not run.record().earlier and (start := _start_of(run)):
        if start.record().id in visited:
            break
        run = start
        corpora.insert(0, run.record().corpus)
        visited.add(run.record().id)
    return [*run.record().earlier, *corpora]


def format_of_run(run: RunFolder) -> ExampleFormat:
    """It asks for the plug-in, if the run's objective came from one."""
    run.require_plugins("train.objective")
    return objective_of(run.config()).example_format


def tokens_of(run: RunFolder) -> Store:
    """The run's store. If that is gone, it is made again from the text."""
    corpus = run.record().corpus
    store = resume.stored_corpus(corpus)
    if store is None:
        try:
            store = _made_again(run)
        except MissingPlugin:
            raise
        except UserError as error:
            raise UserError(
                f"The tokens of {run.path} are gone, and cannot be made again: {error} Name some "
                "text instead."
            ) from None
    return resume.with_known_names(store, corpus)


def mixed_text_of(run: RunFolder, examples: Store) -> Store:
    """The plain text that the run mixed with those examples, which are its own."""
    data = run.config().data
    store = text_to_resume(examples, run, data)
    if store.text is None or not resume.has_same_text(run.record().corpus, store):
        raise UserError(f"{', '.join(data.text)} has changed since {run.path} mixed it in.")
    return store.text


def _made_again(run: RunFolder) -> Store:
    run.require_plugins("data.")
    example_format = format_of_run(run)
    if store := own_tokens.own_store(run, example_format):
        return store
    store = prepare_corpus(example_format, tokenizer=run.tokenizer(), quiet=True)
    store = split_to_resume(store, run)
    if example_format.data.text:
        store = replace(text_to_resume(store, run, example_format.data), text=None)
    if not store.is_known_as(run.record().corpus.get("fingerprint")):
        names = ", ".join(example_format.data.names)
        raise UserError(f"{names} has changed, or an earlier release read it in another way.")
    return store


def split_to_resume(store: Store, run: RunFolder) -> Store:
    """`store`, split as it was when the run began."""
    if found := _as_the_run_has_it(store, run):
        return found
    return with_unseen_validation(store, _find(run.record().earlier, _start_of(run)).stores)


def split_to_go_on_from(store: Store, run: RunFolder, config: Config) -> Store:
    """`store`, split so that `run` was trained on none of its validation set."""
    if store.reader == READER and (found := _as_the_run_has_it(store, run)):
        return found
    stores, lost, missing_plugins = lineage_of(run)
    if lost and store.validation and not (config.data.held_out or config.train.new_text):
        if missing_plugins:
            raise missing_plugins[0]
        raise UserError(
            f"The tokens that {run.path} was trained on are gone, and cannot be made again "
            f"({'; '.join(lost)}), so lm cannot hold out text that it has not seen. If it was "
            "trained on none of your text, add train.new_text=true. Otherwise, put its text or "
            "its token store back, or name text that it has not seen with --val."
        )
    return with_unseen_validation(store, stores)


def text_to_resume(examples: Store, run: RunFolder, data: DataConfig) -> Store:
    """`examples` with the plain text that is mixed in, both split as they were when it began."""
    record = run.record()
    is_as_recorded = examples.is_known_as(record.corpus.get("fingerprint"))
    is_as_recorded &= data.text == run.config().data.text
    # The text is not read again, since a data set on the hub may have changed.
    if is_as_recorded and (text := resume.stored_corpus(record.corpus.get("text", {}))):
        return replace(examples, text=text)
    earlier = _find(record.earlier, _start_of(run)).stores
    text = prepare_text(data, examples.tokenizer)
    text = resume.with_known_names(text, record.corpus.get("text", {}))
    return joined_apart(examples, text, earlier)


def text_to_go_on_from(
    examples: Store, text: Store, run: RunFolder | None, config: Config
) -> Store:
    """`examples` with that `text`, of whose validation set `run` was trained on none."""
    earlier, lost, _ = lineage_of(run) if run else Lineage([], [], [])
    if lost and not config.train.new_text:
        raise UserError(
            f"The tokens that the model was trained on are gone ({'; '.join(lost)}), so lm cannot "
            f"hold out a part of {', '.join(text.sources)} that it has not seen. If it was trained "
            "on none of that text, add train.new_text=true. Otherwise, put its text or its token "
            "store back."
        )
    return joined_apart(examples, text, earlier)


def _as_the_run_has_it(store: Store, run: RunFolder) -> Store | None:
    record = run.record()
    if store.fingerprint == record.corpus.get("fingerprint"):
        return store
    own = resume.stored_corpus(record.corpus) if record.earlier else None
    return replace(own, tokenizer=store.tokenizer) if own and is_derived_from(own, store) else None


def _find(corpora: Sequence[Corpus], latest: RunFolder | None) -> Lineage:
    """`latest` is the run of the last corpus, if it is still there to make its tokens again."""
    found, run = Lineage([], [], []), latest
    for corpus in reversed(corpora):
        store = resume.stored_corpus(corpus)
        if run and run.record().corpus.get("fingerprint") != corpus.get("fingerprint"):
            run = None
        if run and not store:
            store = _tokens_if_possible(run, found.missing_plugins)
        if store:
            found.stores.insert(0, _as_weighted(store, run.config().data.weights) if run else store)
        elif corpus:  # A run that records none was given its weights, as a hub model is.
            found.lost.insert(0, ", ".join(corpus.get("sources", ())))
        if mixed := corpus.get("text"):
            if text := resume.stored_corpus(mixed) or _text_if_possible(store, run):
                found.stores.insert(0, text)
            else:
                found.lost.insert(0, ", ".join(mixed.get("sources", ())))
        run = _start_of(run) if run else None
    return found


def _tokens_if_possible(run: RunFolder, missing_plugins: list[MissingPlugin]) -> Store | None:
    try:
        with no_downloads():
            return tokens_of(run)
    except MissingPlugin as error:
        # It is worth asking for only if the text is still here.
        if any(full_path(name).exists() for name in run.config().data.names):
            missing_plugins.append(error)
    except (UserError, OSError):
        pass
    return None


def _text_if_possible(examples: Store | None, run: RunFolder | None) -> Store | None:
    if examples and run:
        with suppress(UserError, OSError), no_downloads():
            return mixed_text_of(run, examples)
    return None


def _as_weighted(store: Store, weights: Sequence[float]) -> Store:
    """Without the training text of the sources whose weight is 0."""
    if all(weights):
        return store
    remaining = iter(weights)
    sources = [
        source if source.is_held_out or next(remaining, 1) else source.without_training()
        for source in store.by_source()
    ]
    return replace(store.with_sources(sources), fingerprint=digest([store.fingerprint, weights]))


def _start_of(run: RunFolder) -> RunFolder | None:
    if parent := run.record().parent:
        start = RunFolder(Path(parent.path))
        return start if start.exists() else None
    with suppress(UserError):
        if (init := run.config().train.init) and (found := find_run(init)):
            return found[0]
    return None
