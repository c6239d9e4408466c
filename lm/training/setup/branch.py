"""A branch: a new run that goes on from another's checkpoint, with other settings or the same."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lm.config.presets import own_settings, presets, read_config, request_for
from lm.config.rules import Rule
from lm.config.schema import Config, Request, rule_of
from lm.data.mixture import count_draws, quotas
from lm.data.store.manifest import READER, Store
from lm.errors import UserError, log
from lm.exchange.models import find_run
from lm.files import checkpoint_parts, full_path
from lm.network.buckets import is_bucket
from lm.objectives import objective_of
from lm.registry import with_plugin_settings
from lm.runs import kept
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics, seconds_by_step
from lm.runs.mirror.models import local_model
from lm.runs.record import Parent
from lm.training.setup import resume
from lm.upgrades import UNKNOWN_PRESET

_OF_THE_MIXTURE = ("data.sources", "data.weights", "data.text", "data.text_weights")
_ADVICE = {
    "optimizer.name": " To start a fresh optimizer, use --init.",
    "train.epochs": " To train for longer, set train.steps.",
}


class Fork(NamedTuple):
    """The checkpoint that a branch begins from."""

    run: RunFolder
    step: int


def find_fork(checkpoint: str | Path, out: Path) -> Fork:
    copy = kept.start_of(RunFolder(out))  # An earlier command may not have reached a save.
    if copy and copy.stands_in_for(checkpoint):
        parent = _named_by(checkpoint)[0]
        return Fork(parent if parent.exists() else copy.run, copy.step)
    run, step = find_run(local_model(checkpoint, with_optimizer=True)) or (None, None)
    if run is None or step is None:
        raise _no_checkpoint(checkpoint)
    if out.resolve().is_relative_to(run.path.resolve()):
        raise UserError(f"A branch leaves its parent as it is. Choose an --out outside {run.path}.")
    return Fork(run, step)


def default_folder(checkpoint: str | Path) -> Path:
    """Beside the parent. The checkpoint itself may be gone when the branch is resumed."""
    parent, step = _named_by(checkpoint)
    name = f"{parent.path.name}-from-{step}"
    if is_bucket(checkpoint):
        return Path("runs", name)
    return Path(os.path.normpath(Path(checkpoint).expanduser() / "../../.." / name))


def _named_by(checkpoint: str | Path) -> tuple[RunFolder, str]:
    if (parts := checkpoint_parts(full_path(checkpoint))) is None:
        raise _no_checkpoint(checkpoint)
    return RunFolder(parts[0]), parts[1]


def _no_checkpoint(name: str | Path) -> UserError:
    run = RunFolder(Path(name).expanduser())
    if run.exists():
        found = f"is a whole run. It has: {', '.join(map(str, run.steps())) or 'none'}"
    else:
        found = "is not inside a run" if run.path.exists() else "does not exist"
    return UserError(
        f"--branch needs a checkpoint, as in RUN/checkpoints/STEP, and {name} {found}."
    )


def settings(
    base: RunFolder, preset: str | Path | None, asked: Mapping[str, Any], is_resuming: bool = False
) -> tuple[Config, Request]:
    """Those of `base`, a parent or the branch itself, with what the command sets."""
    stored, began = base.config(), base.record().request
    values, named = dict(asked), None
    if preset is not None:
        read_config(preset)  # which refuses a bad name or file
        values, named = own_settings(preset) | values, request_for(preset, {}).preset
    preset = named if began.preset == UNKNOWN_PRESET else began.preset
    if named and named != preset:
        raise UserError(
            f"A branch has its parent's settings, which did not come from {named}. Leave the "
            "preset out, and give only the keys that change."
        )
    defaults = (read_config(preset) if preset and preset in presets() else Config()).flat()
    anew = {key: value for key, value in defaults.items() if rule_of(key) is Rule.PER_LAUNCH}
    anew |= _for_other_text(stored, values, is_resuming)
    if not is_resuming and any(map(_changes_rows, values)):
        defaults = Config().flat()
        anew |= {key: defaults[key] for key in objective_of(stored).example_format.row_settings}
    config = resume.with_commits_of(stored, stored.changed(anew | values))
    return with_plugin_settings(config), Request(preset, tuple(sorted(values)))


def _for_other_text(stored: Config, asked: Mapping[str, Any], is_resuming: bool) -> dict[str, Any]:
    """The defaults for reading, if a command names other text than the run's. The task stays."""
    sources = {key: value for key, value in asked.items() if key in _OF_THE_MIXTURE}
    was = stored.data.sources
    now = resume.with_commits_of(stored, stored.changed(sources)).data.sources
    if now == was:
        return {}
    defaults = Config().flat()
    fresh = {key for key in defaults if rule_of(key) is Rule.READING}
    fresh -= set(objective_of(stored).example_format.fixed_settings)
    # The same names in another folder are the same text, which must keep its split.
    if not is_resuming and [Path(name).name for name in now] != [Path(name).name for name in was]:
        fresh |= {"data.weights", "data.text_weights"}
    if asked.get("data.pairs") and not stored.data.pairs:
        fresh |= {"data.prompt", "data.answer"}
    return {key: defaults[key] for key in fresh}


