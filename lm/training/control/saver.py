"""Writing checkpoints in the background, one after another, while training goes on."""

import math
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from lm.config.running import CheckpointConfig
from lm.errors import UserError
from lm.runs import kept
from lm.runs.checkpoints.save import Groups, Save
from lm.runs.folder import RunFolder
from lm.runs.placement import copy_shards
from lm.runs.record import Best
from lm.runtime import hosts
from lm.training.control.divergence import Diverged

POLL_SECONDS = 0.02
# A CPU has one memory. A larger state is written from where it is, while training waits.
LARGEST_COPY_BYTES = 256 << 20


class Saver:
    """All hosts call each method together. Leaving the block waits for the writes."""

    def __init__(
        self,
        run: RunFolder,
        settings: CheckpointConfig,
        best: Best | None,
        before_commit: Callable[[], None],
        after_change: Callable[[int | None], None] = lambda _: None,
    ):
        """`after_change` hears of each save and pruning, with the last step known to be good."""
        self._after_change = after_change
        self._run, self._keep, self._before_commit = run, settings.keep, before_commit
        self._best = best.step if best else None
        self._is_abandoned = False
        self._good: int | None = None  # the last step whose weights are known to be good
        self._unproven: int | None = None  # the newest save, until its weights are known to be
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: object
    ) -> None:
        # A host that has failed alone must not wait for a save that needs the others.
        if error is None or jax.process_count() == 1 or isinstance(error, Diverged):
            self.wait()
        self._is_abandoned = True  # The run's lock is about to go.
        self._thread.shutdown(wait=False, cancel_futures=True)

    def save(self, step: int, groups: Groups) -> None:
        """Returns once the next step may overwrite the arrays."""
        self.wait()  # so that a host holds one copy of its shards at most
        is_cpu = jax.default_backend() == "cpu"
        arrays = jax.tree.leaves(groups)
        is_finite = _own_shards_are_finite(arrays) if is_cpu else _all_are_finite(arrays)
        checkpoints = self._run.checkpoints()
        is_linked = False
        number = int(hosts.gather(secrets.randbits(31))[0])
        with hosts.together():
            if not is_finite:
                raise Diverged(step, "the weights are not finite, so they were not saved")
            identity = self._run.identity_at(step) if hosts.is_first() else None
            if hosts.is_first():
                is_linked = checkpoints.begin(step, number)
        folder = self._run.checkpoint(step)
        through = checkpoints.link(step, number) if hosts.gather(is_linked)[0] else folder
        in_place = False
        if is_cpu:  # Orbax would read the very arrays that a step updates.
            in_place = sum(array.nbytes for array in arrays) > LARGEST_COPY_BYTES
            groups = groups if in_place else jax.tree.map(copy_shards, groups)
        else:
            _copy_to_host(arrays)
        save = Save(folder, through, groups, identity, self._before_commit)
        self._pending.append(self._thread.submit(self._finish, save, step))
        self._unproven = step
        if in_place:
            self._wait_for(save.written)

    def mark_best(self, best: Best) -> None:
        if hosts.is_first():
            self._pending.append(self._thread.submit(self._mark, best))

    def mark_good(self, step: int) -> None:
        """The newest checkpoint up to this step stays, in case training diverges after it."""
        self._good = step
        if self._unproven is not None and self._unproven <= step and hosts.is_first():
            self._pending.append(self._thread.submit(self._prune_after, self._unproven))
            self._unproven = None

    def check(self) -> None:
        """Raises the error of a write that has failed on this host."""
        while self._pending and self._pending[0].done():
            self._pending[0].result()  # One that failed stays, so that no later wait misses it.
            self._pending.popleft()

    def wait(self) -> None:
        self._wait_for(list(self._pending))
        self.check()

    def _wait_for(self, futures: Sequence[Future[None]]) -> None:
        """Hosts keep asking each other: a save that fails on one would never end on the rest."""
        is_done = False
        with hosts.together():
            while not is_done:
                waiting = wait(futures, POLL_SECONDS, FIRST_EXCEPTION).not_done
                self.check()
                is_done = not hosts.gather(len(waiting)).any()

    def _finish(self, save: Save, step: int) -> None:
        try:
            save.finish()
        except UserError:
            if jax.process_count() == 1:
                self._run.checkpoints().discard(step)
            raise
        if hosts.is_first() and not self._is_abandoned:
            self._run.mark_saved()
            kept.drop_start(self._run)
            self._prune()

    def _mark(self, best: Best) -> None:
        if best.step in self._run.steps() and not self._is_abandoned:  # Its save may have failed.
            self._run.mark_best(best)
            self._best = best.step
            self._prune()

    def _prune_after(self, step: int) -> None:
        if step in self._run.steps() and not self._is_abandoned:
            self._prune()

    def _prune(self) -> None:
        needed = [] if self._best is None else [self._best]
        if (good := self._good) is not None:
            needed += [step for step in self._run.steps() if step <= good][-1:]
        self._run.checkpoints().prune(None if self._keep == "all" else self._keep, needed)
        self._after_change(good)


def _copy_to_host(arrays: Sequence[Array]) -> None:
    """One array at a time. JAX keeps each copy with its shard, where Orbax then finds it.

    A copy from a GPU passes through pinned memory, which XLA never gives back, and Orbax would
    start them all at once. It is left to Orbax to divide what several hosts hold.
    """
    for array in arrays:
        shard_size = math.prod(array.sharding.shard_shape(array.shape))
        has_replicas = shard_size * array.sharding.num_devices > array.size
        if array.is_fully_addressable or not has_replicas:
            jax.device_get([s.data for s in array.addressable_shards if s.replica_id == 0])


def _own_shards_are_finite(arrays: Sequence[Array]) -> bool:
    """NumPy reads a CPU's arrays where they are, with nothing to compile."""
    shards = (shard for array in arrays for shard in array.addressable_shards)
    return all(np.isfinite(np.asarray(s.data)).all() for s in shards if s.replica_id == 0)


def _all_are_finite(arrays: Sequence[Array]) -> bool:
    """One small program a shape, since one for all arrays would take seconds to compile."""
    return all(jax.device_get([_is_finite(array) for array in arrays]))


@jax.jit
def _is_finite(array: Array) -> Bool[Array, ""]:
    return jnp.isfinite(array).all()
