"""From a command to a run's settings, for training, planning, resuming and branching alike."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from lm.config.addresses import redact
from lm.config.data import Sources, listed
from lm.config.presets import presets, read_config, request_for
from lm.config.schema import Config, Request
from lm.config.toml import dotted
from lm.data.names import short_name
from lm.errors import UserError
from lm.exchange.models import StoredModel, find_model
from lm.network.buckets import Bucket, is_bucket
from lm.objectives import objective_of
from lm.objectives.settings import default_preset
from lm.optimizers import optimizer_of
from lm.registry import with_plugin_settings
from lm.runs import kept
from lm.runs.folder import RunFolder
from lm.training.logs.trackers import check_trackers
from lm.training.setup import branch as branches
from lm.training.setup import context, detection, dial, finetune, resume
from lm.training.setup.launch import Launch

FindModel = Callable[..., StoredModel]
Restore = Callable[[RunFolder], None]
_TUNING_PRESETS = ("instruct", "finetune")


def resolve_run(
    preset: str | Path | None,
    data: Sources | None,
    out: str | Path | None,
    init: str | Path | None,
    overrides: Mapping[str, Any] | None,
    branch: str | Path | None = None,
    is_rented: bool = False,
    restore: Restore = lambda _: None,
) -> Launch:
    """Everything that can be decided or refused before a device or the corpus is touched.

    `choosing.py` and `fitting.py` later add the settings that follow from those. A run that
    `is_rented` is meant for accelerators, whatever is attached. `restore` may fill the run's folder
    from elsewhere, once it is known which that is.
    """
    asked = as_settings(data, init, overrides)
    if branch is not None or asked.get("train.init"):
        dial.refuse_dial(preset, asked, "--init" if branch is None else "--branch")
    if run := _named_folder(preset, out, branch):
        _open(run, restore)
    if run and branch is not None and not run.has_begun():
        launch = _new_branch(run, branch, preset, asked)
    elif run and run.has_begun() and (branch is not None or run.record().parent):
        dial.refuse_dial(preset, asked, "--branch")
        launch = _resumed_branch(run, branch, preset, asked)
    else:
        launch = _from_preset(run, preset, asked, is_rented, restore)
    objective_of(launch.config).check()
    optimizer_of(launch.config.optimizer)  # which refuses an unknown one
    check_trackers(launch.config)
    return launch


def as_settings(
    data: Sources | None, init: str | Path | None, overrides: Mapping[str, Any] | None
) -> dict[str, Any]:
    asked = dotted(overrides or {})
    if data is not None:
        asked["data.sources"] = listed(data)
    if asked.get("data.pairs"):  # They replace the text of a preset, or of a branch's parent.
        asked.setdefault("data.sources", ())
    if init is not None:
        asked["train.init"] = _normalised(init) if init else ""
    return asked


def _normalised(model: str | Path) -> str:
    return str(Bucket.at(model)) if is_bucket(model) else os.path.normpath(model)


def refuse_address(out: str | Path | None) -> None:
    if re.match(r"\w+://", str(out)):
        raise UserError(
            f"--out must be a folder, not {redact(str(out))}. To keep a run in a bucket, give "
            "that address to `lm train --mirror`, or mount the bucket and give its path."
        )


def _named_folder(
    preset: str | Path | None, out: str | Path | None, branch: str | Path | None
) -> RunFolder | None:
    """None if the folder is to be named after the preset and the data."""
    if preset and RunFolder(Path(preset)).exists() and str(preset) not in presets():
        raise UserError(
            f"{preset} is a run. To resume it, repeat its command; to start from it, use --init or "
            "--branch."
        )
    refuse_address(out)
    if not out and branch is not None:
        out = branches.default_folder(branch)
    if not out:
        return None
    return RunFolder(Path(out).expanduser())


def _open(run: RunFolder, restore: Restore) -> None:
    """Refuses a folder that holds something else, or a run whose plug-ins are not loaded."""
    run.check_writable()
    restore(run)
    if run.has_begun():
        run.require_plugins()


def _from_preset(
    run: RunFolder | None,
    preset: str | Path | None,
    asked: Mapping[str, Any],
    is_rented: bool,
    restore: Restore,
) -> Launch:
    find = cache(find_model)  # Opening a large tokenizer takes a second.
    asked = {**asked, **_detected_format(run, preset, asked, find)}
    preset = preset or default_preset(asked)
    if not dial.names_the_dial(preset):
        asked |= detection.text_apart(preset, asked, run)
    config, request = dial.load_with_dial(preset, asked, is_rented), request_for(preset, asked)
    objective = objective_of(config)
    if config.train.init == "":
        raise UserError(
            f"{preset} needs a model to start from, such as --init {objective.example_start}."
        )
    if not config.data.names:
        raise UserError(f"{preset} needs {objective.example_format.how_to_give}.")
    if run is None:
        run = _default_folder(preset, config, config.data.names[0])
        _open(run, restore)
    if run.has_begun():
        return _resumed_run(run, dial.as_stored(run, preset, asked, config), request, find)
    return _new_run(run, config, request, find)


def _new_run(run: RunFolder, config: Config, request: Request, find: FindModel) -> Launch:
    if not config.train.init:
        return Launch(with_plugin_settings(config), request, run, None, None)
    named = config.data.tokenizer if "data.tokenizer" in request.keys else None
    origin = find(_start(run, config.train.init), named)
    borrowed = named if origin.borrows_tokenizer else None
    length = config.train.sequence_length
    config = finetune.adopt_shape(config, origin.config, request.keys, borrowed)
    config = context.with_rows_to_suit(config, origin.config, request.keys, length)
    config, tokenizer = finetune.with_own_tokens(config, origin, request.keys)
    if config.lora.rank and "optimizer.name" in request.keys and config.optimizer.name != "adamw":
        raise UserError(
            f"optimizer.name={config.optimizer.name} updates the blocks' matrices, which LoRA "
            "freezes. Adam trains its adapters. Leave out one of the two."
        )
    return Launch(with_plugin_settings(config), request, run, origin, tokenizer)


def _resumed_run(run: RunFolder, config: Config, request: Request, find: FindModel) -> Launch:
    before, step, init = run.config(), resume.saved_step(run), config.train.init
    if init != before.train.init:
        if not _names_its_base(run, init):
            was, now = before.train.init or "none", init or "none"
            raise resume.refusal(run.path, f"train.init was {was} and is now {now}")
        config = config.changed({"train.init": before.train.init})
    borrowed = before.data.tokenizer if before.data.tokenizer != before.train.init else None
    if init:
        config = finetune.adopt_shape(config, before.model, request.keys, borrowed)
        if "train.sequence_length" not in (*request.keys, *run.record().request.keys):
            # It may have followed from the context that the run began with.
            config = config.changed({"train.sequence_length": before.train.sequence_length})
    if config.train.epochs and "train.steps" not in request.keys:  # The corpus will decide them.
        config = config.changed({"train.steps": before.train.steps})
    config = with_plugin_settings(config)
    config = resume.settings_to_resume(before, run.record().request, config, request)
    resume.check_settings(run.path, before, config, step)
    origin = find(_start(run, init), borrowed) if init and not step else None
    return Launch(config, request, run, origin, run.tokenizer())


def _new_branch(
    run: RunFolder, checkpoint: str | Path, preset: str | Path | None, asked: Mapping[str, Any]
) -> Launch:
    fork = branches.find_fork(checkpoint, run.path)
    fork.run.require_plugins()
    asked = detection.for_a_branch(fork.run, asked, is_resuming=False)
    config, request = branches.settings(fork.run, preset, asked)
    branches.check_settings(fork, config)
    return Launch(config, request, run, None, fork.run.tokenizer(), fork, fork.step)


def _resumed_branch(
    run: RunFolder,
    checkpoint: str | Path | None,
    preset: str | Path | None,
    asked: Mapping[str, Any],
) -> Launch:
    if checkpoint is not None:
        branches.check_same_parent(run, checkpoint)
    asked = detection.for_a_branch(run, asked, is_resuming=True)
    config, request = branches.settings(run, preset, asked, is_resuming=True)
    resume.check_settings(run.path, run.config(), config, resume.saved_step(run))
    parent = run.record().parent
    return Launch(config, request, run, None, run.tokenizer(), None, parent.step if parent else 0)


def _names_its_base(run: RunFolder, init: str | None) -> bool:
    """The weights that a LoRA run adapts may have got another name."""
    if (base := run.record().base) and init:
        with suppress(UserError):
            return find_model(init, str(run.path)).as_base(run.path).fingerprint == base.fingerprint
    return False


def _start(run: RunFolder, init: str) -> str:
    """`init`, or the copy of it that was kept by a command which never reached a save."""
    copy = kept.start_of(run)
    return str(copy.checkpoint) if copy and (run.has_begun() or copy.stands_in_for(init)) else init


def _detected_format(
    run: RunFolder | None, preset: str | Path | None, asked: Mapping[str, Any], find: FindModel
) -> dict[str, Any]:
    """The settings that read the data as examples, if --init leaves that to be found out."""
    if not (preset or asked.get("train.init")) or dial.names_the_dial(preset):
        return {}
    # The other settings may suit only the preset that is yet to be chosen.
    relevant = ("data.", "train.init", "train.objective")
    of_data = {key: value for key, value in asked.items() if key.startswith(relevant)}
    config = read_config(preset or default_preset(asked), of_data)
    keys = request_for(preset or "finetune", asked).keys
    if not detection.is_left_open(config, keys):
        return {}
    usual = _usual_folders(preset, config)
    for folder in [run] if run else usual:
        if folder.has_begun() and (run or _has_sources(folder, config.data.sources)):
            return detection.chosen_for(folder)
    init = _start(run or usual[0], config.train.init or "")
    origin = find(init, config.data.tokenizer if "data.tokenizer" in keys else None)
    return detection.choose(config, origin, is_preset_named=preset is not None)


def _usual_folders(preset: str | Path | None, config: Config) -> list[RunFolder]:
    """A folder is named after the first source of examples, and any of them may be that."""
    return [
        _default_folder(name, config, source)
        for source in config.data.names
        for name in ([preset] if preset else _TUNING_PRESETS)
    ]


def _has_sources(run: RunFolder, sources: Sequence[str]) -> bool:
    data = run.config().data
    return {*data.sources, *data.text} == set(sources)


def _default_folder(preset: str | Path, config: Config, source: str) -> RunFolder:
    stem = dial.folder_stem(preset, config.dial)
    return RunFolder(Path("runs", f"{stem}-{short_name(source)}"))
