"""Whether the `shakespeare` recipe also wins on novels with a BPE, against tuned AdamW."""

import statistics
from collections.abc import Mapping
from functools import partial

from bench.contest import table
from bench.search import cheapest, climb
from bench.workbench import Workbench
from lm.objectives.settings import load_config
from lm.runs.metrics import read_metrics

CORPUS = "corpora/novels"
PRESET = "shakespeare"
STEPS = 300
ADAMW = {
    "optimizer.name": "adamw",
    "optimizer.warmup_steps": 20,
    "optimizer.weight_decay": 0.1,
}
GPT2_LAYOUT = {
    "model.positions": "learned",
    "model.norm": "layer",
    "model.qk_norm": False,
    "model.activation": "gelu",
    "model.hidden": None,
    "model.bias": True,
    "model.tied_head": True,
    "model.zero_init": False,
    "optimizer.embedding_multiplier": 1,
    "optimizer.vector_multiplier": 1,
}
RIVALS = {"Modern layout": ADAMW, "GPT-2 layout": ADAMW | GPT2_LAYOUT}
MORE_STEPS = STEPS * 3 // 2  # AdamW's steps are cheaper, so it also gets a longer run.


def recipe(bench: Workbench, rounds: int) -> str:
    common = {
        "data.sources": str(bench.input(CORPUS)),
        "data.tokenizer": "bpe:2048",
        "train.final_eval_tokens": 65_536,
    }
    tokens_per_step = load_config(PRESET).tokens_per_step
    rows = []

    def train(name: str, steps: int, seeds: int, changes: Mapping[str, object]) -> float:
        losses, seconds = [], []
        for seed in range(seeds):
            out = bench.folder()
            settings = {**common, **changes, "train.steps": steps, "train.seed": seed}
            bench.worker("ours.train", preset=PRESET, overrides=settings, out=out)
            log = list(read_metrics(out / "metrics.jsonl"))
            losses.append(log[-1]["val_loss"])
            speed = statistics.median(row["tokens_per_second"] for row in log)
            seconds.append(steps * tokens_per_step / speed)
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        rows.append([name, steps, each, f"{statistics.median(seconds):.0f}"])
        return float(statistics.mean(losses))

    def adamw(layout: str, steps: int, seeds: int, rate: float) -> float:
        changes = {**RIVALS[layout], "optimizer.learning_rate": rate}
        return train(f"{layout}, AdamW at {rate:g}", steps, seeds, changes)

    train("The recipe: modern layout, Muon", STEPS, rounds, {})
    for layout in RIVALS:
        losses = climb(partial(adamw, layout, STEPS, 1), start=2e-3)
        adamw(layout, MORE_STEPS, rounds, cheapest(losses))
    return table(["", "Steps", "Validation loss, by seed", "Seconds in steps"], rows)
