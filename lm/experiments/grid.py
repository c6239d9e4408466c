"""A sweep's grid: the variants of a run that it asks for, and their names in its folder."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from lm.config.portable import portable_settings
from lm.config.rules import Rule
from lm.config.schema import rule_of
from lm.errors import UserError, require_at_least
from lm.files import digest, write_json
from lm.records import Record, read_record
from lm.training.setup.dial import chosen_keys
from lm.training.setup.launch import Launch

# Each entry has one setting's values, or for settings that change together, tuples of them.
Grid = Mapping[str | tuple[str, ...], Sequence[Any]]
FlatSettings = dict[str, Any]

FORMAT_VERSION = 1
INDEX = "sweep.json"
SEED = "train.seed"
DEFAULT_SEEDS = 3
MAX_RUNS = 10_000
LONGEST_NAME = 160
# One text goes by many paths, so it is checked by its tokens instead.
TEXT_SETTINGS = ("data.sources", "data.val", "data.pairs", "data.val_pairs")


def changes_results(key: str) -> bool:
    """The other settings say how a run is computed, saved or watched."""
    if key.startswith("checkpoint.") or key in ("train.sample_prompt", "train.final_eval_tokens"):
        return False
    return rule_of(key) is not Rule.PER_LAUNCH


def expand(
    grid: Grid, shared: FlatSettings, seeds: int | None
) -> tuple[list[FlatSettings], list[int]]:
    """Every combination of the grid's values, and the seeds that each is to be run with."""
    require_at_least("--seeds", seeds, 1)
    axes = {key: values for key, values in grid.items() if key != SEED}
    chosen_seeds = _seeds(grid.get(SEED), shared.get(SEED), seeds)
    choices = [_choices(keys, values) for keys, values in axes.items()]
    swept = [key for each in choices for key in each[0]]
    for key in swept:
        if swept.count(key) > 1 or key in shared:
            raise UserError(f"{key} is given twice. Put all its values in one list.")
        if key == SEED:
            raise UserError(f"Every variant takes the same seeds, so give {SEED} by itself.")
        if key == "train.deterministic":
            raise UserError(f"{key} holds for a whole process, so it takes one value in a sweep.")
    count = len(chosen_seeds)
    for each in choices:
        count *= len(each)
    if count > MAX_RUNS:
        raise UserError(f"This grid has {count:,} runs, and a sweep takes {MAX_RUNS:,} at most.")
    combinations = itertools.product(*choices)
    merged = [{k: v for part in parts for k, v in part.items()} for parts in combinations]
    return merged, list(chosen_seeds)


def _choices(keys: str | tuple[str, ...], values: Sequence[Any]) -> list[FlatSettings]:
    if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
        raise UserError(f"The grid needs a list of values for {keys}, not {values!r}.")
    if isinstance(keys, str):
        return [{keys: value} for value in values]
    for together in values:
        if not isinstance(together, list | tuple) or len(together) != len(keys):
            raise UserError(f"{'+'.join(keys)} takes {len(keys)} values at a time, not {together}.")
    return [dict(zip(keys, together, strict=True)) for together in values]


def _seeds(listed: Sequence[Any] | None, first: Any, count: int | None) -> Sequence[int]:
    if listed is not None and (count or first is not None):
        raise UserError(f"Give a list for {SEED}, or --seeds, but not both.")
    given = [each[SEED] for each in _choices(SEED, [first or 0] if listed is None else listed)]
    try:
        numbers = list(dict.fromkeys(int(str(seed)) for seed in given))
    except ValueError:
        raise UserError(f"{SEED} takes whole numbers, not {', '.join(map(str, given))}.") from None
    if listed is not None:
        return numbers
    return range(numbers[0], numbers[0] + (count or (DEFAULT_SEEDS if first is None else 1)))


class _Entry(Record):
    name: str = Field(pattern=r"^[^/\\]*$")
    asked: list[str]  # the settings that the command set
    settings: FlatSettings  # all of them, as they were resolved then


class _Index(Record):
    format_version: int = FORMAT_VERSION
    variants: list[_Entry] = Field(default=[])


