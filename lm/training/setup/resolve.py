"""From a command's arguments to what it will train: the settings, the folder and the corpus."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from lm.config.addresses import redact
from lm.config.presets import load_config, presets, request_for
from lm.config.schema import Config, DataConfig, Request
from lm.config.toml import dotted
from lm.data.estimate import CorpusSize
from lm.data.names import short_name
from lm.data.prepare import prepare_corpus
from lm.data.store.manifest import Store
from lm.errors import UserError, log
from lm.exchange.models import StoredModel, find_model
from lm.runs import kept
from lm.runs.folder import RunFolder
from lm.runs.record import Corpus
from lm.tokenizer.base import Tokenizer, UnknownCharacters
from lm.training.logs.trackers import check_trackers
from lm.training.setup import branch as branches
from lm.training.setup import example_format, finetune, lineage, own_tokens, resume
from lm.training.setup.objective import check_objective

Sources = str | Path | Sequence[str | Path]
FindModel = Callable[..., StoredModel]
_TUNING_PRESETS = ("instruct", "finetune")


@dataclass(frozen=True)
class Launch:
    config: Config
    request: Request
    run: RunFolder
    origin: StoredModel | None  # the model to start from, unless the run has started already
    tokenizer: Tokenizer | None  # if the run or that model has one already
    fork: branches.Fork | None = None  # the checkpoint to branch from, unless that is done
    first_step: int = 0  # at which a branch leaves its parent

    @contextmanager
    def explaining_sources(self) -> Iterator[None]:
        """A branch may fail on a file that its command never named."""
        try:
            yield
        except UserError as error:
            if self.fork and "data.sources" not in self.request.keys and type(error) is UserError:
                raise branches.other_text(self.fork, error) from None
            raise

    def earlier(self) -> list[Corpus]:
        """The corpora that its starting weights were trained on, as far as runs record them."""
        if self.run.has_begun():
            return self.run.record().earlier
        start = self.fork or self.origin
        if start is None or start.run is None:
            return []
        return lineage.corpora_of(start.run)

    def sampling(self) -> dict[str, Any]:
        """The defaults for sampling that its starting model came with."""
        if self.fork:
            return self.fork.run.record().sampling
        return self.origin.generation.for_a_run() if self.origin else {}

    def own_store(self) -> Store | None:
        """The store to go on with as it is: the run's own, or a new branch's parent's."""
        if self.fork:
            return own_tokens.own_store(self.fork.run, self.config.data)
        return own_tokens.own_store(self.run, self.config.data) if self.run.has_begun() else None

    @property
    def known_labels(self) -> tuple[str, ...]:
        """A classifier's own, or else those of the model that it starts from."""
        return self.config.model.labels or (self.origin.config.labels if self.origin else ())

    @property
    def data(self) -> DataConfig:
        return self.config.data.model_copy(update={"known_labels": self.known_labels})

    def notes(self) -> list[str]:
        return branches.describe(self.fork, self.config) if self.fork else []


def listed(sources: Sources) -> list[str]:
    return [str(s) for s in ([sources] if isinstance(sources, str | Path) else sources)]


def resolve_run(
    preset: str | Path | None,
    data: Sources | None,
    out: str | Path | None,
    init: str | Path | None,
    overrides: Mapping[str, Any] | None,
    branch: str | Path | None = None,
) -> Launch:
    """Everything that can be decided or refused before a device or the corpus is touched."""
    asked = dotted(overrides or {})
    if data is not None:
        asked["data.sources"] = listed(data)
    if asked.get("data.pairs"):  # They replace the text of a preset, or of a branch's parent.
        asked.setdefault("data.sources", ())
    if init is not None:
        asked["train.init"] = os.path.normpath(init) if init else ""
    if preset and RunFolder(Path(preset)).exists() and str(preset) not in presets():
        raise UserError(
            f"{preset} is a run. To resume it, repeat its command; to start from it, use --init or "
            "--branch."
        )
    if re.match(r"\w+://", str(out)):
        raise UserError(
            f"--out must be a folder, not {redact(str(out))}. Mount the bucket on every host, "
            "as docs/clusters.md shows, and give that path."
        )
    out = out or (None if branch is None else branches.default_folder(branch))
    run = RunFolder(Path(out).expanduser()) if out else None
    if run and (branch is not None or (run.has_begun() and run.record().parent)):
        launch = _branch(run, branch, preset, asked)
    else:
        find = cache(find_model)  # Opening a large tokenizer takes a second.
        asked |= _example_format(run, preset, asked, find)
        launch = _from_preset(run, preset or _default_preset(asked), asked, find)
    check_objective(launch.config)
    check_trackers(launch.config)
    return launch


