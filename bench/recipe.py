"""Whether the presets' recipe also wins on novels with a BPE, against AdamW at several rates."""

import statistics

from bench.contest import table
from bench.workbench import Workbench
from lm.presets import load_config
from lm.storage.metrics import read_metrics

CORPUS = "corpora/novels"
STEPS = 300
ADAMW = {
    "optimizer.name": "adamw",
    "optimizer.warmup_steps": 20,
    "optimizer.beta1": 0.9,
    "optimizer.weight_decay": 0.1,
}
GPT2_LAYOUT = {
    "model.positions": "learned",
    "model.norm": "layer",
    "model.qk_norm": False,
    "model.activation": "gelu",
    "model.hidden": None,
    "model.zero_init": False,
    "optimizer.embedding_multiplier": 1,
}
# AdamW's steps are cheaper, so it also gets a run of more steps, at its best rate.
MORE_STEPS = STEPS * 3 // 2


def recipe(bench: Workbench, rounds: int) -> str:
    common: dict[str, object] = {"data.sources": str(bench.input(CORPUS)), "train.eval_every": 0}
    common |= {"train.final_eval_tokens": 65_536}
    rows = []

    def train(name: str, steps: int, settings: dict[str, object]) -> float:
        losses, seconds = [], []
        for seed in range(rounds):
            out, overrides = bench.folder(), {"train.steps": steps, "train.seed": seed}
            bench.worker(
                "ours.train", preset="tiny", overrides=common | settings | overrides, out=out
            )
            log = list(read_metrics(out / "metrics.jsonl"))
            losses.append(log[-1]["val_loss"])
            speed = statistics.median(row["tokens_per_second"] for row in log)
            seconds.append(steps * load_config("tiny").tokens_a_step / speed)
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        rows.append([name, steps, each, f"{statistics.median(seconds):.0f}"])
        return float(statistics.mean(losses))

    train("The recipe: modern layout, Muon", STEPS, {})
    for layout, changes, rates in (
        ("Modern layout", ADAMW, (1.5e-3, 3e-3, 6e-3)),
        ("GPT-2 layout", ADAMW | GPT2_LAYOUT, (1e-3, 2e-3, 4e-3)),
    ):
        runs = {
            f"{layout}, AdamW at {rate}": changes | {"optimizer.learning_rate": rate}
            for rate in rates
        }
        losses = {name: train(name, STEPS, settings) for name, settings in runs.items()}
        best = min(losses, key=losses.__getitem__)
        train(best, MORE_STEPS, runs[best])
    return table(["", "Steps", "Validation loss", "Seconds in steps"], rows)
