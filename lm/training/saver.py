"""Writing checkpoints in the background, one after another, while training goes on."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from lm import hosts
from lm.errors import UserError
from lm.storage.checkpoints import Arrays
from lm.storage.run import Best, RunFolder


def diverged(step: int, sign: str) -> UserError:
    return UserError(
        f"Training diverged at step {step}: {sign}. Start a new run with lower learning rates, or "
        "with optimizer.warmup_steps."
    )


class Saver:
    """Only the first host writes. Leaving the block waits for the writes, even after an error."""

    def __init__(self, run: RunFolder, keep: int):
        self._run, self._keep = run, keep
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.check(wait=True)

    def save(self, step: int, groups: Mapping[str, Arrays]) -> None:
        if hosts.is_first():
            self._pending.append(self._thread.submit(self._write, step, groups))

    def mark_best(self, best: Best) -> None:
        if hosts.is_first():
            self._pending.append(self._thread.submit(self._mark, best))

    def check(self, *, wait: bool = False) -> None:
        """Raises the error of a write that has failed."""
        while self._pending and (wait or self._pending[0].done()):
            self._pending.popleft().result()

    def _write(self, step: int, groups: Mapping[str, Arrays]) -> None:
        if not all(np.isfinite(a).all() for arrays in groups.values() for a in arrays.values()):
            raise diverged(step, "the weights are not finite, so they were not saved")
        self._run.save(step, groups, self._keep)

    def _mark(self, best: Best) -> None:
        if best.step in self._run.steps():  # Its save may have failed.
            self._run.mark_best(best, self._keep)