def _example_format(
    run: RunFolder | None, preset: str | Path | None, asked: Mapping[str, Any], find: FindModel
) -> dict[str, Any]:
    if not (preset or asked.get("train.init")):
        return {}
    # The other settings may suit only the preset that is yet to be chosen.
    relevant = ("data.", "train.init", "train.objective")
    of_data = {key: value for key, value in asked.items() if key.startswith(relevant)}
    config = load_config(preset or _default_preset(asked), of_data)
    keys = request_for(preset or "finetune", asked).keys
    if not example_format.is_left_open(config, keys):
        return {}
    usual = [_default_folder(name, config) for name in ([preset] if preset else _TUNING_PRESETS)]
    for folder in [run] if run else usual:
        if folder.has_begun() and (run or folder.config().data.sources == config.data.sources):
            return example_format.chosen_for(folder)
    init = _start(run or usual[0], config.train.init or "")
    origin = find(init, config.data.tokenizer if "data.tokenizer" in keys else None)
    return example_format.choose(config, origin, is_preset_named=preset is not None)


def _default_folder(preset: str | Path, config: Config) -> RunFolder:
    return RunFolder(Path("runs", f"{Path(preset).stem}-{short_name(config.data.names)}"))


def _default_preset(asked: Mapping[str, Any]) -> str:
    if asked.get("data.label"):
        return "classify"
    has_examples = any(asked.get(f"data.{key}") for key in ("prompt", "pairs", "answers_only"))
    return "tiny" if not asked.get("train.init") else "instruct" if has_examples else "finetune"


def _from_preset(
    run: RunFolder | None, preset: str | Path, asked: Mapping[str, Any], find: FindModel
) -> Launch:
    config = load_config(preset, asked)
    if config.train.init == "":
        example = (
            "google-bert/bert-base-uncased" if config.train.objective == "classify" else "gpt2"
        )
        raise UserError(f"{preset} needs a model to start from, such as --init {example}.")
    if not config.data.names and config.data.for_encoder:
        raise UserError(
            f"{preset} needs pairs. Give --pairs SOURCES TARGETS, or a table as --data."
        )
    if not config.data.names:
        raise UserError(f"{preset} needs text to train on. Name a file or a folder with --data.")
    run = run or _default_folder(preset, config)
    run.check_writable()

    request = request_for(preset, asked)
    if not run.has_begun():
        named = config.data.tokenizer if "data.tokenizer" in request.keys else None
        origin = find(_start(run, config.train.init), named) if config.train.init else None
        if origin:
            borrowed = named if origin.borrows_tokenizer else None
            config = finetune.adopt_shape(config, origin.config, request.keys, borrowed)
        return Launch(config, request, run, origin, origin.tokenizer if origin else None)
    before, step = run.config(), resume.saved_step(run)
    base, init = run.record().base, config.train.init
    if base and init and init != before.train.init:  # The same weights may have another name.
        with suppress(UserError):
            if find_model(init, str(run.path)).as_base(run.path).fingerprint == base.fingerprint:
                config = config.changed({"train.init": before.train.init})
    if config.train.init != before.train.init:
        was, now = (c.train.init or "none" for c in (before, config))
        raise resume.refusal(run.path, f"train.init was {was} and is now {now}")
    borrowed = before.data.tokenizer if before.data.tokenizer != before.train.init else None
    if config.train.init:
        config = finetune.adopt_shape(config, before.model, request.keys, borrowed)
    if config.train.epochs and "train.steps" not in request.keys:  # `with_epochs` comes later.
        config = config.changed({"train.steps": before.train.steps})
    config = resume.settings_to_resume(before, run.record().request, config, request)
    resume.check_settings(run.path, before, config, step)
    origin = find(_start(run, init), borrowed) if init and not step else None
    return Launch(config, request, run, origin, run.tokenizer())


