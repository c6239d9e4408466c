"""`python -m bench.core_coverage`: how often CORE's intervals hold the truth, by simulation."""

import numpy as np
from jaxtyping import Bool

from bench.contest import table
from lm.evaluation.core.aggregate import CoreMean
from lm.evaluation.core.suite import CORE_TASKS

TRIALS = 2000
GAIN = 0.02  # of the second model's skill over the first's
REDRAWN = 0.2  # the share of rows whose difficulty is another for the second model


def core_coverage(rows: int, skill: float, trials: int) -> tuple[float, float]:
    """Of a score and of a paired difference. A model's true CORE is 100 times its `skill`."""
    random = np.random.default_rng(0)
    chances = tuple(task.chance for task in CORE_TASKS.values())
    guessing = np.array(chances)[:, None] / 100
    _, files = np.unique([task.file.path for task in CORE_TASKS.values()], return_inverse=True)
    places = np.indices((len(chances), rows)).reshape(2, -1).T

    def measure(hits: Bool[np.ndarray, "tasks rows"]) -> CoreMean:
        return CoreMean(np.column_stack([hits.ravel(), places]).astype(float), chances)

    scores = differences = 0
    for _ in range(trials):
        # Tasks that read one file find its rows equally hard, which is the worst case.
        hardness, anew, chosen = random.random((3, files.max() + 1, rows))[:, files]
        other_hardness = np.where(chosen < REDRAWN, anew, hardness)
        first = measure(hardness < guessing + (1 - guessing) * skill)
        second = measure(other_hardness < guessing + (1 - guessing) * (skill + GAIN))
        low, high = first.interval()
        scores += low <= 100 * skill <= high
        low, high = second.interval_over(first)
        differences += low <= 100 * GAIN <= high
    return scores / trials, differences / trials


if __name__ == "__main__":
    lines = [
        [size, f"{100 * skill:g}", *(f"{x:.1%}" for x in core_coverage(size, skill, TRIALS))]
        for size in (11, 200)
        for skill in (0, 0.3)
    ]
    print(table(["Rows of each task", "True CORE", "The score", "A difference"], lines))
