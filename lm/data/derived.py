"""A finished store under another split, for when its validation set has been trained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lm.data.leaks import ranges
from lm.data.leaks.overlap import SharedText
from lm.data.leaks.separation import ENOUGH_LEFT, Sides, separate
from lm.data.leaks.stream import training_streams
from lm.data.store.destination import open_or_build
from lm.data.store.manifest import READER, DamagedStore, SourceTokens, Store, open_store
from lm.data.template import Template
from lm.errors import UserError
from lm.files import cache_folder, digest
from lm.ingest.summary import Summary

EARLIER = "the earlier run's validation set"


class ValidationWasSeen(UserError):
    """Too little of a validation set is left, once the text that was trained on is taken out."""


def with_unseen_validation(store: Store, earlier: Sequence[Store] = ()) -> Store:
    """`earlier` has the corpora that a run's starting weights were trained on, the latest last.

    If the split has to change, the result is a store in the cache that refers to the same shards.
    """
    if store.reader == READER:  # which has kept its own two sides apart
        earlier = [each for each in earlier if each.fingerprint != store.fingerprint]
        if not earlier:
            return store
    inputs = digest([READER, *([each.fingerprint, str(each.folder)] for each in (store, *earlier))])
    key = f"{inputs} from {store.fingerprint}"
    folder = cache_folder("stores").absolute() / inputs[:32]
    with suppress(DamagedStore):
        return replace(open_store(folder), tokenizer=store.tokenizer)

    summary = store.summary.model_copy(deep=True)
    sources = store.by_source()
    if earlier:
        sources = _without_seen(store, earlier, summary)
    if store.reader != READER or summary != store.summary:
        sources = separate(sources, store.tokenizer, summary, store.contents)
    if summary == store.summary:
        return store

    def build() -> Store:
        derived = replace(store, folder=folder, key=key, summary=summary, is_truncated=False)
        return derived.with_sources(sources).fingerprinted()

    return open_or_build(folder, key, build, overwrite=True)


def is_derived_from(derived: Store, store: Store) -> bool:
    return derived.key.endswith(f" from {store.fingerprint}")


def _without_seen(store: Store, earlier: Sequence[Store], summary: Summary) -> list[SourceTokens]:
    """Training that is done cannot give way, so the validation set does."""
    sources = store.by_source()
    if not store.validation:
        return sources
    sources, unseen = _take_out_seen(sources, store, earlier, summary)
    if unseen >= ENOUGH_LEFT * len(store.validation):
        return sources

    latest = earlier[-1]
    is_given = any(source.is_given for source in sources)
    if not is_given and _is_alike(store, latest):
        spare = latest.as_one_source(EARLIER).without_training()
        spare = spare._replace(is_held_out=True, is_given=True)
        [spare], unseen = _take_out_seen([spare], latest, earlier, Summary())
        if unseen >= ENOUGH_LEFT * len(latest.validation):
            return [*sources, spare]
    raise ValidationWasSeen(
        "The run that this one starts from was trained on most of the validation text. Name text "
        "that it has not seen with --val."
    )


def _take_out_seen(
    sources: Sequence[SourceTokens], store: Store, earlier: Sequence[Store], summary: Summary
) -> tuple[list[SourceTokens], int]:
    """With the number of validation tokens that are left."""
    sides = [Sides.of(source, store.tokenizer, store.contents) for source in sources]
    trained = [stream for each in earlier for stream in training_streams(each)]
    found = SharedText([each.validation for each in sides], trained).seen()
    for each, seen in zip(sides, found, strict=True):
        if each.is_given:
            each.validation = each.cut(each.validation, seen)
        else:
            each.move_to_training(seen)
        summary.seen_by_earlier_runs += ranges.size(seen)
    pairs = zip(sides, sources, strict=True)
    return [each.as_source(source) for each, source in pairs], sum(len(s.validation) for s in sides)


def _is_alike(store: Store, other: Store) -> bool:
    """Whether the other's tokens can stand in this store."""
    return _how_it_was_made(store) == _how_it_was_made(other)


def _how_it_was_made(store: Store) -> tuple[object, ...]:
    template = (store.template or Template()).model_dump(exclude={"sample"})
    return store.example_format, template, store.tokenizer.fingerprint