def _start(run: RunFolder, init: str) -> str:
    """`init`, or the copy of it that was kept by a command which never reached a save."""
    copy = kept.start_of(run)
    return str(copy.checkpoint) if copy and (run.has_begun() or copy.stands_in_for(init)) else init


def _branch(
    run: RunFolder,
    checkpoint: str | Path | None,
    preset: str | Path | None,
    asked: Mapping[str, Any],
) -> Launch:
    run.check_writable()
    if checkpoint is not None and not run.has_begun():
        fork = branches.find_fork(checkpoint, run.path)
        config, request = branches.settings(fork.run, preset, asked)
        branches.check_settings(fork, config)
        return Launch(config, request, run, None, fork.run.tokenizer(), fork, fork.step)
    if checkpoint is not None:
        branches.check_same_parent(run, checkpoint)
    config, request = branches.settings(run, preset, asked, is_resuming=True)
    resume.check_settings(run.path, run.config(), config, resume.saved_step(run))
    parent = run.record().parent
    return Launch(config, request, run, None, run.tokenizer(), None, parent.step if parent else 0)


def corpus_for(launch: Launch, once_listed: Callable[[], None]) -> Store:
    if store := launch.own_store():
        once_listed()
        if launch.fork:
            store = lineage.split_to_go_on_from(store, launch.fork.run, launch.config)
        log.info("%s", "\n".join(store.describe()))
        return store
    try:
        with launch.explaining_sources():
            store = prepare_corpus(
                launch.data, tokenizer=launch.tokenizer, once_listed=once_listed, quiet=True
            )
    except UnknownCharacters as error:
        if not launch.run.has_begun():
            raise
        raise resume.corpus_refusal(
            launch.run.path, launch.run.record().corpus, f"the corpus has changed ({error})"
        ) from None
    start = launch.fork or launch.origin
    if launch.run.has_begun():
        store = lineage.split_to_resume(store, launch.run)
    elif start and start.run:
        store = lineage.split_to_go_on_from(store, start.run, launch.config)
    log.info("%s", "\n".join(store.describe()))
    if launch.run.has_begun():
        own_tokens.check_made_again(launch.run, launch.config, store)
    else:
        finetune.check_chats_are_turns(launch.tokenizer, launch.request.keys, store.summary)
    return store


def with_epochs(launch: Launch, config: Config, corpus: CorpusSize) -> Config:
    """`train.epochs` gives the steps, unless the user named those. A branch's are its parent's."""
    is_branch = launch.fork or (launch.run.exists() and launch.run.record().parent)
    epochs, tokens = config.train.epochs, corpus.total.train_tokens
    if epochs and {"train.epochs", "train.steps"} <= set(launch.request.keys):
        raise UserError("Give train.steps or train.epochs, not both.")
    if not (epochs and tokens) or is_branch or "train.steps" in launch.request.keys:
        return config
    steps = math.ceil(epochs * tokens / config.tokens_per_step)
    if "train.epochs" not in launch.request.keys or "train.min_steps" in launch.request.keys:
        steps = max(steps, config.train.min_steps)
    return config.changed({"train.steps": steps})


def with_vocabulary(config: Config, ids: int, has_mask: bool = False) -> Config:
    ids += config.train.objective == "masked" and not has_mask  # [MASK] follows the tokenizer's.
    size = config.model.vocab_size or ids
    if size < ids and not config.train.init:  # `finetune.check_ids` sees to such a model.
        raise UserError(
            f"model.vocab_size is {size}, but the tokenizer has {ids} ids. Leave it unset, or "
            "choose a smaller tokenizer."
        )
    return config.changed({"model.vocab_size": size})
