"""Whether bfloat16 learns as well as float32, and how much faster it trains."""

import statistics
from collections.abc import Iterator
from functools import partial

from bench import recipe
from bench.contest import Contest, Lap, table, within
from bench.shakespeare import CORPUS
from bench.training import our_steps
from bench.workbench import Workbench
from lm.runs.metrics import read_metrics

PRECISIONS = ("bfloat16", "float32")
TIMED_STEPS = 40


def speed(bench: Workbench) -> Iterator[Contest]:
    settings = {
        "data.sources": bench.input(recipe.CORPUS),
        "train.steps": TIMED_STEPS,
        "train.eval_every": 0,
        "train.final_eval_tokens": 1,
    }

    def lap(dtype: str, _round: int) -> Lap:
        return our_steps(bench, settings | {"train.precision": dtype}, "small")

    contestants = {dtype: partial(lap, dtype) for dtype in PRECISIONS}
    yield Contest("Training the small preset", contestants, within(2e-3, "losses"))


def precision(bench: Workbench, rounds: int) -> str:
    def final_loss(preset: str, corpus: str, dtype: str, seed: int) -> float:
        out = bench.folder()
        settings = {"data.sources": bench.input(corpus), "train.precision": dtype}
        overrides = settings | {"train.seed": seed}
        bench.worker("ours.train", preset=preset, overrides=overrides, out=out)
        return float(list(read_metrics(out / "metrics.jsonl"))[-1]["val_loss"])

    rows = []
    for preset, corpus in (("shakespeare", CORPUS), ("tiny", recipe.CORPUS)):
        for dtype in PRECISIONS:
            losses = [final_loss(preset, corpus, dtype, seed) for seed in range(rounds)]
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            rows.append([f"{preset} in {dtype}", each, f"{statistics.mean(losses):.4f}"])
    return table(["", "Validation loss, by seed", "Mean"], rows)
