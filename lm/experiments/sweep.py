"""Running a grid. Any number of commands may share its folder, and each takes the next free run."""

import gc
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import jax

from lm.errors import UserError, log, some
from lm.evaluation.callbacks import callbacks, check_tasks
from lm.experiments.grid import INDEX, SEED, FlatSettings, Grid, Variant, expand, named
from lm.locks import InUse, LostLock, locked, remove_if_empty
from lm.runs.folder import RunFolder
from lm.runtime.progress import duration
from lm.training.control.divergence import Diverged
from lm.training.launching import Cluster, Evaluations, set_up
from lm.training.loop import train_loop
from lm.training.setup import resume
from lm.training.setup.corpus import corpus_for
from lm.training.setup.launch import Launch
from lm.training.setup.resolve import resolve_run

CLAIMS = ".lm-claims"  # A run takes its own lock only once its corpus is ready.
RUNS_BETWEEN_CLEARING = 8
State = Literal["finished", "diverged", "failed", "elsewhere"]


class Trial(NamedTuple):
    """One run of a sweep."""

    variant: Variant
    seed: int
    run: RunFolder


class _TextChanged(UserError):
    """No other run of the sweep can go on either."""


@dataclass(frozen=True)
class SweepCommand:
    """What all of a sweep's runs share, as `lm.sweep`'s arguments of these names say."""

    preset: str | Path | None
    overrides: FlatSettings
    branch: str | Path | None
    out: Path

    def resolve(self, swept: FlatSettings, seed: int, folder: str) -> Launch:
        settings = self.overrides | swept | {SEED: seed}
        return resolve_run(self.preset, None, self.out / folder, None, settings, self.branch)

    def resolve_trial(self, trial: Trial) -> Launch:
        return self.resolve(trial.variant.swept, trial.seed, trial.run.path.name)

    def trials(self, grid: Grid, seeds: int | None, *, record: bool) -> list[Trial]:
        """Seed by seed, so that a sweep which is cut short has tried every variant."""
        self._check_folder()
        combinations, all_seeds = expand(grid, self.overrides, seeds)
        # A bad setting in the last variant is refused before the first is trained.
        variants = [
            Variant(each, self.resolve(each, max(all_seeds), ".new")) for each in combinations
        ]
        if record:
            with locked(self.out, wait=True):
                variants = named(variants, self.out, record=True)
        else:
            variants = named(variants, self.out, record=False)
        return [
            Trial(variant, seed, RunFolder(self.out / variant.folder(seed)))
            for seed in all_seeds
            for variant in variants
        ]

    def _check_folder(self) -> None:
        if os.path.lexists(self.out) and not self.out.is_dir():
            raise UserError(f"{self.out} is a file, or a link to nothing. Choose another --out.")
        # A log that the shell or Slurm is writing there is no reason to refuse.
        others = [p for p in self.out.glob("[!.]*") if p.suffix not in (".log", ".out", ".err")]
        if others and not (self.out / INDEX).exists():
            raise UserError(f"{self.out} is not empty and is no sweep. Choose another --out.")