@dataclass(frozen=True)
class Variant:
    """One combination of settings, which is run once with each seed."""

    swept: FlatSettings  # its values from the grid
    launch: Launch  # of a new run with them
    name: str = ""

    def folder(self, seed: int) -> str:
        return f"{self.name},seed={seed}" if self.name else f"seed={seed}"

    def entry(self) -> _Entry:
        launch = self.launch
        settings = launch.config.flat()
        if settings["train.epochs"] and "train.steps" not in launch.request.keys:
            settings["train.steps"] = None  # The corpus will decide them.
        settings |= dict.fromkeys(chosen_keys(launch.config, launch.request))  # They are stand-ins.
        settings["preset"] = launch.request.preset
        fork = launch.fork
        settings["branch"] = f"{fork.run.record().id:.8}@{fork.step}" if fork else None
        matters = [k for k in launch.request.keys if changes_results(k) and k not in TEXT_SETTINGS]
        asked = {*matters, *self.swept} - {SEED}
        return _Entry(name=self.name, asked=sorted(asked), settings=settings)


def named(variants: Sequence[Variant], folder: Path, *, record: bool) -> list[Variant]:
    """Each once. One that the folder knows keeps its name, however its settings were spelled.

    To `record` the new names, the caller must hold the folder's lock.
    """
    path = folder / INDEX
    known = read_record(path, _Index, FORMAT_VERSION).variants if path.exists() else []
    entries = [variant.entry() for variant in variants]
    # The grid's own order comes first in a name.
    keys = [key for variant in variants for key in variant.swept]
    keys += [key for entry in (*entries, *known) for key in ("preset", "branch", *entry.asked)]
    differing = [
        key
        for key in dict.fromkeys(keys)
        if any(e.settings.get(key) != entries[0].settings.get(key) for e in (*entries, *known))
    ]
    unset = {*TEXT_SETTINGS, *(key for key in differing if not _matters(key))}
    unset -= {key for variant in variants for key in variant.swept}
    differing = [key for key in differing if key not in unset]

    all_entries = list(known)
    found: dict[str, Variant] = {}
    shortened = portable_settings([entry.settings for entry in entries])
    for variant, entry, settings in zip(variants, entries, shortened, strict=True):
        same = next((old for old in all_entries if _is_same(old, entry)), None)
        if same is None:
            name = _name({key: settings.get(key) for key in differing}, all_entries, entry)
            all_entries.append(same := entry.model_copy(update={"name": name}))
        found.setdefault(same.name, replace(variant, name=same.name))
    if record and len(all_entries) > len(known):
        write_json(path, _Index(variants=all_entries).model_dump())
    return list(found.values())


def _matters(key: str) -> bool:
    return key in ("preset", "branch") or changes_results(key)


def _is_same(old: _Entry, new: _Entry) -> bool:
    """Only what a command set counts, so that a retuned preset does not start a sweep again."""
    earlier = [key for key in old.asked if _matters(key)]
    keys = {"preset", "branch", *earlier, *new.asked}
    return all(old.settings.get(key) == new.settings.get(key) for key in keys)


def _name(settings: FlatSettings, taken: Sequence[_Entry], entry: _Entry) -> str:
    """It is a folder's name on any system, and needs no quotation marks in a shell."""
    name = ",".join(f"{key}={spelled(value)}" for key, value in settings.items())
    name = re.sub(r"[^\w=,.+@-]+", "_", name, flags=re.ASCII)
    if len(name) > LONGEST_NAME or name.lower() in {each.name.lower() for each in taken}:
        return f"{name[:LONGEST_NAME]}-{digest(entry.settings):.6}".lstrip("-")
    return name


def spelled(value: Any) -> str:
    """A setting's value, as it would be typed."""
    if isinstance(value, list):
        return ",".join(map(spelled, value))
    if isinstance(value, float) and value >= 1e6:
        return np.format_float_scientific(value, trim="-").replace("e+", "e")
    return value if isinstance(value, str) else str(value).lower()
