"""How many checkpoints a run holds at once, and whether its disk has room for them."""

import math
import shutil
from itertools import combinations
from pathlib import Path

from lm.config.schema import Config
from lm.errors import UserError
from lm.planning.memory import checkpoint_bytes
from lm.runs.folder import RunFolder


def checkpoints_at_once(config: Config, step: int = 0, already_saved: int = 0) -> int:
    """The newest few, the best, and one more, since a new one is whole before an old one goes.

    It is fewer if the run will not write so many. Saves by the clock cannot be foreseen.
    """
    checkpoint, train, log = config.checkpoint, config.train, config.log
    evals = train.eval_every if checkpoint.keep_best else 0  # Each may be the best so far.
    periods = {checkpoint.every, evals, log.sample_every, log.tasks_every if log.tasks else 0}
    written = _multiples_between(step, train.steps, periods - {0}) + 1  # and the last step
    if step > 0 and not already_saved:  # A branch saves the step that it begins at.
        written += 1
    if checkpoint.keep == "all":
        return already_saved + written
    best = 1 if 0 < evals < train.steps else 0
    return min(already_saved + written, checkpoint.keep + best + 1)


def _multiples_between(first: int, last: int, periods: set[int]) -> int:
    """Of any of the periods, with neither end, counted by inclusion and exclusion."""
    count = 0
    for size in range(1, len(periods) + 1):
        sign = 1 if size % 2 else -1
        for some_periods in combinations(periods, size):
            every = math.lcm(*some_periods)
            count += sign * (max(first, last - 1) // every - first // every)
    return count


def free_bytes(folder: Path) -> int:
    """On the disk where it is, or will be."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free


def check_disk(config: Config, run: RunFolder, step: int) -> None:
    already_saved = sum(map(run.checkpoints().can_prune, run.steps()))
    count = max(1, checkpoints_at_once(config, step, already_saved) - already_saved)
    needed, folder = count * checkpoint_bytes(config), run.checkpoints().path
    if (free := free_bytes(folder)) < needed:
        raise UserError(
            f"Checkpoints need {needed:,} bytes in {folder}, and {free:,} are free. Make room, "
            "lower checkpoint.keep, or choose another --out."
        )
