"""What a token and a minute teach: lm beside nanochat's own code, and the dial beside presets."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.contest import table
from bench.recipe import CORPUS
from bench.workbench import TUNED_ALLOCATOR, Workbench
from lm.config.schema import Config
from lm.data.store.manifest import open_store
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics
from lm.runtime.machine import cpu_gains_from_bfloat16

# The factor on nanochat's own rates. Its law for them does not reach down to such small batches.
RATE_FACTORS = {"tiny": 1.0, "small": 0.6, "dial": 0.8}
WEIGHT_DECAY = 0.1
PEER_MINUTES, OUR_MINUTES = 10, (5, 7)
DIAL_MINUTES, PRESETS = (2, 10, 30), ("tiny", "small")
WHOLE_VALIDATION = "train.final_eval_tokens=2M"


class Trained(NamedTuple):
    run: RunFolder
    seconds: float
    loss: float
    bits_per_byte: float


def by_tokens(bench: Workbench, rounds: int) -> str:
    """Both sides have a preset's shape, tokens and batch."""
    rows = []
    for preset in PRESETS:
        plain = [_ours(bench, seed, preset) for seed in range(rounds)]
        fastest = [_ours(bench, seed, preset, "--fastest") for seed in range(rounds)]
        theirs = [
            peer(bench, ours.run, seed, RATE_FACTORS[preset]) for seed, ours in enumerate(plain)
        ]
        losses = ([each.loss for each in runs] for runs in (plain, fastest, theirs))
        rows.append([preset, *map(_by_seed, losses)])
    return table(["Validation loss, by seed", "lm", "lm with --fastest", "nanochat"], rows)


def by_minutes(bench: Workbench, rounds: int) -> str:
    """nanochat takes each depth that our runs chose, with its batch and its tokenizer."""
    found: dict[str, list[Trained]] = {}
    for seed in range(rounds):
        by_depth = {}
        for minutes in OUR_MINUTES:
            ours = _ours(bench, seed, "--minutes", minutes, WHOLE_VALIDATION)
            found.setdefault(f"lm train --minutes {minutes}", []).append(ours)
            by_depth[ours.run.config().model.layers] = ours.run
        for depth, like in by_depth.items():
            theirs = peer(bench, like, seed, RATE_FACTORS["dial"], 60 * PEER_MINUTES)
            name = f"nanochat at depth {depth}, {PEER_MINUTES} minutes of steps"
            found.setdefault(name, []).append(theirs)
    return _timed_table(found)


def dial(bench: Workbench, rounds: int) -> str:
    """Whether `--minutes` ends on time, and whether a preset would make more of that time."""
    found: dict[str, list[Trained]] = {}
    for minutes in DIAL_MINUTES:
        for seed in range(rounds):
            for preset in ("dial", *PRESETS):
                ours = _ours(bench, seed, preset, "--minutes", minutes, WHOLE_VALIDATION)
                found.setdefault(f"{preset} --minutes {minutes}", []).append(ours)
    return _timed_table(found)


def peer(
    bench: Workbench, like: RunFolder, seed: int, rate_factor: float, seconds: float | None = None
) -> Trained:
    """nanochat, compiled, on the tokens of one of our runs, for as many steps or for `seconds`."""
    config, store = like.config(), open_store(Path(like.record().corpus["store"]))
    tokens = bench.folder() / "tokens.npz"
    train, validation = (each.read(0, len(each)) for each in (store.train, store.validation))
    np.savez(tokens, train=train.astype(np.int32), validation=validation.astype(np.int32))
    precision = "bfloat16" if cpu_gains_from_bfloat16() else "float32"
    found = bench.worker(
        "torch_nanochat.train",
        TUNED_ALLOCATOR | {"NANOCHAT_DTYPE": precision},
        checkout=bench.nanochat_checkout(),
        tokens=tokens,
        shape=_its_shape(config),
        rows=config.train.batch_size,
        seed=seed,
        rate_factor=rate_factor,
        weight_decay=WEIGHT_DECAY,
        steps=config.train.steps,
        seconds=seconds,
    ).answer
    *_, last = read_metrics(like.metrics)  # The same tokens spell the same bytes.
    bits_per_byte = found["loss"] * last["val_bits_per_byte"] / last["val_loss"]
    return Trained(like, found["seconds"], found["loss"], bits_per_byte)


def _its_shape(config: Config) -> dict[str, int | None]:
    model = config.model
    return {
        "sequence_len": model.context,
        "vocab_size": model.vocab_size,
        "n_layer": model.layers,
        "n_head": model.heads,
        "n_kv_head": model.key_heads,
        "n_embd": model.width,
    }


def _ours(bench: Workbench, seed: int, *arguments: object) -> Trained:
    """A whole command, with empty caches."""
    run = RunFolder(bench.folder())
    where = "--data", bench.input(CORPUS), "--out", run.path
    done = bench.lm("train", *arguments, f"train.seed={seed}", *where, cold=True)
    *_, last = read_metrics(run.metrics)
    return Trained(run, done.seconds, last["val_loss"], last["val_bits_per_byte"])


def _timed_table(found: dict[str, list[Trained]]) -> str:
    rows = [
        [
            name,
            ", ".join(f"{each.seconds / 60:.2f}" for each in runs),
            _by_seed(each.bits_per_byte for each in runs),
        ]
        for name, runs in found.items()
    ]
    return table(["By seed", "Minutes", "Bits a byte"], rows)


def _by_seed(values: Iterable[float]) -> str:
    each = list(values)
    return f"{', '.join(f'{value:.3f}' for value in each)} (mean {statistics.mean(each):.3f})"