def _changes_rows(key: str) -> bool:
    return key.startswith(("data.", "train.batch_size", "train.sequence_length", "train.row_"))


def check_settings(fork: Fork, config: Config) -> None:
    before = fork.run.config()
    old, new = before.flat(), config.flat()
    for key in resume.changed_keys(before, config):
        if rule_of(key).is_fixed_in_a_branch:
            raise UserError(
                f"A branch keeps its parent's {key}, which is {old.get(key)}, not {new.get(key)}."
                + _ADVICE.get(key, "")
            )
    left, decay = config.train.steps - fork.step, config.optimizer.decay_steps or 0
    if 0 < left < decay != old["optimizer.decay_steps"]:
        raise UserError(
            f"optimizer.decay_steps is {decay}, and the branch has only {left} steps. Set "
            f"train.steps={fork.step + decay}, which counts the parent's too."
        )
    if left <= 0:
        raise UserError(
            f"The branch would begin at step {fork.step} and end at train.steps="
            f"{config.train.steps}. Raise that: it counts the parent's steps too."
        )


def describe(fork: Fork, config: Config) -> list[str]:
    """For the plan: what changes, and what that does to the learning rate."""
    before = fork.run.config()
    changed, new = resume.changed_keys(before, config), config.flat()
    keys = [key for key in changed if rule_of(key) is not Rule.PER_LAUNCH]
    changes = ", ".join(f"{key}={new[key]}" for key in keys) or "its settings"
    line = f"Branch: from step {fork.step:,} of {fork.run.path}, with {changes}."
    return [line, *resume.rate_warnings(before, config, fork.step)]


def check_same_parent(run: RunFolder, checkpoint: str | Path) -> None:
    """For a command that resumes a branch. Its parent may since have been pruned, or moved."""
    parent, (named, step) = run.record().parent, _named_by(checkpoint)
    if parent is None:
        raise UserError(f"{run.path} holds a run that is no branch. A branch needs its own --out.")
    is_same = (
        named.record().id == parent.id
        if parent.id and named.exists()
        else named.path.name == Path(parent.path).name
    )
    if not is_same or step != str(parent.step):
        raise resume.refusal(run.path, f"it branched from {parent.path} at step {parent.step}")


def other_text(fork: Fork, problem: object) -> UserError:
    """For a branch that names no text of its own, and cannot have its parent's."""
    store = fork.run.record().corpus.get("store", "")
    kept = f" The parent's tokens are still in {store}." if store and Path(store).exists() else ""
    return UserError(f"{problem} That is the text of {fork.run.path}; name it with --data.{kept}")


def parent_record(fork: Fork, config: Config, request: Request, store: Store) -> Parent:
    record, before = fork.run.record(), fork.run.config()
    is_same_data = store.is_known_as(record.corpus.get("fingerprint"))
    has_same_text = resume.has_same_text(record.corpus, store)
    names_data = any(key.startswith("data.") for key in request.keys)
    if not has_same_text and not names_data:
        raise UserError(
            f"{', '.join(before.data.text)} has changed since {fork.run.path} mixed it in. To "
            "branch with it as it is now, name the examples and the text with --data."
        )
    if not is_same_data and not names_data:
        change = "has changed"
        if record.corpus.get("reader", READER) < READER:
            change += ", or an earlier release read it in another way"
        raise other_text(fork, f"{', '.join(before.data.names)} {change}.")
    examples = record.examples_by(fork.step, before.batch_rows)
    by_source, weights = record.parent.by_source if record.parent else (), before.data.all_weights
    is_same_data &= has_same_text
    is_same_data &= config.sequence_length == before.sequence_length
    is_same_data &= config.train.row_examples == before.train.row_examples
    if not is_same_data or len(config.data.all_weights) != len(weights):
        log.info("Note: the examples are not the parent's, so the branch starts at their first.")
        examples, by_source = 0, ()
    elif config.data.all_weights != weights:  # Each source goes on from where the parent left it.
        examples, by_source = 0, tuple(count_draws(quotas(weights), examples, by_source))
    rows = [row for row in read_metrics(fork.run.metrics) if row["step"] <= fork.step]
    compiling = [start["step"] + 1 for start in record.starts]
    speeds = [None if r["step"] in compiling else r.get("tokens_per_second") for r in rows]
    seconds = float(seconds_by_step(speeds, before.tokens_per_step).sum())
    return Parent(
        id=record.id,
        path=str(Path(kept.original_of(fork.run.checkpoint(fork.step))).parents[1]),
        step=fork.step,
        examples=examples,
        by_source=by_source,
        tokens=record.tokens_by(fork.step, before.tokens_per_step),
        seconds=seconds + (record.parent.seconds if record.parent else 0),
    )
