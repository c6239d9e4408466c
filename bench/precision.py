"""Whether bfloat16 learns as well as float32."""

import statistics

from bench.contest import table
from bench.shakespeare import CORPUS
from bench.workbench import Workbench
from lm.runs.metrics import read_metrics


def precision(bench: Workbench, rounds: int) -> str:
    def final_loss(dtype: str, seed: int) -> float:
        out = bench.folder()
        settings = {"data.sources": bench.input(CORPUS), "train.precision": dtype}
        overrides = settings | {"train.seed": seed}
        bench.worker("ours.train", preset="shakespeare", overrides=overrides, out=out)
        return float(list(read_metrics(out / "metrics.jsonl"))[-1]["val_loss"])

    rows = []
    for dtype in ("float32", "bfloat16"):
        losses = [final_loss(dtype, seed) for seed in range(rounds)]
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        rows.append([dtype, each, f"{statistics.mean(losses):.4f}"])
    return table(["", "Validation loss, by seed", "Mean"], rows)
