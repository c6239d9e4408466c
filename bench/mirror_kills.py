"""Killing a mirrored run, and wiping its disk each time. `bench/scale.py` has its command."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from bench.object_store import BUCKET, Gate, s3_server, wait_until

SETTINGS = [
    *("model.layers=2", "model.width=64", "model.heads=2", "model.context=64", "model.dropout=0.1"),
    *("train.batch_size=8", "checkpoint.every=20", "train.eval_every=30", "train.eval_tokens=2000"),
]
STEPS_A_KILL = 150
MOMENTS = (
    "during an upload",
    "during an outage",
    "before a manifest",
    "during a pruning",
    "at random",
)
DATA, MIRROR = f"s3://{BUCKET}/store", f"s3://{BUCKET}/run"


def _start(disk: Path, *arguments: str) -> subprocess.Popen[bytes]:
    """The cache is on that disk too. Compiled programs are kept, only to save time."""
    disk.mkdir(exist_ok=True)
    caches = {"LM_CACHE": f"{disk}/cache", "JAX_COMPILATION_CACHE_DIR": f"{disk.parent}/compiled"}
    with (disk / "log").open("wb") as log:
        command = [sys.executable, "-m", "lm", *arguments]
        return subprocess.Popen(command, cwd=disk, env=os.environ | caches, stdout=log, stderr=log)


def _finish(disk: Path, *arguments: str) -> None:
    if _start(disk, *arguments).wait():
        raise SystemExit((disk / "log").read_text())


def _kill(
    process: subprocess.Popen[bytes], disk: Path, gate: Gate, moment: str, delay: float
) -> None:
    """Each kill comes after this command has put a checkpoint of its own in the mirror."""
    has_saved, has_come = threading.Event(), threading.Event()

    def watch(request: str) -> None:
        is_upload = request.startswith("PUT") and "/checkpoints/" in request
        is_manifest = is_upload and request.endswith("lm-checkpoint.json")
        is_now = {
            "during an upload": is_upload and "/optimizer/" in request,
            "before a manifest": is_manifest,
            "during a pruning": request.startswith("DELETE") and "/parameters/" in request,
        }
        if has_saved.is_set() and is_now.get(moment, is_upload) and not has_come.is_set():
            gate.is_open = moment == "at random"  # This request never arrives.
            has_come.set()
        if is_manifest:
            has_saved.set()

    gate.on_request = watch
    wait_until(lambda: has_come.is_set() or process.poll() is not None, f"a kill {moment}")
    if moment == "during an outage":
        size = (metrics := disk / "run/metrics.jsonl").stat().st_size
        wait_until(lambda: metrics.stat().st_size > size + 10_000, "training to go on in an outage")
    elif moment == "at random":
        time.sleep(delay)
    if process.poll() is not None:
        raise SystemExit(f"It ended before its kill.\n{(disk / 'log').read_text()}")
    process.kill()
    process.wait()
    gate.is_open, gate.on_request = True, lambda request: None


def mirror(count: int = 10, seed: int = 0) -> None:
    """A run on a store in a bucket, killed so many times, against one that is left alone."""
    from lm.runs.folder import RunFolder
    from lm.runs.metrics import read_metrics

    def everything(run: RunFolder) -> object:
        times = dict.fromkeys(["tokens_per_second", "data_wait_seconds"])
        return run.load_newest(), [row | times for row in read_metrics(run.metrics)], run.best()

    generator = random.Random(seed)
    train = [
        "train",
        "--data",
        DATA,
        "--out",
        "run",
        f"train.steps={STEPS_A_KILL * count}",
        *SETTINGS,
    ]
    with tempfile.TemporaryDirectory() as scratch, s3_server(Path(scratch, "s3"), 9800) as gate:
        alone, disk = Path(scratch, "alone"), Path(scratch, "disk")
        _finish(alone, "prepare", "builtin:python", "--tokenizer", "bytes", "--out", DATA)
        _finish(alone, *train)
        for kill in range(count):
            moment = MOMENTS[kill % len(MOMENTS)]
            _kill(_start(disk, *train, "--mirror", MIRROR), disk, gate, moment, generator.random())
            print(f"Killed {moment}, at step {RunFolder(disk / 'run').last_logged()}.", flush=True)
            shutil.rmtree(disk)
        _finish(disk, *train, "--mirror", MIRROR)
        killed = RunFolder(disk / "run")
        np.testing.assert_equal(everything(killed), everything(RunFolder(alone / "run")))
        print(f"It resumed from steps {[start['step'] for start in killed.record().starts[1:]]}.")
    print(f"{count} kills gave the same weights, optimizer state, metrics and best step.")
