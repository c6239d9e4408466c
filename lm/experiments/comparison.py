"""Ranking groups of runs by their last validation loss, and saying which differences are real."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lm.errors import UserError
from lm.evaluation.intervals import Interval
from lm.experiments.grid import FlatSettings, changes_results, spelled
from lm.experiments.histories import Group, History, by_seed, differences
from lm.experiments.laws import Rung
from lm.experiments.margins import GroupLosses, Margin, margins_from_best
from lm.experiments.recipes import Recipe, find_recipes
from lm.experiments.yardstick import Yardstick, yardstick_for
from lm.planning.laws import FASTEST
from lm.training.setup.dial import chosen_keys

MOST_SETTINGS_NAMED = 5


@dataclass(frozen=True)
class Standing:
    """A group's place in the ranking."""

    group: Group
    settings: FlatSettings  # in which the groups differ
    losses: GroupLosses
    difference: float | None = None  # its loss minus the best's, unless it is the best
    margin: Margin | None = None

    @property
    def name(self) -> str:
        return name_of(self.settings) or self.group.name

    @property
    def interval(self) -> Interval | None:
        if self.difference is None or self.margin is None:
            return None
        return self.difference - self.margin.total, self.difference + self.margin.total

    @property
    def is_worse(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    @property
    def flops(self) -> float | None:
        """Of one run. Early stopping may give each seed its own."""
        known = [run.outcome.flops for run in self.group.runs if run.outcome]
        return float(np.mean(known)) if len(known) == len(self.group.runs) else None

    @property
    def seconds(self) -> float:
        return float(np.median([run.seconds.max(initial=0) for run in self.group.runs]))


@dataclass(frozen=True)
class LeftOut:
    runs: Sequence[History]
    settings: FlatSettings
    has_diverged: bool  # or else they are unfinished, or have seeds that others lack
    reason: str

    @property
    def name(self) -> str:
        return name_of(self.settings) or Group(list(self.runs)).name


@dataclass(frozen=True)
class Comparison:
    yardstick: Yardstick
    standings: Sequence[Standing]  # the best first
    left_out: Sequence[LeftOut]
    recipes: Sequence[Recipe]  # if the runs span sizes

    @property
    def unit(self) -> str:
        is_in_bits = self.yardstick.column == "val_bits_per_byte"
        return "bits a byte" if is_in_bits else f"nats {self.standings[0].group.unit}"

    @property
    def has_winner(self) -> bool:
        return len(self.standings) > 1 and all(each.is_worse for each in self.standings[1:])


def name_of(settings: FlatSettings) -> str:
    """It is empty if they are too many to read, as for runs that have little in common."""
    if len(settings) > MOST_SETTINGS_NAMED:
        return ""
    return " ".join(f"{key}={spelled(value)}" for key, value in settings.items())


def compare_runs(runs: Sequence[History]) -> Comparison:
    ranked, left_out = _to_rank(_groups(runs))
    if not ranked:
        raise UserError(
            "None of these runs can be ranked, since each has yet to finish, or has a seed that "
            "diverged. `lm report` draws their curves."
        )
    yardstick = yardstick_for([run for group, _ in ranked for run in group.runs])
    measured = [Standing(group, settings, yardstick.measure(group)) for group, settings in ranked]
    best, *others = measured = sorted(measured, key=lambda each: each.losses.mean)
    margins = margins_from_best([each.losses for each in measured])
    standings = [best] + [
        replace(each, difference=each.losses.mean - best.losses.mean, margin=margin)
        for each, margin in zip(others, margins, strict=True)
    ]
    sizes = [(each.settings, Rung(each.flops, each.losses)) for each in standings if each.flops]
    return Comparison(yardstick, standings, left_out, find_recipes(sizes) if sizes else [])


def _to_rank(groups: Sequence[Group]) -> tuple[list[tuple[Group, FlatSettings]], list[LeftOut]]:
    """Each group's runs that count, with its settings, and the runs that do not."""
    keys, all_runs = _differing_keys(groups), [run for group in groups for run in group.runs]
    finished, left_out = [], []
    for group in groups:
        settings = {key: group.runs[0].settings.get(key) for key in keys}
        if diverged := [run for run in group.runs if run.has_diverged]:
            # The seeds that survived would flatter it.
            left_out.append(LeftOut(group.runs, settings, True, _divergence(diverged, group)))
            continue
        done = [run for run in group.runs if _has_its_last_loss(run, all_runs)]
        if going := [run for run in group.runs if run not in done]:
            left_out.append(LeftOut(going, settings, False, f"{_seeds(going)} had not finished"))
        if done:
            finished.append((done, settings))

    # One lucky seed more would outweigh a small difference, and undo the pairing.
    seeds = [{run.config.train.seed for run in done} for done, _ in finished if len(done) > 1]
    shared = set.intersection(*seeds) if seeds else set()
    ranked = []
    for done, settings in finished:
        spare = [run for run in done if run.config.train.seed not in shared]
        if spare and len(shared) > 1 and len(done) > 1:
            left_out.append(LeftOut(spare, settings, False, f"not all groups have {_seeds(spare)}"))
            done = [run for run in done if run not in spare]
        ranked.append((Group(done), settings))
    return ranked, left_out


def _has_its_last_loss(run: History, runs: Sequence[History]) -> bool:
    """A run's last step may have had only its usual, shorter validation so far."""
    if run.outcome or not run.has_finished:
        return run.has_finished
    alike = [each for each in runs if each.settings["corpus"] == run.settings["corpus"]]
    most = max(each.final("val_tokens") for each in alike if each.has_finished)
    return not run.final("val_tokens") < most / 2


def _seeds(runs: Sequence[History]) -> str:
    numbers = sorted(run.config.train.seed for run in runs)
    return f"seed{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def _divergence(diverged: Sequence[History], group: Group) -> str:
    step = min(run.outcome.step if run.outcome else run.step for run in diverged)
    if len(group.runs) == 1:
        return f"it diverged at step {step}"
    return f"{len(diverged)} of its {len(group.runs)} runs diverged, the earliest at step {step}"


def _groups(runs: Sequence[History]) -> list[Group]:
    """Seeds belong together though they ran on other devices, or were logged in other ways.

    Where a seed was run twice, such a setting is what is being compared.
    """
    alike: dict[str, list[History]] = {}
    keys = [key for key in differences(runs) if _decides_the_loss(key)]
    for run in runs:
        # Runs that are given the same time differ in length by the machine's noise alone.
        timed = _chosen(run) if run.config.dial.seconds else set()
        noisy = {key for key in timed if not key.startswith(("model.", "data."))}
        alike.setdefault(_signature(run, [k for k in keys if k not in noisy]), []).append(run)
    groups = []
    for same in alike.values():
        has_each_seed_once = len({run.config.train.seed for run in same}) == len(same)
        groups += [Group(same)] if has_each_seed_once else by_seed(same)
    return groups


def _signature(run: History, keys: Sequence[str]) -> str:
    return repr([run.settings.get(key) for key in keys])


def _decides_the_loss(key: str) -> bool:
    return key in ("corpus", "branch", "init_weights") or (
        key != "devices" and changes_results(key)
    )


def _differing_keys(groups: Sequence[Group]) -> list[str]:
    """Without those that vary within a group, or that merely follow from others."""
    keys = differences([group.runs[0] for group in groups])
    within = {key for group in groups for key in differences(group.runs)}
    deciding = [key for key in keys if _decides_the_loss(key)]
    if len({_signature(group.runs[0], deciding) for group in groups}) == len(groups):
        keys = deciding  # They are enough to tell the groups apart.
    keys = [key for key in keys if key not in within]
    if any(key.startswith("data.") for key in keys):
        keys = [key for key in keys if key not in ("corpus", "model.vocab_size")]
    if "train.init" in keys:
        keys = [key for key in keys if key != "init_weights"]
    return _without_what_follows(keys, groups)


def _without_what_follows(keys: Sequence[str], groups: Sequence[Group]) -> list[str]:
    """What the dial or --fastest chose is shown only if nothing else tells two groups apart."""
    firsts = [group.runs[0] for group in groups]
    chosen = set.intersection(*map(_chosen, firsts))
    if "dial.fastest" in keys:
        chosen |= FASTEST.keys() - {key for run in firsts for key in run.record.request.keys}
    asked = [key for key in keys if key not in chosen]
    return asked if len({_signature(run, asked) for run in firsts}) == len(groups) else list(keys)


def _chosen(run: History) -> set[str]:
    """A branch has its parent's dial, but its own length."""
    return set() if run.record.parent else chosen_keys(run.config, run.record.request)
