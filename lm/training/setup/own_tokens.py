"""Going on with the very tokens that a run began on, though its text would now give others."""

import shlex
from dataclasses import replace
from pathlib import Path

from lm.config.data import DataConfig
from lm.config.schema import Config
from lm.data.formats.base import ExampleFormat
from lm.data.store.manifest import READER, Store, is_store
from lm.errors import UserError
from lm.runs.folder import RunFolder
from lm.training.setup import branch, resume

_REPEATED_OPTIONS = {"data.sources": "--data", "data.val": "--val", "data.exclude": "--exclude"}
_PAIR_OPTIONS = {"data.pairs": "--pairs", "data.val_pairs": "--val-pairs"}


def own_store(run: RunFolder, wanted: ExampleFormat) -> Store | None:
    """The run's store as it is, if the settings name it, or an earlier reader made it by them."""
    store = _named_store(run, wanted) or _earlier_readers_store(run, wanted.data)
    if store is None or store.tokenizer.fingerprint != run.record().tokenizer:
        return None
    sources = run.record().corpus.get("sources", store.sources)
    return replace(store, sources=sources, tokenizer=run.tokenizer())


def _named_store(run: RunFolder, wanted: ExampleFormat) -> Store | None:
    data = wanted.data
    if len(data.names) != 1 or not is_store(folder := Path(data.names[0]).expanduser()):
        return None
    before = run.config().data
    if data.held_out and data.held_out != before.held_out:
        return None
    if (store := resume.stored_corpus(run.record().corpus, folder)) is None:
        return None
    budgets = {before.max_tokens, len(store.train)}  # that give the run's tokens
    if not store.is_truncated:
        budgets.add(None)
    if data.max_tokens not in budgets:
        return None
    wanted.check_store(store, is_used_alone=True)
    return store


def _earlier_readers_store(run: RunFolder, data: DataConfig) -> Store | None:
    corpus, not_read = run.record().corpus, {"tokenizer", "weights"}
    is_same = data.model_dump(exclude=not_read) == run.config().data.model_dump(exclude=not_read)
    if not is_same or corpus.get("reader", READER) >= READER:
        return None
    store = resume.stored_corpus(corpus)
    if store and len(data.weights) > len(store.counts):  # The first reader joined its sources.
        return None
    return store


def check_made_again(run: RunFolder, config: Config, store: Store) -> None:
    """Refuses other tokens in place of a lost store that an earlier reader made."""
    corpus = run.record().corpus
    if corpus.get("reader", READER) >= READER or store.is_known_as(corpus.get("fingerprint")):
        return
    if resume.stored_corpus(corpus) or not run.steps():
        return  # `resume.check_corpus` has better advice.
    command, unseen = _branch_command(run, config), ""
    if not config.data.held_out:  # Today's split might hold out what the run was trained on.
        option = "--val-pairs UNSEEN UNSEEN" if config.data.pairs else "--val UNSEEN"
        command += f" {option}"
        unseen = " For UNSEEN, name some text that the run was not trained on."
    raise UserError(
        f"{run.path} cannot resume exactly. Its token store, {corpus.get('store')}, is gone, and "
        f"{', '.join(config.data.names)} now gives other tokens: the text has changed, or an "
        "earlier release read it in another way. If the store has moved, give it as --data. "
        "Otherwise, the command below carries the weights and the optimizer on, with today's "
        f"tokens.{unseen}\n  {command}"
    )


def _branch_command(run: RunFolder, config: Config) -> str:
    step, wanted = run.steps()[-1], config.flat()
    if config.train.steps <= step:  # A branch needs steps of its own.
        wanted["train.steps"] = 2 * step
    named = {key: wanted[key] for key in ("data.sources", "data.pairs") if wanted[key]}
    inherited = branch.settings(run, None, named)[0].flat()
    words = ["lm", "train", "--branch", str(run.checkpoint(step))]
    for key, value in wanted.items():
        is_carried = key.startswith("data.") or key == "train.steps"
        if key in named or (is_carried and value != inherited[key]):
            words += _as_arguments(key, value)
    return shlex.join(words)


def _as_arguments(key: str, value: object) -> list[str]:
    if not isinstance(value, list):
        return [] if value is None else [f"{key}={value}"]
    if key in _REPEATED_OPTIONS:
        return [word for each in value for word in (_REPEATED_OPTIONS[key], each)]
    if key in _PAIR_OPTIONS:
        return [_PAIR_OPTIONS[key], *value]
    return [f"{key}={','.join(map(str, value))}"]
