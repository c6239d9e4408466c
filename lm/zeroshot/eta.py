"""The time left in an evaluation, across models and tasks of unlike cost."""

from time import monotonic

from lm.errors import log
from lm.runtime.progress import ProgressBar, duration

SECONDS_BEFORE_ADVICE = 45  # Compiling makes any earlier estimate too long.
LONG_JOB_SECONDS = 3600
SHORT_JOB_SECONDS = 900
_BURST_SECONDS = 0.02


class EtaEstimator:
    def __init__(self, bar: ProgressBar, total_cost: float, max_rows: int):
        self.reused = 0
        self._bar, self._total, self._max_rows = bar, total_cost, max_rows
        self._label, self._cost_per_row = "", 0.0
        self._done = self._computed = self._seconds = 0.0
        self._last, self._advised = monotonic(), False
        self._left: float | None = None

    def begin(self, label: str, cost_per_row: float) -> None:
        self._label, self._cost_per_row, self._last = label, cost_per_row, monotonic()
        self._show()

    def advance(self, rows: float, reused: bool) -> None:
        now, cost = monotonic(), rows * self._cost_per_row
        # A batch's answers come in a burst, so the speed is known only when the next one starts.
        if now - self._last > _BURST_SECONDS and self._computed:
            self._left = max(0.0, self._total - self._done) * self._seconds / self._computed
            self._advise(self._left)
        self._done += cost
        self.reused += reused
        if not reused:  # Answers from disk say nothing of the speed.
            self._computed += cost
            self._seconds += now - self._last
        self._last = now
        self._show()

    def _show(self) -> None:
        self._bar.update(min(1.0, self._done / (self._total or 1)), self._label, self._left)

    def _advise(self, left: float) -> None:
        if left > LONG_JOB_SECONDS and self._seconds > SECONDS_BEFORE_ADVICE and not self._advised:
            self._advised = True
            rows = max(10, int(round(self._max_rows * SHORT_JOB_SECONDS / left, -1)))
            log.warning(
                "This will take about %s more. For a first look, --limit %d scores a random "
                "subset. You can stop at any time: finished examples are kept.",
                duration(left),
                rows,
            )
