"""What `log.layers` adds to a step's time."""

from collections.abc import Iterator
from functools import partial

from bench.contest import Contest, Lap, within
from bench.shakespeare import CORPUS
from bench.training import our_steps
from bench.workbench import Workbench

TIMED_STEPS = 40


def speed(bench: Workbench) -> Iterator[Contest]:
    settings = {
        "data.sources": bench.input(CORPUS),
        "train.steps": TIMED_STEPS,
        "train.eval_every": 0,
        "train.final_eval_tokens": 1,
    }

    def lap(is_on: bool, _round: int) -> Lap:
        return our_steps(bench, settings | {"log.layers": is_on}, "small")

    contestants = {"off": partial(lap, False), "on": partial(lap, True)}
    yield Contest("Training with log.layers", contestants, within(1e-6, "losses"))
