"""What a run shows of itself: the metrics log, the progress bar, trackers and the profiler."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import jax

from lm.config.schema import Config
from lm.errors import log
from lm.optimizers import optimizer_of
from lm.planning.flops import flops_per_token
from lm.planning.layout import Layout
from lm.runs.checkpoints import Arrays
from lm.runs.folder import RunFolder
from lm.runs.metrics import MetricsLog
from lm.runtime import hosts
from lm.runtime.devices import peak_flops
from lm.runtime.progress import ProgressBar
from lm.training.logs.layers import LayerLog
from lm.training.logs.trackers import Tracker, open_trackers
from lm.training.step import StepMetrics

PROFILED_STEPS = range(3, 8)  # counted from this start, so that compiling is left out
MUCH_DATA_WAIT = 0.1  # as a share of the time that steps take
DATA_WAIT_SPAN = 30  # seconds over which it is judged, so that no single slow read counts

# Every so many steps, a function of the step and the weights gives more values for the log.
Callback = tuple[int, Callable[[int, Arrays], Mapping[str, Any]]]


class DataWaits:
    """Warns, once, if the devices spend much of their time waiting for batches."""

    def __init__(self) -> None:
        self._seconds = self._waited = 0.0
        self._has_warned = False

    def observe(self, seconds: float, waited: float) -> None:
        self._seconds += seconds
        self._waited += waited
        if self._seconds < DATA_WAIT_SPAN:
            return
        if self._waited > MUCH_DATA_WAIT * self._seconds and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Warning: training waited for data for %.0f s of the last %.0f s. If the tokens "
                "are on a network disk, copy them to a local one. If not, free some CPU cores.",
                self._waited,
                self._seconds,
            )
        self._seconds = self._waited = 0.0


class Monitor:
    """On all hosts but the first, it writes nothing."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        run: RunFolder,
        steps: range,
        callbacks: Sequence[Callback] = (),
    ):
        self._config, self._run, self._steps, self._callbacks = config, run, steps, callbacks
        peak = peak_flops(layout.devices, layout.dtype)
        self._peak_speed = peak / flops_per_token(config) if peak else None
        self.metrics = MetricsLog(run.metrics if hosts.is_first() else None, steps.start - 1)
        self._layers = LayerLog(config, run, steps.start - 1)
        self._seconds: deque[float] = deque(maxlen=50)
        self._clock = time.perf_counter()
        self._data_waits = DataWaits()
        self._trackers: list[Tracker] = []
        self._profiler = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack, hosts.together():
            stack.callback(self.metrics.close)
            stack.callback(self._layers.close)
            if hosts.is_first() and self._steps:
                self._trackers = open_trackers(self._config, self._run, self._steps.start, stack)
            stack.enter_context(self._profiler)
            self._bar = stack.enter_context(ProgressBar())
            self._bar.update(0, "compiling")
            self._open = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.__exit__(*error)

    def restart_clock(self) -> None:
        """After a pause that is not the next step's own time."""
        self._clock = time.perf_counter()

    def record(self, row: Mapping[str, Any]) -> None:
        self.metrics.record(row)
        self._track(row)

    def _track(self, row: Mapping[str, Any]) -> None:
        for tracker in list(self._trackers):
            try:
                tracker(row["step"], {name: v for name, v in row.items() if name != "step"})
            except Exception as error:  # A dashboard is not worth a run.
                log.warning("Warning: a tracker failed, and is now off (%r).", error)
                self._trackers.remove(tracker)

    def record_step(self, step: int, metrics: StepMetrics, data_wait: float) -> None:
        *numbers, sizes = metrics
        loss, bits_per_byte, gradient_norm, scale, applied, of_layers = jax.tree.map(float, numbers)
        self._seconds.append(time.perf_counter() - self._clock)
        self._clock += self._seconds[-1]
        tokens, optimizer = self._config.tokens_per_step, optimizer_of(self._config.optimizer)
        row: dict[str, Any] = {
            "step": step,
            "loss": loss,
            "bits_per_byte": bits_per_byte,
            "tokens_per_second": round(tokens / self._seconds[-1], 1),
            "data_wait_seconds": round(data_wait, 4),
            "gradient_norm": gradient_norm,
        }
        row |= {name: scale * peak for name, peak in optimizer.peak_rates().items()}
        layer = self._config.model.feed_forward
        row |= {f"{layer}/{name}": value for name, value in of_layers.items()}
        if self._peak_speed:
            mfu = row["tokens_per_second"] / self._peak_speed
            row["utilisation"] = round(mfu, 4)
        if not applied:
            row["skipped"] = True
        self.metrics.record(row)
        self._track(row | self._layers.record(step, loss, sizes))
        self._data_waits.observe(self._seconds[-1], data_wait)
        self._show(step, loss)
        if self._config.log.profile and hosts.is_first():
            self._profile(step - self._steps.start + 1)

    def callback_is_due(self, step: int) -> bool:
        return any(step % every == 0 for every, _ in self._callbacks)

    def run_callbacks(self, step: int, parameters: Arrays) -> None:
        for every, callback in self._callbacks:
            if step % every == 0 and hosts.is_first():
                try:
                    values = callback(step, parameters)
                except Exception as error:  # A sample or a score is not worth a run either.
                    log.warning(
                        "Warning: the samples or tasks of step %d failed (%s).", step, error
                    )
                else:
                    self.record({"step": step, **values})

    def _show(self, step: int, loss: float) -> None:
        seconds, last = statistics.median(self._seconds), self._steps[-1]
        speed = self._config.tokens_per_step / seconds
        text = f"step {step}/{last}, loss {loss:.3f}, {speed:,.0f} tokens/s"
        if self._peak_speed:
            text += f" ({speed / self._peak_speed:.0%} MFU)"
        self._bar.update(step / last, text, seconds * (last - step))

    def _profile(self, done: int) -> None:
        first = min(PROFILED_STEPS.start, max(2, len(self._steps) - 1))
        if done + 1 == first:
            log.info("Recording a profiler trace in %s.", self._run.path / "profile")
            self._profiler.enter_context(jax.profiler.trace(self._run.path / "profile"))
        elif done + 1 == PROFILED_STEPS.stop:
            self._profiler.close()
