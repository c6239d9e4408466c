"""Telling a run that has diverged from one that had a spike, and which weights were still good.

The verdict depends on the logged training losses alone. So all hosts reach it at the same step,
and a resumed run reaches it again. Overfitting raises only the validation loss.
"""

import json
import math
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Self

from lm.config.schema import Config
from lm.errors import UserError
from lm.objectives import objective_of
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics
from lm.runs.outcome import RunOutcome
from lm.runtime import hosts

MARGIN = 1.0  # nats
RELAPSE = 3.0  # nats, by which the smoothed loss may rise from its lowest
MAX_SKIPS_IN_A_ROW = 10
# A spike may last for a tenth of the run, within these bounds.
LEAST_PATIENCE, MOST_PATIENCE = 20, 500
PATIENCE_AT_THE_END = 5  # No steps are left in which a spike could pass.
SMOOTHING = 0.1


class Diverged(UserError):
    """All hosts see it at the same step."""

    def __init__(self, step: int, sign: str):
        super().__init__(f"Training diverged at step {step}: {sign}.")
        self.step, self.sign = step, sign


@dataclass
class Divergence:
    """A step is bad if its loss is well above both the first step's and a blind guess's.

    So is one at which the smoothed loss is far above what the run had reached.
    """

    blind_loss: float
    patience: int
    last_step: int
    last_good: int  # the last checkpoint whose weights had a loss near the lowest
    ceiling: float | None = None
    bad_steps: int = 0  # Each good step takes one away.
    skips: int = 0
    loss: float | None = None
    smoothed: float = 0.0
    lowest: float = math.inf  # of the smoothed losses
    reached: float = math.inf  # the same, with an allowance for the luck of the first batches
    observed: int = 0

    @classmethod
    def start(cls, config: Config, step: int) -> Self:
        steps = config.train.steps
        patience = min(max(steps // 10, LEAST_PATIENCE), MOST_PATIENCE)
        return cls(objective_of(config).blind_loss, patience, steps, step)

    @classmethod
    def resumed(cls, config: Config, run: RunFolder, first_step: int, step: int) -> Self:
        """As it was after `step`. All hosts must call it, and the first reads the metrics."""
        found = cls.start(config, first_step)
        with hosts.together():
            saved = set(run.steps())
            for row in read_metrics(run.metrics, quiet=True) if hosts.is_first() else ():
                if row["step"] <= step and "loss" in row:
                    found.observe(row["step"], None if row.get("skipped") else row["loss"], saved)
        if found.ceiling is None and not found.skips:  # Its metrics are lost.
            found.last_good = step
        return cls(**json.loads(hosts.first_message(json.dumps(asdict(found))) or ""))

    @property
    def is_calm(self) -> bool:
        return not (self.bad_steps or self.skips) and self.smoothed <= self.lowest + MARGIN

    @property
    def _is_bad(self) -> bool:
        loss = self.loss or 0
        return loss > (self.ceiling or 0) or min(loss, self.smoothed) > self.reached + RELAPSE

    def observe(self, step: int, loss: float | None, saved: Container[int]) -> None:
        """`loss` is None for a step that was skipped. `saved` has the checkpoints' steps."""
        if loss is None:
            self.skips += 1
            return
        if self.ceiling is None:
            self.ceiling, self.smoothed = max(loss, self.blind_loss) + MARGIN, loss
        self.loss, self.skips = loss, 0
        self.smoothed += SMOOTHING * (loss - self.smoothed)
        self.lowest = min(self.lowest, self.smoothed)
        self.observed += 1
        luck = RELAPSE * (1 - SMOOTHING) ** self.observed
        self.reached = min(self.reached, self.smoothed + luck)
        if self._is_bad:
            self.bad_steps = min(self.bad_steps + 1, self.patience)
            return
        self.bad_steps = max(self.bad_steps - 1, 0)
        if not self.bad_steps and loss <= self.lowest + MARGIN and step - 1 in saved:
            self.last_good = step - 1  # A step's loss is that of the weights before it.

    def check(self, step: int) -> None:
        if self.skips >= MAX_SKIPS_IN_A_ROW:
            raise Diverged(step, f"{self.skips} steps in a row had non-finite gradients")
        patience = PATIENCE_AT_THE_END if step == self.last_step else self.patience
        if self.bad_steps >= patience and self._is_bad:
            raise Diverged(
                step,
                f"the loss is {self.loss:.3g}, and has been far too high for {self.bad_steps} "
                f"steps or more. It had reached {self.lowest:.3g}, and a blind guess gets "
                f"{self.blind_loss:.3g}",
            )


@contextmanager
def explained(run: RunFolder, divergence: Divergence) -> Iterator[None]:
    """Records it in the run, and adds the way on, once the last save has ended."""
    try:
        yield
    except Diverged as error:
        if hosts.is_first():
            run.mark_ended(RunOutcome(step=error.step, diverged=error.sign))
        if good := [step for step in run.steps() if step <= divergence.last_good]:
            advice = (
                f"The last good checkpoint is {run.checkpoint(good[-1])}. Give that to --branch "
                "with lower learning rates, or start a new run with optimizer.warmup_steps."
            )
        else:
            advice = (
                "No checkpoint is from before that. Start a new run with lower learning rates, or "
                "with optimizer.warmup_steps."
            )
        tracing = "With log.layers=true, `lm report` shows in which layer the trouble starts."
        error.args = (f"{error} {advice} {tracing}",)
        raise
