"""A run in progress: its state, and all that the loop does with it between steps."""

import math
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import jax

from lm.data.batches import Batch, Batches
from lm.data.read_ahead import ReadAhead
from lm.errors import UserError, log, some
from lm.planning.flops import flops_per_token
from lm.planning.layout import Layout
from lm.runs.checkpoints.manifest import UnusableCheckpoint
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics
from lm.runs.outcome import BLOCKS
from lm.runtime import hosts
from lm.runtime.allocator import HeapTrimmer
from lm.runtime.devices import true_precision
from lm.runtime.signals import deferred_signals
from lm.training.compilation.lowering import compile_to_fit
from lm.training.control.divergence import Divergence, explained
from lm.training.control.early_stopping import EarlyStopping
from lm.training.control.flags import Control
from lm.training.control.mirroring import Mirroring
from lm.training.control.saver import Saver
from lm.training.control.validation import BlockTotals, Validation
from lm.training.logs.monitor import Callback, Monitor
from lm.training.parallel.base import Parallel, ParallelStep, StepFunction
from lm.training.setup.start import StartingPoint
from lm.training.state import TrainState
from lm.training.step import StepMetrics, eval_step


class Trainer:
    def __init__(
        self,
        run: RunFolder,
        parallel: Parallel,
        start: StartingPoint,
        training: Batches,
        validation: Validation,
        *,
        last_step: int,
        record_start: Callable[[int, Layout], None],
        mirroring: Mirroring,
    ):
        self._mirroring = mirroring
        self.run, self.parallel, self.config = run, parallel, parallel.config
        self._training, self.validation = training, validation
        self._record_start, self._first_step = record_start, start.first_step
        self.step, self.state = start.step, parallel.state_of(start.groups)
        start.groups.clear()  # Only the state may keep them, since each step replaces it.
        self.early_stopping = EarlyStopping(self.config, start.best, self.step)
        if self.early_stopping.stopped:
            last_step = self.step
        self.steps = range(self.step + 1, last_step + 1)  # that are left
        self.callbacks: Sequence[Callback] = ()
        self._initial_loss = math.inf  # of the model that is fine-tuned
        self._saved_step = 0 if start.is_new else self.step
        self._unlogged: deque[tuple[int, StepMetrics, float]] = deque()
        self._block_totals: BlockTotals | None = None  # of the latest validation, if it had blocks
        self._data_wait = 0.0  # the seconds that the latest batch kept the devices idle

    def compile(self, function: StepFunction) -> ParallelStep:
        """The micro-batches shrink if the compiler finds that the step does not fit in memory."""
        step = self.parallel.step(function)
        if self.steps:
            step = compile_to_fit(step, self.state)
            self._record_start(self.step, step.parallel.layout)
        self.parallel, self._eval_step = step.parallel, step.parallel.evaluation(eval_step)
        return step

    @contextmanager
    def running(self) -> Iterator[Control]:
        config, layout = self.config, self.parallel.layout
        with hosts.together():
            self.monitor = Monitor(config, layout, self.run, self.steps, self.callbacks)
        self._divergence = Divergence.resumed(config, self.run, self._first_step, self.step)
        with (
            self._mirroring.uploading(self.run),
            true_precision(layout.dtype, layout.platform),
            explained(self.run, self._divergence),
        ):
            self._announce()
            with self.monitor:
                with deferred_signals() as signals:
                    self._control = Control(layout, config.checkpoint.minutes, signals)
                    best, sync = self.early_stopping.best, self.monitor.metrics.sync
                    changed = self._mirroring.note_change
                    with Saver(self.run, config.checkpoint, best, sync, changed) as self._saver:
                        with self.paused():
                            self._begin()
                        yield self._control
                        self._end()
                    if number := self._control.stop_signal:
                        self._mirroring.wait()
                        stopped = "Stopped and saved at step %d. The same command resumes."
                        log.warning(stopped, self.step)
                        signals.append(signal.Signals(number))  # for hosts that got none
                self._validate_at_the_end()

    def batches(self) -> Iterator[tuple[int, Batch]]:
        split, rows = self.parallel.split, self.parallel.rows

        def read(step: int) -> Batch | UserError:
            try:
                return split(self._training.for_step(step, rows))
            except UserError as error:
                return error

        steps = () if self.early_stopping.stopped else self.steps
        with ReadAhead(map(read, steps)) as ahead:
            for step in steps:
                batch = self._wait_for_batch(ahead)
                if isinstance(batch, UserError):
                    if self.parallel.layout.hosts == 1:
                        with self.paused():
                            self.save()
                    with self._defer_error():
                        raise batch
                    yield step, split(self._training.for_step(step, []))
                else:
                    yield step, batch

    def advance(self, step: int, state: TrainState, metrics: StepMetrics) -> None:
        self.step, self.state = step, state
        self._unlogged.append((step, metrics, self._data_wait))
        with self._defer_error():
            self._saver.check()
            self._mirroring.check()
        self._log(leave=self.parallel.layout.steps_ahead)
        self._heap.check()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """All steps are logged first, and the time in here counts for none of them."""
        self._log(leave=0)
        yield
        self.monitor.restart_clock()

    def save_is_due(self) -> bool:
        is_regular = self.step == self.steps[-1] or self.step % self.config.checkpoint.every == 0
        return is_regular or self.monitor.callback_is_due(self.step)

    def eval_is_due(self) -> bool:
        every = self.config.train.eval_every
        return every > 0 and self.step % every == 0

    def save(self) -> None:
        if self._saved_step != self.step:
            self._control.raise_errors()
            self._saver.save(self.step, self.parallel.saved_groups(self.state))
            self._saved_step = self.step
            self._control.restart_timer()

    def run_evals(self) -> None:
        """The validation, samples and tasks that are due at this step."""
        try:
            if self.eval_is_due():
                scores = self._validate_during_the_run()
                with hosts.together():
                    self.monitor.record({"step": self.step} | scores)
                if best := self.early_stopping.update(self.step, scores["val_loss"]):
                    self.save()
                    self._saver.mark_best(best)
            if self.monitor.callback_is_due(self.step):
                weights = self.parallel.fetch(self.state, optimizer=False)["parameters"]
                with hosts.together():
                    self.monitor.run_callbacks(self.step, weights)
        except Exception:
            if self.parallel.layout.hosts == 1:  # Other hosts would not join in a save.
                self.save()
            raise

    def validate(self, max_tokens: int, in_blocks: bool = False) -> dict[str, float]:
        evaluate = partial(self._eval_step, self.state.parameters | self.state.frozen)
        blocks = BLOCKS if in_blocks else 1
        totals = self.validation.run(self.parallel, evaluate, max_tokens, blocks)
        self._block_totals = totals if in_blocks else None
        return self.validation.scores(totals)

    def outcome(self) -> tuple[float, int | None]:
        """The validation loss of the step that the run stands for, and if it is the best, that."""
        best, row = self.early_stopping.best, self.monitor.metrics.last
        if best and best.val_loss > self._initial_loss:
            log.warning("Warning: no step beat the model that it started from. Try lower rates.")
        elif not self.early_stopping.stopped and self._ends_worse():
            log.warning("Warning: the model ends worse than it started. Try lower rates.")
        if best and self.early_stopping.stopped:
            rows = read_metrics(self.run.metrics) if hosts.is_first() else []
            self.validation.log_asides(next((r for r in rows if r["step"] == best.step), {}))
            return best.val_loss, best.step
        self.validation.log_asides(row)
        unit = self.parallel.context.objective.unit
        log.info(
            "Validation scored %s of %s.",
            f"{row['val_tokens']:,}",
            some(self.validation.tokens, unit),
        )
        return math.nan if row["val_loss"] is None else row["val_loss"], None

    def _ends_worse(self) -> bool:
        """Only losses on the same tokens compare."""
        loss, train = self.monitor.metrics.last["val_loss"], self.config.train
        is_same_sample = min(train.eval_tokens, self.validation.tokens) == self._final_tokens
        is_finished = self.step == train.steps
        return is_finished and is_same_sample and loss is not None and loss > self._initial_loss

    def _wait_for_batch(self, ahead: ReadAhead[Batch | UserError]) -> Batch | UserError:
        if not ahead.is_ready:  # No time is lost while the devices still have a step to finish.
            jax.block_until_ready([metrics for _, metrics, _ in self._unlogged])
        start = time.perf_counter()
        batch = next(ahead)
        self._data_wait = time.perf_counter() - start
        return batch

    def _begin(self) -> None:
        self._saver.mark_good(self._divergence.last_good)
        if self._saved_step != self.step:  # A branch's parent may prune the step that it left.
            self.save()
            self._saver.wait()
        elif self.step > self._first_step and (self.steps or self._was_killed_at_its_end()):
            self.run_evals()  # A kill may have followed the save.
        self._heap = HeapTrimmer(self.parallel.layout.platform)

    def _was_killed_at_its_end(self) -> bool:
        has_outcome = hosts.gather(self.run.outcome_file.exists()).any()
        return self.step == self.config.train.steps and not has_outcome

    def _end(self) -> None:
        self._divergence.check(self.step)  # A run that has no steps left gets its verdict too.
        if self._divergence.is_calm:  # No step is left to vouch for the last.
            self._saver.mark_good(self.step)

    @contextmanager
    def _defer_error(self) -> Iterator[None]:
        """Other hosts are in their next step by now, so an error here rides through that one."""
        try:
            yield
        except (UserError, OSError) as error:
            if self.parallel.layout.hosts == 1:
                raise
            self._control.error = self._control.error or error

    def _announce(self) -> None:
        path = self.run.path
        if self.early_stopping.stopped:
            log.info("%s has stopped early. To go on, raise train.patience, or set it to 0.", path)
        elif self._saved_step != self.step:
            log.info("Branching into %s, at step %d.", path, self.step)
        elif self.step:
            verb = "Resuming" if self.steps else "Nothing is left to train in"
            log.info("%s %s, at step %d.", verb, path, self.step)
        elif self.config.train.init and self.parallel.context.objective.can_score_its_start:
            scores = self.validate(self.config.train.eval_tokens)
            self._initial_loss = scores["val_loss"]
            log.info("Before fine-tuning, the validation loss is %.4f.", self._initial_loss)
            self.validation.log_asides(scores)

    def _log(self, leave: int) -> None:
        while len(self._unlogged) > leave:
            step, metrics, data_wait = self._unlogged.popleft()
            with self._defer_error():
                self.monitor.record_step(step, metrics, data_wait)
            if not metrics.applied:
                log.warning("Step %d had a non-finite loss or gradient, and was skipped.", step)
            loss = float(metrics.loss) if metrics.applied else None
            self._divergence.observe(step, loss, [self._saved_step])
            self._divergence.check(step)
            self._saver.mark_good(self._divergence.last_good)

    def _validate_during_the_run(self) -> dict[str, float]:
        train = self.config.train
        is_the_last = self.step == train.steps and train.eval_tokens >= self._final_tokens
        return self.validate(train.eval_tokens, in_blocks=is_the_last)

    @property
    def _final_tokens(self) -> int:
        return min(self.config.train.final_eval_tokens, self.validation.tokens)

    def _validate_at_the_end(self) -> None:
        """A finished run keeps its loss on each block, so that it can be compared with others."""
        with hosts.together():
            kept = self.run.outcome() if hosts.is_first() else None
        has_outcome = hosts.gather(kept is not None and kept.is_final(self.config.train)).any()
        if self.early_stopping.stopped:
            if not has_outcome:
                self._keep_outcome_of_best_step()
            return
        row, is_finished = self.monitor.metrics.last, self.step == self.config.train.steps
        is_logged = (
            row.get("step") == self.step
            and row.get("val_tokens", 0) >= self._final_tokens
            and "val_loss" in row
        )
        if hosts.gather(is_logged).all() and (has_outcome or not is_finished):
            return
        if self._block_totals is None:
            scores = self.validate(self.config.train.final_eval_tokens, in_blocks=is_finished)
            self.monitor.record({"step": self.step} | scores)
        if is_finished:
            self._keep_outcome(self.step)

    def _keep_outcome_of_best_step(self) -> None:
        """A run that stopped early stands for that step, whose weights replace the last ones."""
        best, parallel = self.early_stopping.best, self.parallel
        assert best is not None
        try:
            saved = self.run.checkpoints().load(best.step, ["parameters"], parallel.saved_placement)
        except UnusableCheckpoint as error:
            log.warning("Warning: the best step cannot be scored for `lm compare`. %s", error)
            return
        groups = parallel.groups_of(self.state)
        parameters = {**groups["parameters"], **saved["parameters"]}
        self.state = parallel.state_of({**groups, "parameters": parameters})
        self.validate(self._final_tokens, in_blocks=True)
        self._keep_outcome(best.step)

    def _keep_outcome(self, step: int) -> None:
        """It comes last, since a sweep takes it to mean that the run needs nothing more."""
        totals = self._block_totals
        assert totals is not None
        with hosts.together():
            if hosts.is_first():
                tokens = self.run.record().tokens_by(step, self.config.tokens_per_step)
                flops = tokens * flops_per_token(self.config)
                allowed = self.config.train.final_eval_tokens
                self.run.mark_ended(self.validation.outcome(step, flops, totals, allowed))
