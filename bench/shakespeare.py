"""Tiny Shakespeare by characters, as whole commands, beside nanoGPT's own CPU recipe."""

import pickle
import shutil
import statistics
from collections.abc import Iterator

import numpy as np

from bench.contest import Contest, Disagreement, Lap, table
from bench.workbench import TUNED_ALLOCATOR, Workbench, as_arguments
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.config.training import TrainConfig
from lm.planning.flops import flops_per_token
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics

CORPUS = "corpora/tinyshakespeare.txt"
TARGET = 1.898  # what nanoGPT's recipe reaches
LONG_STEPS = 2000

# The flags that nanoGPT's README gives for a CPU. It is spared all evaluations but the last.
NANOGPT_FLAGS = {
    "device": "cpu",
    "compile": False,
    "eval_iters": 20,
    "eval_interval": LONG_STEPS,
    "block_size": 64,
    "batch_size": 12,
    "n_layer": 4,
    "n_head": 4,
    "n_embd": 128,
    "max_iters": LONG_STEPS,
    "lr_decay_iters": LONG_STEPS,
    "dropout": 0.0,
}


def race(bench: Workbench) -> Iterator[Contest]:
    yield Contest(
        f"Shakespeare to a loss of {TARGET}: the whole process, with empty caches",
        {
            "lm": lambda seed: _ours(bench, "shakespeare", seed),
            "nanoGPT": lambda _: _nanogpt(bench),
        },
        _check,
    )


def long_run(bench: Workbench, rounds: int) -> str:
    laps = [_ours(bench, "shakespeare-long", seed) for seed in range(rounds)]
    rows = [[seed, f"{lap.output:.4f}", f"{lap.seconds:.0f}"] for seed, lap in enumerate(laps)]
    return table(["Seed", f"Loss after {LONG_STEPS:,} steps", "Seconds"], rows)


def _check(ours: list[float], theirs: list[float]) -> str:
    losses = " against ".join(", ".join(f"{loss:.4f}" for loss in run) for run in (ours, theirs))
    if statistics.median(ours) > TARGET:
        raise Disagreement(f"We did not reach {TARGET}: {losses}.")
    return f"over the whole last 10%, our losses are {losses}"


def _flops(config: Config) -> int:
    return config.train.steps * config.tokens_per_step * flops_per_token(config)


def _ours(bench: Workbench, preset: str, seed: int) -> Lap:
    run = RunFolder(bench.folder())
    corpus = bench.input(CORPUS)
    done = bench.lm(
        "train", preset, f"train.seed={seed}", "--data", corpus, "--out", run.path, cold=True
    )
    *_, last = read_metrics(run.metrics)
    is_narrow = run.record().starts[0]["precision"] == "bfloat16"
    return Lap(
        done.seconds,
        done.peak_bytes,
        last["val_loss"],
        flops=_flops(run.config()),
        in_bfloat16=is_narrow,
    )


def _nanogpt(bench: Workbench) -> Lap:
    """Its seed is fixed in its script. Preparing its data and scoring its result are not timed."""
    folder = bench.folder()
    checkout = bench.checkout()
    shutil.copy(checkout / "configurator.py", folder)  # It reads that from the working folder.
    data = folder / "data/shakespeare_char"
    data.mkdir(parents=True)
    characters, ids = np.unique(list(bench.input(CORPUS).read_text("utf-8")), return_inverse=True)
    for name, part in zip(("train", "val"), np.split(ids, [len(ids) * 9 // 10]), strict=True):
        part.astype(np.uint16).tofile(data / f"{name}.bin")
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(characters)}))

    flags = [f"--{flag}" for flag in as_arguments(NANOGPT_FLAGS | {"out_dir": "out"})]
    script = checkout / "train.py"
    recipe = checkout / "config/train_shakespeare_char.py"
    done = bench.python("-B", script, recipe, *flags, env=TUNED_ALLOCATOR, cwd=folder)
    loss = bench.worker(
        "torch_training.whole_loss",
        nanogpt=checkout,
        checkpoint=folder / "out/ckpt.pt",
        tokens=data / "val.bin",
    ).answer
    model = ModelConfig(layers=4, width=128, heads=4, context=64, vocab_size=len(characters))
    config = Config(model=model, train=TrainConfig(steps=LONG_STEPS, batch_size=12))
    return Lap(done.seconds, done.peak_bytes, loss, flops=_flops(config))
