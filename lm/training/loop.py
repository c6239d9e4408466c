"""The training loop: step, log, save, evaluate."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from lm.config import Config
from lm.data.batches import TrainingBatches, read_ahead, validation_batches
from lm.data.store import Store
from lm.devices import true_precision
from lm.errors import UserError, log
from lm.model.parameters import initial_parameters
from lm.storage.metrics import MetricsLog
from lm.storage.run import RunFolder
from lm.training.optimizer import build_optimizer, named_state, restore_state
from lm.training.parallel import DataParallel
from lm.training.signals import deferred_signals
from lm.training.step import StepMetrics, TrainState

MOST_SKIPS_IN_A_ROW = 10

# Hears each step's row of metrics, and the seconds that a step has lately taken.
OnStep = Callable[[Mapping[str, Any], float], None]


class Trainer:
    """Starts from the run's newest intact checkpoint, or from the seed if it has none."""

    def __init__(self, config: Config, store: Store, run: RunFolder, parallel: DataParallel):
        self.config, self._store, self._run, self._parallel = config, store, run, parallel
        self.step = 0
        init = jax.jit(build_optimizer(config.optimizer).init)
        if run.steps():
            self.step, saved = run.load_newest(["parameters", "optimizer"])
            run.set_aside_after(self.step)
            parameters: Any = dict(saved["parameters"])
            state = TrainState(parameters, restore_state(init(parameters), saved["optimizer"]))
        else:
            parameters = initial_parameters(config.model, config.train.seed)
            state = TrainState(parameters, init(parameters))
        self.state = parallel.replicate(state)
        self.metrics = MetricsLog(run.metrics, self.step)
        self._skips = 0
        self._seconds: deque[float] = deque(maxlen=50)
        self._clock = time.perf_counter()

    def train(self, batches: TrainingBatches, last_step: int, on_step: OnStep) -> None:
        """Runs to `last_step`, and leaves that step saved and evaluated."""
        config, steps = self.config, range(self.step + 1, last_step + 1)
        prepared = read_ahead(lambda step: self._parallel.split(batches.at(step)), steps)
        unlogged: deque[tuple[int, StepMetrics]] = deque()
        with true_precision(self._parallel.dtype, self._parallel.devices[0].platform):
            with deferred_signals() as signals:
                self._clock = time.perf_counter()
                for self.step, batch in zip(steps, prepared, strict=True):
                    self.state, metrics = self._parallel.train(
                        self.state, batch, np.int32(self.step)
                    )
                    unlogged.append((self.step, metrics))
                    stopping = bool(signals) or self.step == last_step
                    saving = stopping or self.step % config.checkpoint.every == 0
                    every = config.train.eval_every
                    evaluating = not stopping and every > 0 and self.step % every == 0

                    # Reading a loss waits for its step, so the next is queued first. Only one is:
                    # a long queue deadlocks the CPU's collectives.
                    while len(unlogged) > (0 if saving or evaluating else 1):
                        on_step(self._log(*unlogged.popleft()), statistics.median(self._seconds))
                    if saving:
                        self._save()
                    if evaluating:
                        self._evaluate(config.train.eval_tokens)
                    if saving or evaluating:
                        self._clock = time.perf_counter()
                    if stopping:
                        break
                if signals:
                    log.warning(
                        "Stopped and saved at step %d. The same command resumes.", self.step
                    )
            if "val_loss" not in self.metrics.last or self.metrics.last["step"] != self.step:
                self._evaluate(config.train.final_eval_tokens)

    def _log(self, step: int, metrics: StepMetrics) -> Mapping[str, Any]:
        loss, gradient_norm, rate_scale, applied = jax.device_get(metrics)
        now = time.perf_counter()
        self._seconds.append(now - self._clock)
        self._clock = now
        tokens = self.config.train.batch_size * self.config.model.context
        self.metrics.append(
            {
                "step": step,
                "loss": float(loss),
                "tokens_per_second": round(tokens / self._seconds[-1], 1),
                "gradient_norm": float(gradient_norm),
                "learning_rate": float(rate_scale) * self.config.optimizer.learning_rate,
            }
            | ({} if applied else {"skipped": True})
        )
        self._skips = 0 if applied else self._skips + 1
        if not applied:
            log.warning("Step %d had a non-finite loss or gradient; its update was skipped.", step)
        if self._skips >= MOST_SKIPS_IN_A_ROW:
            raise self._diverged(f"{self._skips} steps in a row had non-finite gradients")
        return self.metrics.last

    def _save(self) -> None:
        groups = {
            "parameters": self.state.parameters,
            "optimizer": named_state(self.state.optimizer),
        }
        groups = jax.device_get(groups)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(groups)):
            raise self._diverged("the weights are not finite, so they were not saved")
        self.metrics.sync()
        self._run.save(self.step, groups, self.config.checkpoint.keep)  # type: ignore[arg-type]

    def _evaluate(self, most_tokens: int) -> None:
        context, batch_size = self.config.model.context, self.config.train.batch_size
        loss, tokens = 0.0, 0
        for batch in validation_batches(self._store.validation, context, batch_size, most_tokens):
            loss += float(
                self._parallel.evaluate(self.state.parameters, self._parallel.split(batch))
            )
            tokens += int(batch.scored.sum())
        if self.metrics.last.get("step") != self.step:  # The log was deleted, or cut short.
            self.metrics.append({"step": self.step})
        self.metrics.amend({"val_loss": loss / tokens, "val_tokens": tokens})

    def _diverged(self, sign: str) -> UserError:
        return UserError(
            f"Training diverged at step {self.step}: {sign}. Start a new run with lower learning "
            "rates, or with optimizer.warmup_steps."
        )
