"""Kills a run at random moments, and compares its end with that of a run left alone.

python -m bench.kills
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import typer

from lm.storage.metrics import read_metrics
from lm.storage.run import RunFolder

# Dropout, several epochs, validation, and so many saves that kills often land in one.
SETTINGS = (
    "model.layers=1 model.width=32 model.hidden=64 model.context=32 model.dropout=0.1 "
    "data.tokenizer=bytes data.max_tokens=20000 train.eval_every=25 checkpoint.every=4"
)
STEPS_A_KILL = 12


def start(run: Path, steps: int) -> subprocess.Popen[bytes]:
    command = ["train", *SETTINGS.split(), f"train.steps={steps}", "--out", str(run)]
    return subprocess.Popen(
        [sys.executable, "-m", "lm", *command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )


def finish(process: subprocess.Popen[bytes], status: int = 0) -> None:
    errors = process.communicate()[1]
    if process.returncode != status:
        raise SystemExit(f"{errors.decode()}\nIt ended with {process.returncode}, not {status}.")


def kill_once(run: RunFolder, steps: int, chance: random.Random) -> None:
    """One kill in five comes while it starts; the rest, after it has saved at least once more."""
    before, process = run.steps()[-1:], start(run.path, steps)
    if chance.random() < 0.2:
        time.sleep(chance.uniform(0, 4))
    else:
        while run.steps()[-1:] == before and process.poll() is None:
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.15))
    process.kill()
    finish(process, status=-9)


def outcome(run: RunFolder) -> object:
    rows = [row | {"tokens_per_second": None} for row in read_metrics(run.metrics)]
    return run.load_newest(["parameters", "optimizer"]), rows, run.best(), run.steps()


def main(kills: int = 50, seed: int = 0) -> None:
    steps, chance, during_saves = STEPS_A_KILL * (kills + 10), random.Random(seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        alone, killed = (RunFolder(Path(scratch, name)) for name in ("alone", "killed"))
        finish(start(alone.path, steps))
        for _ in range(kills):
            began = time.time()
            kill_once(killed, steps, chance)
            leftovers = killed.path.glob("checkpoints/.*unfinished*")
            during_saves += any(path.stat().st_ctime > began for path in leftovers)
        reached = killed.steps()[-1:]
        finish(start(killed.path, steps))
        np.testing.assert_equal(outcome(killed), outcome(alone))
    print(
        f"{kills} kills, {during_saves} of them during a save, up to step {reached} of {steps}: "
        "the same weights, optimizer state, metrics and best step."
    )


if __name__ == "__main__":
    typer.run(main)
