"""What runs have logged so far, and which of them differ only by seed."""

import math
import os
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from lm.config.addresses import label_without_secrets
from lm.config.data import Sources, listed
from lm.config.portable import portable_names, portable_settings
from lm.config.schema import Config
from lm.errors import UserError
from lm.model.parameters import count_parameters
from lm.network.buckets import is_bucket
from lm.objectives import OBJECTIVES
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics, seconds_by_step
from lm.runs.outcome import RunOutcome
from lm.runs.record import RunRecord

MAX_SOURCES = 32
BY_SOURCE = "val_loss/"
COLUMNS = (
    *("step", "loss", "bits_per_byte", "val_loss", "val_bits_per_byte", "val_tokens"),
    *("learning_rate", "muon_learning_rate", "gradient_norm", "tokens_per_second"),
)


@dataclass(frozen=True, eq=False)
class History:
    name: str
    config: Config
    settings: dict[str, Any]  # with the corpus and the devices, and without the seed
    columns: dict[str, Float[np.ndarray, " rows"]]  # NaN where a step has no value
    samples: list[dict[str, Any]]
    best_step: int | None  # if it stopped early
    path: Path
    record: RunRecord
    outcome: RunOutcome | None

    @property
    def step(self) -> int:
        first = self.record.parent.step if self.record.parent else 0
        return int(self.columns["step"].max(initial=first))

    @property
    def has_diverged(self) -> bool:
        return bool(self.outcome and self.outcome.diverged)

    @property
    def has_finished(self) -> bool:
        """With its last validation."""
        is_at_its_end = self.best_step is not None or self.step >= self.config.train.steps
        return is_at_its_end and math.isfinite(self.final("val_loss"))

    def final(self, column: str) -> float:
        """At the step that the run stands for."""
        return self.values(column).get(self.best_step or self.step, math.nan)

    @property
    def seconds(self) -> Float[np.ndarray, " rows"]:
        """In steps, up to the end of each. A branch's clock goes on from its parent's."""
        each = seconds_by_step(self.columns["tokens_per_second"], self.config.tokens_per_step)
        before = self.record.parent.seconds if self.record.parent else 0
        return np.asarray(before + np.cumsum(each))

    def is_parent_of(self, other: "History") -> bool:
        parent = other.record.parent
        if parent is None:
            return False
        if parent.id is None:
            return Path(parent.path) == self.path
        return parent.id == self.record.id

    def column(self, name: str) -> Float[np.ndarray, " rows"]:
        """Another run's source has no values here."""
        return self.columns.get(name, np.full_like(self.columns["step"], np.nan))

    def values(self, column: str) -> dict[int, float]:
        known = np.isfinite(self.column(column))
        steps, values = self.columns["step"][known], self.column(column)[known]
        return dict(zip(steps.astype(int).tolist(), values.tolist(), strict=True))


@dataclass(frozen=True)
class Group:
    """Runs that differ only by seed."""

    runs: list[History]

    @property
    def name(self) -> str:
        names = [run.name for run in self.runs]
        stems = {re.sub(r",seed=\d+$", "", name) for name in names}  # as a sweep names them
        if len(names) > 1 and len(stems) == 1:
            return f"{stems.pop()} ({len(names)} seeds)"
        return ", ".join(names) if len(names) < 3 else f"{names[0]} ({len(names)} seeds)"

    @property
    def parameters(self) -> int | None:
        model = self.runs[0].config.model
        with suppress(UserError):  # A layer's plug-in may not be loaded.
            return count_parameters(model) if model.vocab_size else None
        return None

    @property
    def unit(self) -> str:
        """What its loss is a mean over. A report loads no plug-in to learn that."""
        name = self.runs[0].config.train.objective
        noun = OBJECTIVES[name].unit if name in OBJECTIVES else "prediction"
        return f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"

    @property
    def has_diverged(self) -> bool:
        return any(run.has_diverged for run in self.runs)

    @property
    def has_bits(self) -> bool:
        """Only an objective that predicts every token logs bits a byte."""
        columns = ("bits_per_byte", "val_bits_per_byte")
        return any(run.values(column) for run in self.runs for column in columns)

    def last(self, column: str) -> tuple[int, float, float | None] | None:
        """The last step at which all have a value, with its mean and standard deviation."""
        each = [run.values(column) for run in self.runs]
        if (step := max(set.intersection(*map(set, each)), default=None)) is None:
            return None
        values = [values[step] for values in each]
        return step, statistics.mean(values), statistics.stdev(values) if len(each) > 1 else None