@dataclass
class SweepWorker:
    """One command's part in a sweep."""

    command: SweepCommand
    trials: Sequence[Trial]
    devices: int | None
    states: dict[Path, State] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # by the variant's name
    _seconds: dict[str, float] = field(default_factory=dict)  # that each variant's last run took
    _trained: int = 0

    def work(self) -> None:
        with _telling_things_once():
            self._check_text()
            for trial in self.trials:
                self._take(trial)
            taken = [trial for trial in self.trials if self.states[trial.run.path] == "elsewhere"]
            with ThreadPoolExecutor(max(1, min(len(taken), 256))) as threads:
                list(threads.map(self._clear_dead_claim, taken))
            for trial in taken:
                self._take(trial)

    def _claim(self, trial: Trial) -> Path:
        return self.command.out / CLAIMS / trial.run.path.name

    def _clear_dead_claim(self, trial: Trial) -> None:
        """That of a machine which was lost shows only by being watched."""
        if not trial.run.outcome():
            with suppress(InUse), locked(self._claim(trial)):
                pass

    def _take(self, trial: Trial) -> None:
        state = self._ended(trial)
        if state is None and trial.variant.name in self.errors:
            state = "failed"
        if state is None:
            try:
                with locked(self._claim(trial), watch=False):
                    state = self._ended(trial) or self._train(trial)
            except (InUse, LostLock):
                state = "elsewhere"
        self.states[trial.run.path] = state

    def _ended(self, trial: Trial) -> State | None:
        if outcome := trial.run.outcome():
            return "diverged" if outcome.diverged else "finished"
        return None

    def _train(self, trial: Trial) -> State:
        self._announce(trial)
        began, is_new = time.monotonic(), not trial.run.has_begun()
        try:
            val_loss = self._run_to_its_end(trial)
        except Diverged as error:
            log.warning("It diverged at step %d: %s.", error.step, error.sign)
            return "diverged"
        except (InUse, LostLock, _TextChanged):
            raise
        except UserError as error:
            return self._fail(trial, error)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return self._fail(trial, UserError("Out of memory. Raise train.microbatches."))
        finally:
            self._free_memory()
        if is_new:
            self._seconds[trial.variant.name] = time.monotonic() - began
        log.info("Its validation loss is %.4f.", val_loss)
        return self._ended(trial) or "finished"

    def _free_memory(self) -> None:
        """JAX keeps what it has compiled. That speeds the next run up, but not without limit."""
        self._trained += 1
        if self._trained % RUNS_BETWEEN_CLEARING == 0:
            jax.clear_caches()
        gc.collect()

    def _run_to_its_end(self, trial: Trial) -> float:
        # With one host, the tasks of a Slurm job are copies of the command, and do not join.
        cluster = Cluster(self.devices, None, 1, None)
        resolve = partial(self.command.resolve_trial, trial)
        with set_up(resolve, cluster, None, Evaluations(check_tasks, callbacks)) as trainer:
            self._check_same_tokens(trial)
            train_loop(trainer)
        return trainer.outcome()[0]

    def _fail(self, trial: Trial, error: UserError) -> State:
        """A model that is too large need not stop the others. A mistake that all share does."""
        remove_if_empty(trial.run.path)
        is_alone = len({each.variant.name for each in self.trials}) == 1
        is_shared = str(error) in self.errors.values() and not self._seconds
        if is_alone or is_shared:
            raise error
        self.errors[trial.variant.name] = str(error)
        log.warning("It failed: %s", error)
        return "failed"

    def _announce(self, trial: Trial) -> None:
        number = next(n for n, each in enumerate(self.trials) if each is trial)
        line = f"\nRun {number + 1} of {len(self.trials)}: {trial.run.path.name}"
        left = [each.variant.name for each in self.trials[number:] if not each.run.outcome()]
        if all(name in self._seconds for name in left):
            seconds = sum(self._seconds[name] for name in left)
            line += f" ({some(len(left), 'run')} left, about {duration(seconds)} on this machine)"
        log.info("%s", line)

    def _reading_alike(self, trial: Trial) -> Iterator[Trial]:
        """The runs that have begun, and should have this one's tokens."""
        config = trial.variant.launch.config
        for other in self.trials:
            theirs = other.variant.launch.config
            is_alike = (theirs.data, theirs.train.init, theirs.train.objective) == (
                config.data,
                config.train.init,
                config.train.objective,
            )
            if is_alike and other.run.has_begun():
                yield other

    def _check_text(self) -> None:
        """Runs that have ended are passed over, but not if they read other text."""
        variants = {trial.variant.name: trial for trial in self.trials}.values()
        firsts = [next(self._reading_alike(trial), None) for trial in variants]
        for trial in {trial.run.path: trial for trial in firsts if trial}.values():
            launch = self.command.resolve_trial(trial)
            store = corpus_for(launch, once_listed=lambda: None)
            resume.check_corpus(trial.run.path, trial.run.record().corpus, store)

    def _check_same_tokens(self, trial: Trial) -> None:
        """A file may be edited between two runs, and a data set on the hub may be updated."""
        if other := next(self._reading_alike(trial), None):
            ours, theirs = trial.run.record().corpus, other.run.record().corpus
            if ours.get("fingerprint") != theirs.get("fingerprint"):
                raise _TextChanged(
                    f"The text has changed since {other.run.path} was trained, so further runs "
                    f"would not compare with it. To go on with the old text, give --data "
                    f"{theirs.get('store')}."
                )


@contextmanager
def _telling_things_once() -> Iterator[None]:
    """Most lines of a run's plan are the same for every run."""
    told: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if record.module == "sweep" or message not in told:
            told.add(message)
            return True
        return False

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
