"""Finding the store that `lm inspect` shows: that of some SOURCEs, or of a run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lm.config.data import DataConfig, Sources, listed
from lm.config.schema import Config
from lm.data.derived import with_unseen_validation
from lm.data.formats.base import ExampleFormat
from lm.data.formats.choosing import format_for, format_of_store
from lm.data.formats.mixed_text import text_format
from lm.data.inspection import SPLITS, Shown, SplitName, shown, take_in_turn
from lm.data.prepare import prepare_corpus
from lm.data.store.in_bucket import local_if_a_store
from lm.data.store.manifest import Store, is_store, open_store
from lm.data.workers.options import ONE_PROCESS, WorkOptions
from lm.errors import UserError, log, require_at_least, suggest, tell
from lm.files import checkpoint_parts, full_path
from lm.runs.folder import RunFolder
from lm.training.setup.lineage import format_of_run, mixed_text_of, tokens_of

_OPTIONS = DataConfig().model_dump().keys() - {"sources", "weights", "text", "text_weights"}
_OPTIONS |= vars(ONE_PROCESS).keys()


def as_dict(item: Shown) -> dict[str, Any]:
    return {
        "source": item.source,
        "split": item.split,
        "text": "".join(stretch.text for stretch in item.stretches),
        "scored": [stretch.text for stretch in item.stretches if stretch.is_scored],
    }


def find_shown(
    sources: Sources,
    split: SplitName | None,
    limit: int | None,
    seq2seq: bool,
    reading: dict[str, Any],
) -> Iterator[Shown]:
    if split not in (None, *SPLITS):
        raise UserError(f"--split takes train or validation, not {split}.")
    example_format, store, run = _described(sources, limit, seq2seq, reading)
    corpora = [(example_format, store)]
    if store.text:
        corpora.append((text_format(example_format.data), store.text))
    return shown(corpora, [split] if split else SPLITS, limit, run)


def find_removed(
    sources: Sources,
    split: SplitName | None,
    limit: int | None,
    seq2seq: bool,
    reading: dict[str, Any],
) -> list[dict[str, Any]]:
    """From the sample that a store keeps for each rule. The rules share the `limit` evenly."""
    if split:
        raise UserError("What --removed shows is in neither split. Leave out --split.")
    if reading.get("filter"):  # This is how a user finds out whether so much should go.
        reading = {"filter_limit": 1} | reading
    removed = _described(sources, limit, seq2seq, reading)[1].summary.removed
    if not removed:
        log.info("Neither --dedupe nor --filter has removed anything from this corpus.")
    samples = [
        [{"rule": rule} | text.model_dump() for text in removals.sample]
        for rule, removals in removed.items()
    ]
    if limit is not None:
        samples = take_in_turn([iter(sample) for sample in samples], limit)
    return [row for sample in samples for row in sample]


def _described(
    sources: Sources, limit: int | None, seq2seq: bool, reading: dict[str, Any]
) -> tuple[ExampleFormat, Store, Config | None]:
    require_at_least("--limit", limit, 1)
    for name in reading:
        if name not in _OPTIONS:
            raise TypeError(f"There is no option {name}. {suggest(name, _OPTIONS)}")
    example_format, store, run = _open(listed(sources), seq2seq, reading)
    tell(store.describe())
    return example_format, store, run


def _open(
    sources: list[str], seq2seq: bool, reading: dict[str, Any]
) -> tuple[ExampleFormat, Store, Config | None]:
    """With a run's settings, if the source is a run."""
    is_alone = len(sources) == 1 and not (reading or seq2seq)
    for path in map(full_path, map(local_if_a_store, sources)):
        folder, _ = checkpoint_parts(path) or (path, None)
        run = RunFolder(folder)
        if run.exists():
            if not is_alone:
                raise UserError(f"{path} is a run, which takes no other source or reading option.")
            example_format, store, config = format_of_run(run), tokens_of(run), run.config()
            if config.data.text:
                store = replace(store, text=mixed_text_of(run, store))
            return example_format, store, config
        if is_alone and is_store(path):
            store = with_unseen_validation(open_store(path))
            return format_of_store(store), store, None
    work = {name: value for name, value in reading.items() if name in vars(ONE_PROCESS)}
    settings = {f"data.{name}": value for name, value in reading.items() if name not in work}
    for key in ("data.val", "data.pairs", "data.val_pairs"):
        if settings.get(key):
            settings[key] = listed(settings[key])
    data = Config().changed(settings | {"data.sources": sources}, "the options").data
    if not data.names:
        raise UserError("Name a SOURCE, a store or a run to inspect.")
    example_format = format_for(data, seq2seq)
    return (
        example_format,
        prepare_corpus(example_format, quiet=True, work=WorkOptions(**work)),
        None,
    )
