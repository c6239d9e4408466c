"""Kills a run at random moments, and compares its end with that of a run left alone.

python -m bench.kills
python -m bench.kills --hosts 2 --kills 20
"""

import random
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import typer

from bench.workbench import loopback_address
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics

# Dropout, several epochs, validation, and so many saves that kills often land in one.
SETTINGS = (
    "model.layers=1 model.width=32 model.hidden=64 model.context=32 model.dropout=0.1 "
    "data.tokenizer=bytes data.max_tokens=20000 train.eval_every=25 checkpoint.every=4"
)
SHARDED = "parallel.mode=mesh parallel.heartbeat_seconds=10"
STEPS_PER_KILL = 16


@dataclass(frozen=True)
class KillableRun:
    run: RunFolder
    steps: int
    hosts: int

    def start(self) -> list[subprocess.Popen[bytes]]:
        command = [sys.executable, "-m", "lm", "train", *SETTINGS.split()]
        command += [f"train.steps={self.steps}", "--out", str(self.run.path)]
        command += ["--hosts", str(self.hosts)]
        options_by_host: list[list[str]] = [[]]
        if self.hosts > 1:
            command += [*SHARDED.split(), "--coordinator", loopback_address()]
            options_by_host = [["--host-id", str(host)] for host in range(self.hosts)]
        return [
            subprocess.Popen(command + options, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            for options in options_by_host
        ]

    def finish(self) -> object:
        """Trains to the end, and returns everything that must not depend on the kills."""
        for process in self.start():
            expect(process, 0)
        run = self.run
        times = dict.fromkeys(["tokens_per_second", "data_wait_seconds"])
        rows = [row | times for row in read_metrics(run.metrics)]
        left = sorted(path.name for path in (run.path / "checkpoints").iterdir())
        return run.load_newest(), rows, run.best(), left

    def kill_once(self, generator: random.Random, victim: int) -> None:
        """One kill in five comes during start-up. The others come soon after the next save."""
        before = self.run.checkpoints().listed()[-1:]
        processes = self.start()
        is_early = generator.random() < 0.2
        if is_early:
            time.sleep(generator.uniform(0, 8 * self.hosts))
        else:
            while self.run.checkpoints().listed()[-1:] == before and processes[0].poll() is None:
                time.sleep(0.005)
            time.sleep(generator.uniform(0, 0.4))
        processes[victim].kill()
        expect(processes.pop(victim), -signal.SIGKILL)
        for other in processes:
            if is_early:  # It may still be waiting for the victim to join.
                other.kill()
            other.communicate(timeout=120)


def expect(process: subprocess.Popen[bytes], status: int) -> None:
    errors = process.communicate()[1].decode()
    if process.returncode != status or "Passing over" in errors:
        raise SystemExit(f"{errors}\nIt ended with {process.returncode}, and should with {status}.")


def main(kills: int = 50, hosts: int = 1, seed: int = 0) -> None:
    """With several hosts, each is killed in turn."""
    steps = STEPS_PER_KILL * (kills + 10)
    generator = random.Random(seed)
    during_saves = 0
    with tempfile.TemporaryDirectory() as scratch:
        alone = KillableRun(RunFolder(Path(scratch, "alone")), steps, hosts)
        killed = KillableRun(RunFolder(Path(scratch, "killed")), steps, hosts)
        for kill in range(kills):
            began = time.time()
            killed.kill_once(generator, victim=kill % hosts)
            leftovers = killed.run.path.glob("checkpoints/.*unfinished*")
            if any(path.stat().st_ctime > began for path in leftovers):
                during_saves += 1
        reached = killed.run.steps()[-1:]
        np.testing.assert_equal(killed.finish(), alone.finish())
    print(
        f"{kills} kills, {during_saves} of them during a save, up to step {reached} of {steps}: "
        "the same weights, optimizer state, metrics and best step."
    )


if __name__ == "__main__":
    typer.run(main)
