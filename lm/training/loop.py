"""The training loop: step, log, save, validate. Every host runs it, and decides alike."""

import math
import signal
import time
from collections import deque
from dataclasses import replace

import numpy as np
from jaxtyping import Array

from lm import hosts
from lm.data.batches import TrainingBatches, read_ahead, validation_batches
from lm.data.store import Store
from lm.devices import true_precision
from lm.errors import log
from lm.storage.checkpoints import Arrays
from lm.storage.run import Best, RunFolder
from lm.training.heap import HeapWatch
from lm.training.monitor import Monitor
from lm.training.parallel import NO_WISHES, Parallel, Wishes
from lm.training.saver import Saver, diverged
from lm.training.signals import deferred_signals
from lm.training.step import StepMetrics

MOST_SKIPS_IN_A_ROW = 10
SHARED_DISK = "The run folder must be on a disk that all hosts share."


class Trainer:
    """Starts from the run's newest intact checkpoint; with none, from `initial` or the seed."""

    def __init__(self, store: Store, run: RunFolder, parallel: Parallel, initial: Arrays | None):
        self.config, self._store, self._run, self.parallel = parallel.config, store, run, parallel
        groups = ["parameters", "optimizer"]
        self.step, saved = run.load_newest(groups) if run.steps() else (0, {})
        best = run.best()
        self.best = best if best and best.step <= self.step else None
        hosts.agree("the checkpoints that they see", [self.step, repr(self.best)], SHARED_DISK)
        if hosts.is_first():
            run.set_aside_after(self.step)
        self.state = parallel.start(saved.get("parameters", initial), saved.get("optimizer"))
        stopped_here = self.best is not None and self.best.stopped_at == self.step
        self.stopped_early = stopped_here and self._is_out_of_patience()
        self._saved_step, self._skips = self.step, 0
        self._unlogged: deque[tuple[int, StepMetrics, Array]] = deque()

    def train(self, batches: TrainingBatches, last_step: int, monitor: Monitor) -> None:
        """Runs to `last_step`, or stops early, and leaves the step reached saved and validated."""
        layout, settings = self.parallel.layout, self.config.train
        self._monitor = monitor
        with true_precision(layout.dtype, layout.platform):
            with deferred_signals() as signals:
                with Saver(self._run, self.config.checkpoint.keep) as self._saver:
                    # A kill may have come just after the save.
                    if 0 < self.step < last_step and not self.stopped_early:
                        self._look()
                    stop_signal = self._run_steps(batches, last_step, signals)
                hosts.wait_for_all()  # No host leaves before the checkpoint is whole.
                if stop_signal:
                    log.warning(
                        "Stopped and saved at step %d. The same command resumes.", self.step
                    )
                    signals.append(signal.Signals(stop_signal))  # for hosts that got none
            if not self.stopped_early and self._lacks_final_validation():
                monitor.record({"step": self.step} | self.validate(settings.final_eval_tokens))

    def validate(self, most_tokens: int) -> dict[str, float]:
        config, parallel, totals = self.config, self.parallel, np.zeros(3)
        for batch in validation_batches(
            self._store.validation,
            config.sequence_length,
            config.train.batch_size,
            most_tokens,
            parallel.rows,
        ):
            sums = parallel.evaluate(self.state.parameters, parallel.split(batch))
            totals += [float(value) for value in sums]
        loss, tokens, text_bytes = totals.tolist()
        return {
            "val_loss": loss / tokens,
            "val_bits_per_byte": loss / text_bytes / math.log(2),
            "val_tokens": int(tokens),
        }

    def _run_steps(
        self, batches: TrainingBatches, last_step: int, signals: list[signal.Signals]
    ) -> int:
        """Returns the number of the signal that stopped it, or 0."""
        parallel, alone = self.parallel, self.parallel.layout.hosts == 1
        steps = range(self.step + 1, 0 if self.stopped_early else last_step + 1)
        prepared = read_ahead(lambda step: parallel.split(batches.at(step, parallel.rows)), steps)
        ahead = int(parallel.layout.platform != "cpu")
        self._last_save, heap = time.monotonic(), HeapWatch(parallel.layout.platform)
        self._monitor.restart_clock()
        for self.step, batch in zip(steps, prepared, strict=True):
            wishes = NO_WISHES if alone else self._wishes(signals)
            self.state, metrics, agreed = parallel.train(self.state, batch, self.step, wishes)
            self._unlogged.append((self.step, metrics, agreed))
            self._saver.check()

            # Reading a loss waits for its step, so the next is queued first. Not on a CPU: it would
            # need a second workspace, and a long queue deadlocks its collectives.
            heard = self._log(leave=ahead)
            heap.check()
            heard = self._wishes(signals) if alone else heard
            saving = self.step == last_step or self.step % self.config.checkpoint.every == 0
            saving = saving or self._monitor.is_due(self.step)  # before samples and tasks
            if not (saving or heard.any() or self._validates()):
                continue
            stop_signal, is_time = np.maximum(heard, self._log(leave=0)).tolist()
            if saving or stop_signal or is_time:
                self._save(is_last=self.step == last_step or stop_signal > 0)
            if not stop_signal:
                self._look()
            if stop_signal or self.stopped_early:
                return int(stop_signal)
            self._monitor.restart_clock()
        return 0

    def _wishes(self, signals: list[signal.Signals]) -> Wishes:
        seconds = 60 * self.config.checkpoint.minutes
        is_time = hosts.is_first() and 0 < seconds <= time.monotonic() - self._last_save
        if is_time:
            self._last_save = time.monotonic()
        return np.array([signals[0] if signals else 0, is_time], np.int32)

    def _log(self, leave: int) -> Wishes:
        """Logs all finished steps but the last few, and returns what hosts wished in them."""
        heard = NO_WISHES
        while len(self._unlogged) > leave:
            step, metrics, agreed = self._unlogged.popleft()
            heard = np.maximum(heard, np.asarray(agreed))
            self._monitor.record_step(step, metrics)
            self._skips = 0 if metrics.applied else self._skips + 1
            if self._skips:
                log.warning("Step %d had a non-finite loss or gradient, and was skipped.", step)
            if self._skips >= MOST_SKIPS_IN_A_ROW:
                raise diverged(step, f"{self._skips} steps in a row had non-finite gradients")
        return heard

    def _save(self, *, is_last: bool = False) -> None:
        if self._saved_step != self.step:
            self._saver.check(wait=True)  # so that the host holds one copy of the state at most
            self._monitor.sync()
            self._saver.save(self.step, self.parallel.fetch(self.state, copy=not is_last))
            self._saved_step, self._last_save = self.step, time.monotonic()

    def _validates(self) -> bool:
        every = self.config.train.eval_every
        return every > 0 and self.step % every == 0

    def _look(self) -> None:
        """The validation, samples and tasks that are due at this step."""
        try:
            if self._validates():
                scores = self.validate(self.config.train.eval_tokens)
                self._monitor.record({"step": self.step} | scores)
                self._track_best(scores["val_loss"])
            if self._monitor.is_due(self.step):
                weights = self.parallel.fetch(self.state, optimizer=False)["parameters"]
                self._monitor.inspect(self.step, weights)
        except Exception:
            if self.parallel.layout.hosts == 1:  # Other hosts would not join in a save.
                self._save()
            raise

    def _track_best(self, val_loss: float) -> None:
        best = self.best
        if not self.config.checkpoint.keep_best:
            return
        if val_loss < (best.val_loss if best else math.inf):
            self.best = Best(self.step, val_loss)
        elif best and self._is_out_of_patience():
            self.best, self.stopped_early = replace(best, stopped_at=self.step), True
        else:
            return
        self._save()
        self._saver.mark_best(self.best)

    def _is_out_of_patience(self) -> bool:
        allowed = self.config.train.patience * self.config.train.eval_every
        return self.best is not None and 0 < allowed <= self.step - self.best.step

    def _lacks_final_validation(self) -> bool:
        wanted = min(self.config.train.final_eval_tokens, len(self._store.validation) - 1)
        row = self._monitor.last
        done = row.get("step") == self.step and row.get("val_tokens", 0) >= wanted
        return not hosts.gather([done]).all()
