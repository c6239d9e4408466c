"""The lowest validation loss so far, and stopping when a lower one is long in coming."""

import math

from lm.config.schema import Config
from lm.runs.record import Best


class EarlyStopping:
    def __init__(self, config: Config, best: Best | None, step: int):
        self.best = best if best and best.step <= step else None
        self._keeps_best = config.checkpoint.keep_best
        self._patience = config.train.patience * config.train.eval_every  # in steps
        self.stopped = bool(self.best and self.best.stopped_at == step and self._has_waited(step))

    def update(self, step: int, val_loss: float) -> Best | None:
        """What the run should now record as its best, if that has changed."""
        if not self._keeps_best:
            return None
        if val_loss < (self.best.val_loss if self.best else math.inf):
            self.best = Best(step=step, val_loss=val_loss)
        elif self.best and self._has_waited(step):
            self.best, self.stopped = self.best.model_copy(update={"stopped_at": step}), True
        else:
            return None
        return self.best

    def _has_waited(self, step: int) -> bool:
        return self.best is not None and 0 < self._patience <= step - self.best.step
