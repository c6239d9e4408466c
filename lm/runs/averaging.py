"""The mean of a run's last checkpoints, as in the 2017 paper. It evens out the steps' noise."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from lm.errors import UserError, log, some
from lm.model import lora
from lm.runs.checkpoints import Arrays
from lm.runs.checkpoints.manifest import UnusableCheckpoint
from lm.runs.folder import RunFolder


def steps_to_average(run: RunFolder, step: int | None, count: int) -> tuple[int, ...]:
    """Those that end at `step`, or by default at the checkpoint that the run stands for."""
    checkpoints = run.checkpoints()
    last, _ = run.read_checkpoint(step, checkpoints.manifest_if_kept)
    steps = [last]
    for earlier in reversed([each for each in checkpoints.listed() if each < last]):
        if len(steps) == count:
            break
        try:
            checkpoints.manifest_if_kept(earlier)
            steps.insert(0, earlier)
        except UnusableCheckpoint as error:
            log.warning("%s Passing over it.", error)
    if len(steps) < count:
        raise _too_few(run, steps, count, is_named=step is not None)

    log.info("Averaging the checkpoints of steps %s.", ", ".join(map(str, steps)))
    gap = max((later - earlier for earlier, later in pairwise(steps)), default=0)
    if gap > (every := run.config().checkpoint.every):
        log.warning(
            "Warning: two of them are %d steps apart, though the run saves every %d. A much "
            "earlier checkpoint, such as one that was kept as the best, can spoil the average.",
            gap,
            every,
        )
    return tuple(steps)


def _too_few(run: RunFolder, steps: list[int], count: int, is_named: bool) -> UserError:
    end = f"step {steps[-1]}"
    keep: int | str = count
    if steps[-1] < max(run.steps()):  # No count of the newest is sure to reach back from there.
        keep = "all"
        end += "" if is_named else ", its best"
    branch = " A branch has none from before it began." if run.record().parent else ""
    return UserError(
        f"--average {count} needs that many checkpoints, and {run.path} has "
        f"{some(len(steps), 'checkpoint')} up to {end}.{branch} Average fewer, or train with "
        f"checkpoint.keep={keep} and a checkpoint.every that saves so many."
    )


def load_average(run: RunFolder, steps: Iterable[int]) -> dict[str, np.ndarray]:
    """Memory holds the mean and one checkpoint. The oldest is read first, as it is pruned first.

    The mean of LoRA's products A B is not the product of their means. So the adapters are put side
    by side, as one of a higher rank whose product is that mean.
    """
    means: dict[str, np.ndarray] = {}
    adapters = defaultdict(list)
    for count, step in enumerate(steps, start=1):
        for name, array in _load(run, step).items():
            if name.endswith((lora.A, lora.B)):
                adapters[name].append(array)
            elif count == 1:
                means[name] = array
            else:  # Unlike a sum, this leaves a weight that never moved exactly as it is.
                means[name] = means[name] + (array - means[name]) / count
    for name, parts in adapters.items():
        means[name] = np.hstack(parts) if name.endswith(lora.A) else np.vstack(parts) / len(parts)
    return means


def _load(run: RunFolder, step: int) -> Arrays:
    try:
        return run.load_parameters(step)[1]
    except UnusableCheckpoint as error:
        if step in run.checkpoints().listed():
            raise UserError(f"{error} Move it away, to average the others.") from None
        raise UserError(
            f"{run.checkpoint(step)} was pruned before it could be averaged, since its run is "
            "still training. Try again."
        ) from None