def read_histories(runs_or_folders: Sources) -> list[History]:
    """A folder that is no run stands for the runs in it. Nothing is locked or written."""
    paths: dict[Path, Path] = {}
    for folder in (Path(name).expanduser() for name in listed(runs_or_folders)):
        if is_bucket(folder):
            raise UserError("This reads runs only from a disk. Copy the mirror to a folder first.")
        inside = [folder] if RunFolder(folder).exists() else sorted(folder.glob("[!.]*"))
        if not (runs := [path for path in inside if RunFolder(path).exists()]):
            state = "is no run, and holds none" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {state}. A run is a folder that `lm train` wrote.")
        paths |= {path.resolve(): Path(os.path.abspath(path)) for path in runs}
    if not paths:
        raise UserError("Name at least one run.")
    named = list(paths.values())
    names = [path.name for path in named]
    if len(set(names)) < len(names):
        names = [os.path.relpath(path, os.path.commonpath(named)) for path in named]
    return _made_portable([_read(n, RunFolder(path)) for n, path in zip(names, named, strict=True)])


def _made_portable(runs: Sequence[History]) -> list[History]:
    """All together, so that two files of one name stay apart, and one file has one name."""
    columns = {key for run in runs for key in run.columns}
    sources = portable_names(key.removeprefix(BY_SOURCE) for key in columns - set(COLUMNS))
    renamed = {BY_SOURCE + name: BY_SOURCE + short for name, short in sources.items()}
    return [
        replace(run, settings=own, columns={renamed.get(k, k): v for k, v in run.columns.items()})
        for run, own in zip(runs, portable_settings([run.settings for run in runs]), strict=True)
    ]


def _read(name: str, run: RunFolder) -> History:
    config, record = run.config(), run.record()
    settings = config.flat()
    del settings["train.seed"]
    settings["corpus"] = record.corpus.get("fingerprint", "")[:8]
    settings["init_weights"] = (record.init_weights or "")[:8] or None
    parent = record.parent
    settings["branch"] = f"{Path(parent.path).name} at step {parent.step}" if parent else None
    devices = [device for start in record.starts[-1:] for device in start["devices"]]
    settings["devices"] = f"{len(devices)} x {devices[0]}" if devices else None
    sources = [source["name"] for source in record.corpus.get("by_source", [])]
    keys = [*COLUMNS, *(BY_SOURCE + label_without_secrets(name) for name in sources[:MAX_SOURCES])]
    logged = ({_column(key): v for key, v in row.items()} for row in read_metrics(run.metrics))
    rows = (tuple(_number(row.get(key)) for key in keys) for row in logged)
    table = np.fromiter(rows, np.dtype((float, len(keys))))
    table = table[np.unique(table[:, 0], return_index=True)[1]]  # in order, each step once
    samples = [row for row in read_metrics(run.samples) if "text" in row]
    best = run.best()
    best_step = best.step if best and best.stopped_at == table[:, 0].max(initial=0) else None
    columns = dict(zip(keys, table.T, strict=True))
    compiling = np.isin(columns["step"], [start["step"] + 1 for start in record.starts])
    columns["tokens_per_second"][compiling] = np.nan
    return History(
        name, config, settings, columns, samples, best_step, run.path, record, run.outcome()
    )


@cache
def _column(key: str) -> str:
    """Earlier releases logged a source under its whole address."""
    kind, slash, source = key.partition("/")
    return kind + slash + label_without_secrets(source)


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) else None


def source_columns(groups: Sequence[Group]) -> list[str]:
    """Those of the sources whose own validation loss any run has logged."""
    runs = (run for group in groups for run in group.runs)
    logged = (key for run in runs for key in run.columns if "/" in key and run.values(key))
    return list(dict.fromkeys(logged))[:MAX_SOURCES]


def by_seed(runs: Sequence[History]) -> list[Group]:
    def belongs(run: History, group: Group) -> bool:
        seeds = {other.config.train.seed for other in group.runs}
        return run.config.train.seed not in seeds and not differences([run, *group.runs])

    groups: list[Group] = []
    for run in runs:
        if home := next((group for group in groups if belongs(run, group)), None):
            home.runs.append(run)
        else:
            groups.append(Group([run]))
    return groups


def differences(runs: Sequence[History]) -> list[str]:
    """The settings in which any differ. Those that led to the same tokens do not count."""
    first = runs[0].settings
    known = dict.fromkeys(key for run in runs for key in run.settings)  # A plug-in adds its own.
    keys = [key for key in known if any(run.settings.get(key) != first.get(key) for run in runs)]
    if len({run.record.tokenizer for run in runs}) == 1:
        keys = [key for key in keys if key != "data.tokenizer"]
    if "corpus" in keys:
        return keys
    return [key for key in keys if not key.startswith("data.") or key == "data.weights"]
