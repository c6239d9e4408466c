from pathlib import Path

import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.runs.folder import RunFolder
from lm.training.control.divergence import Diverged, Divergence
from tests.helpers import GPT2, column, prose, train_quickly, write

FALLING = np.linspace(5.6, 3, 50).tolist()
NOISE = np.random.default_rng(0).exponential(size=1000)


def verdict(losses, labels=()):
    """The step at which it diverged, and the last good one."""
    model = GPT2.model_copy(update={"labels": labels})
    settings = {"train.steps": len(losses), "train.objective": "classify" if labels else "causal"}
    config = Config().changed(settings).model_copy(update={"model": model})
    divergence = Divergence.start(config, 0)
    for step, loss in enumerate(losses, 1):
        divergence.observe(step, loss, range(step))
        try:
            divergence.check(step)
        except Diverged:
            return step, divergence.last_good
    return None


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        (FALLING + np.linspace(119, 34.7, 100).tolist(), (70, 49)),
        ([*FALLING, 3, 5, 6, *[50] * 947], (153, 50)),
        (FALLING + [40, 40, 40, 3] * 25, (88, 49)),
        (FALLING + [40] * 5, (55, 49)),
        (FALLING + [40] * 19 + FALLING + [40] * 19 + FALLING, None),
        (FALLING + [40] * 4, None),
        (np.linspace(30, 9, 200).tolist(), None),
        ((2 + 1.5 * NOISE).tolist(), None),
    ],
    ids=[
        "sudden",
        "gradual",
        "mostly",
        "at the end",
        "spikes",
        "last spike",
        "high start",
        "noise",
    ],
)
def test_the_verdict(losses, expected):
    assert verdict(losses) == expected


def test_a_loss_that_relapses_and_stays_below_a_blind_guess():
    assert verdict([*np.linspace(5.6, 1, 50), *[1] * 50, *[5] * 100])[1] == 99
    assert verdict([0.1, *[4.5] * 199]) is None  # Its first batch was an easy one.
    assert verdict(np.where(np.tile(NOISE, 2) > 0.7, 1, 6).tolist()) is None  # two sources


def test_a_classifier_is_judged_by_its_labels():
    assert verdict([0.7, *(0.7 * NOISE)], ("a", "b")) is None
    assert verdict([0.7] + [5] * 99, ("a", "b")) == (21, 0)


@pytest.mark.slow
def test_a_run_stops_early_keeps_its_last_good_checkpoint_and_says_so_again_when_resumed():
    write("corpus.txt", prose(150))
    settings = {"train.steps": 200, "optimizer.learning_rate": 30, "optimizer.warmup_steps": 200}
    settings |= {"checkpoint.every": 4, "checkpoint.keep": 1, "checkpoint.keep_best": False}
    said = []
    for _ in range(2):
        with pytest.raises(Diverged) as error:
            train_quickly(**settings)
        said.append(str(error.value))
    losses, (good, newest) = column("run", "loss"), RunFolder(Path("run")).steps()
    assert said[0] == said[1] and f"last good checkpoint is run/checkpoints/{good}." in said[0]
    assert len(losses) - 4 <= newest < 80 and losses[good] < losses[0] < losses[-1] - 1
    assert isinstance(error.value, lm.UserError)
