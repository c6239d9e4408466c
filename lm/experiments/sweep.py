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

from lm.config.schema import Config
from lm.errors import Caution, UserError, log, some, tell
from lm.evaluation.callbacks import callbacks, check_tasks
from lm.experiments.grid import (
    INDEX,
    SEED,
    TEXT_SETTINGS,
    FlatSettings,
    Grid,
    Variant,
    expand,
    named,
)
from lm.experiments.yardstick import defining_the_loss
from lm.locks import InUse, LostLock, locked, remove_if_empty
from lm.runs.folder import RunFolder
from lm.runtime.progress import duration
from lm.training.control.divergence import Diverged
from lm.training.launching import Cluster, Evaluations, set_up
from lm.training.loop import train_loop
from lm.training.setup import resume
from lm.training.setup.corpus import corpus_for
from lm.training.setup.dial import chosen_keys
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

    def ended(self) -> State | None:
        outcome, launch = self.run.outcome(), self.variant.launch
        if outcome is None:
            return None
        chose_its_own = "train.final_eval_tokens" in chosen_keys(launch.config, launch.request)
        if not (chose_its_own or outcome.is_final(launch.config.train)):
            return None
        return "diverged" if outcome.diverged else "finished"


class _InputChanged(UserError):
    """No other run of the sweep can go on either."""


@dataclass(frozen=True)
class SweepCommand:
    """What all of a sweep's runs share, as `lm.sweep`'s arguments of these names say."""

    preset: str | Path | None
    overrides: FlatSettings
    branch: str | Path | None
    out: Path
    is_rented: bool = False

    def resolve(self, swept: FlatSettings, seed: int, folder: str) -> Launch:
        settings = self.overrides | swept | {SEED: seed}
        out = self.out / folder
        return resolve_run(self.preset, None, out, None, settings, self.branch, self.is_rented)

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
            raise UserError(
                f"{self.out} is not empty, and is no sweep, since it has no {INDEX}. Choose "
                "another --out. `lm compare` takes several folders."
            )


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
            tell(cautions(self.trials))
            self._prepare_text()
            if ended := sum(bool(trial.ended()) for trial in self.trials):
                log.info("Passing over %s that had ended already.", some(ended, "run"))
            for trial in self.trials:
                self._take(trial)
            taken = [trial for trial in self.trials if self.states[trial.run.path] == "elsewhere"]
            with ThreadPoolExecutor(max(1, min(len(taken), 256))) as threads:
                list(threads.map(self._clear_dead_claim, taken))
            for trial in taken:
                self._take(trial)
        for trial in taken:  # Another copy may have ended while this one trained.
            self.states[trial.run.path] = trial.ended() or self.states[trial.run.path]
        if set(self.states.values()) == {"failed"}:
            raise UserError(next(iter(self.errors.values())))

    def _claim(self, trial: Trial) -> Path:
        return self.command.out / CLAIMS / trial.run.path.name

    def _clear_dead_claim(self, trial: Trial) -> None:
        """That of a machine which was lost shows only by being watched."""
        if not trial.ended():
            with suppress(InUse), locked(self._claim(trial)):
                pass

    def _take(self, trial: Trial) -> None:
        state = trial.ended()
        if state is None and trial.variant.name in self.errors:
            state = "failed"
        if state is None:
            try:
                with locked(self._claim(trial), watch=False):
                    state = trial.ended() or self._train(trial)
            except (InUse, LostLock):
                state = "elsewhere"
        self.states[trial.run.path] = state

    def _train(self, trial: Trial) -> State:
        self._announce(trial)
        began, is_new = time.monotonic(), not trial.run.has_begun()
        try:
            val_loss = self._run_to_its_end(trial)
        except Diverged as error:
            log.warning("It diverged at step %d: %s.", error.step, error.sign)
            return "diverged"
        except (InUse, LostLock, _InputChanged):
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
        return trial.ended() or "finished"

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
            self._check_same_inputs(trial)
            train_loop(trainer)
        return trainer.outcome()[0]

    def _fail(self, trial: Trial, error: UserError) -> State:
        """A model that is too large need not stop the others."""
        remove_if_empty(trial.run.path)
        self.errors[trial.variant.name] = str(error)
        log.warning("It failed: %s", error)
        return "failed"

    def _announce(self, trial: Trial) -> None:
        number = next(n for n, each in enumerate(self.trials) if each is trial)
        line = f"\nRun {number + 1} of {len(self.trials)}: {trial.run.path.name}"
        left = [each.variant.name for each in self.trials[number:] if not each.ended()]
        if all(name in self._seconds for name in left):
            seconds = sum(self._seconds[name] for name in left)
            line += f" ({some(len(left), 'run')} left, about {duration(seconds)} on this machine)"
        log.info("%s", line)

    def _begun_like(self, config: Config) -> RunFolder | None:
        """A run that has begun, and should have this one's tokens and starting weights."""
        wanted = self._inputs(config)
        runs = map(RunFolder, sorted(self.command.out.glob("[!.]*")))
        alike = (run for run in runs if run.has_begun() and self._inputs(run.config()) == wanted)
        return next(alike, None)

    def _inputs(self, config: Config) -> str:
        """What decides a run's tokens and first weights. A text's name counts only if swept."""
        unswept = set(TEXT_SETTINGS) - set(self.trials[0].variant.swept)
        reading = {
            k: v for k, v in config.flat().items() if k.startswith("data.") and k not in unswept
        }
        return repr([reading, config.train.init, config.train.objective])

    def _prepare_text(self) -> None:
        """Bad text is refused once. Runs that have ended count only if they read the same."""
        launches = [trial.variant.launch for trial in self.trials]
        if any(launch.awaits_the_dial for launch in launches):  # It has yet to choose a tokenizer.
            begun_trials = (trial for trial in self.trials if trial.run.has_begun())
            launches = [self.command.resolve_trial(trial) for trial in begun_trials]
        for launch in {self._inputs(launch.config): launch for launch in launches}.values():
            store = corpus_for(launch, once_listed=lambda: None)
            if begun := self._begun_like(launch.config):
                resume.check_corpus(begun.path, begun.record().corpus, store)

    def _check_same_inputs(self, trial: Trial) -> None:
        """Between two runs, a file may be edited, or the model that --init names may train on."""
        if (begun := self._begun_like(trial.run.config())) is None:
            return
        ours, theirs = trial.run.record(), begun.record()
        since = f"has changed since {begun.path} was trained, so further runs would not compare."
        if ours.corpus.get("fingerprint") != theirs.corpus.get("fingerprint"):
            old = theirs.corpus.get("store")
            raise _InputChanged(f"The text {since} To go on with the old text, give --data {old}.")
        if ours.init_weights != theirs.init_weights:
            raise _InputChanged(f"The model that --init names {since} Choose another --out.")


def cautions(trials: Sequence[Trial]) -> list[str]:
    settings = [
        trial.variant.launch.config.flat() for trial in trials if trial.seed == trials[0].seed
    ]
    return [
        Caution(f"{key} changes what the loss measures, so `lm compare` may give no verdict.")
        for key in defining_the_loss(settings[0])
        if any(each.get(key) != settings[0][key] for each in settings)
    ]


@contextmanager
def _telling_things_once() -> Iterator[None]:
    """Most lines of a run's plan are the same for every run."""
    told: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_of_one_run = record.levelno > logging.INFO and record.module != "errors"  # not `tell`
        if is_of_one_run or record.module == "sweep" or message not in told:
            told.add(message)
            return True
        return False

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
