"""Muon against AdamW on novels, each at its best rate, in a run long enough to tell them apart."""

import statistics
import sys
from collections.abc import Mapping
from functools import partial

from bench.contest import table
from bench.recipe import ADAMW, CORPUS
from bench.search import cheapest, climb
from bench.workbench import Workbench
from lm.objectives.settings import load_config
from lm.runs.metrics import read_metrics

PRESET = "shakespeare-long"
STEPS = 1500
# Each one's settings, the rate to tune, and where the search starts.
OPTIMIZERS: dict[str, tuple[Mapping[str, object], str, float]] = {
    "Muon": ({"optimizer.name": "muon"}, "optimizer.muon_learning_rate", 0.012),
    "AdamW": (ADAMW, "optimizer.learning_rate", 0.004),
}


def optimizers(bench: Workbench, rounds: int) -> str:
    """The rates are chosen on seed 0, so the other seeds are the fair comparison."""
    common = {
        "data.sources": str(bench.input(CORPUS)),
        "data.tokenizer": "bpe:2048",
        "train.steps": STEPS,
        "train.final_eval_tokens": 131_072,
    }
    tokens = STEPS * load_config(PRESET).tokens_per_step
    rows = []

    def train(name: str, seed: int, rate: float) -> float:
        settings, key, _ = OPTIMIZERS[name]
        out = bench.folder()
        changes = {**common, **settings, key: rate, "train.seed": seed}
        bench.worker("ours.train", preset=PRESET, overrides=changes, out=out)
        log = list(read_metrics(out / "metrics.jsonl"))
        seconds = tokens / statistics.median(row["tokens_per_second"] for row in log)
        rows.append([name, f"{rate:g}", seed, f"{log[-1]['val_loss']:.3f}", f"{seconds:.0f}"])
        print(*rows[-1], file=sys.stderr)
        return float(log[-1]["val_loss"])

    for name, (_, _, start) in OPTIMIZERS.items():
        losses = climb(partial(train, name, 0), start)
        for seed in range(1, rounds):
            train(name, seed, cheapest(losses))
    return table(["", "Rate", "Seed", "Validation loss", "Seconds in steps"], rows)
