"""Which way to pretrain makes the best classifier: GPT's, BERT's or XLNet's?

    python examples/three_objectives.py novels/ sst2/train.tsv sst2/validation.tsv

One shape of model is pretrained under each objective, on the same tokens. Each model is then
fine-tuned with three seeds, and so is one with no pretraining. Repeat the command to resume.
"""

import argparse
import logging
import statistics
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool
from matplotlib.figure import Figure

import lm
from lm.model.masks import CAUSAL, Mask
from lm.model.streams import two_streams

OBJECTIVES = {
    "causal": "Causal (GPT)",
    "masked": "Masked (BERT)",
    "permutation": "Permutation (XLNet)",
}
NOT_PRETRAINED = "Not pretrained"
SEEDS = (0, 1, 2)
SHARED = {"model.context": 128, "train.eval_every": 0, "checkpoint.every": 100_000}
TUNING = {
    "train.objective": "classify",
    "train.batch_size": 32,
    "model.dropout": 0.1,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 5e-4,
    "optimizer.warmup_steps": 30,
    "optimizer.decay_fraction": 1.0,
}
WORDS = ["the", "cat", "sat", "on", "a", "mat"]
ORDER = [4, 1]  # XLNet predicts "a", and then "cat".
Scores = dict[str, list[dict[str, Any]]]


def masks() -> dict[str, tuple[list[str], list[str], Bool[np.ndarray, "queries keys"]]]:
    """For each objective: the queries' labels, the keys' labels, and the mask used in training."""
    count = len(WORDS)
    ranks = np.zeros((1, count), int)  # Each target's place in the order. Other words have 0.
    ranks[0, ORDER] = range(1, len(ORDER) + 1)
    *_, two_stream_mask = two_streams(jnp.zeros_like(ranks), jnp.asarray(ranks), jnp.array([ORDER]))
    hidden = ["[MASK]" if n in ORDER else word for n, word in enumerate(WORDS)]
    blanks = [f"blank for “{WORDS[n]}”" for n in ORDER]
    return {
        "causal": (WORDS, WORDS, np.asarray(CAUSAL.matrix(count, count))[0]),
        "masked": (hidden, hidden, np.asarray(Mask().matrix(count, count))[0]),
        "permutation": (WORDS + blanks, WORDS, np.asarray(two_stream_mask.dense)[0, :, :count]),
    }


def draw_masks(path: Path) -> None:
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    for axes, (name, mask) in zip(figure.subplots(1, 3), masks().items(), strict=True):
        rows, columns, sees = mask
        axes.pcolormesh(sees, cmap="Blues", vmin=-0.1, vmax=1.4, edgecolors="white")
        axes.set_xticks(np.arange(len(columns)) + 0.5, columns, rotation=90)
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
        axes.set(title=OBJECTIVES[name], aspect="equal", anchor="N", ylim=(len(rows), 0))
        axes.set_frame_on(False)
    figure.supxlabel("A cell is dark if its row's token may see its column's.", fontsize="medium")
    figure.savefig(path, dpi=100)


def draw_scores(scores: Scores, path: Path) -> None:
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, runs in enumerate(scores.values()):
        places = place + np.linspace(-0.15, 0.15, len(runs))
        lows, highs = np.transpose([run["intervals"]["accuracy"] for run in runs])
        axes.vlines(places, lows, highs, alpha=0.5)
        axes.plot(places, [run["accuracy"] for run in runs], "o", color="C0")
    axes.set_xticks(range(len(scores)), list(scores))
    axes.set(ylabel="accuracy, %", title="Each seed, with its 95% interval")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def print_scores(scores: Scores) -> None:
    print("| Pretraining | Mean accuracy | Each seed (95% interval) |\n|---|---|---|")
    for name, runs in scores.items():
        cells = []
        for run in runs:
            low, high = run["intervals"]["accuracy"]
            cells.append(f"{run['accuracy']:.1f} ({low:.1f} to {high:.1f})")
        mean = statistics.mean(run["accuracy"] for run in runs)
        print(f"| {name} | {mean:.1f} | {'; '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", help="any SOURCE, to pretrain on")
    for name in ("train", "test"):
        parser.add_argument(name, help="a table with the columns sentence and label")
    parser.add_argument("--preset", default="tiny", help="the shape, tokenizer and recipe")
    parser.add_argument(
        "--steps", type=int, default=1000, help="of pretraining, on 16 x 128 tokens"
    )
    parser.add_argument("--tuning-steps", type=int, default=1000, help="of 32 examples")
    parser.add_argument("--out", type=Path, default=Path("runs/objectives"))
    options = parser.parse_args()
    lm.tune_process()
    logging.getLogger("lm").setLevel(logging.WARNING)

    bases: dict[str, Path | None] = {NOT_PRETRAINED: None}
    for objective, name in OBJECTIVES.items():
        recipe = {
            "train.objective": objective,
            "train.steps": options.steps,
            "train.batch_size": 16,
        }
        out = options.out / objective
        run = lm.train(options.preset, data=options.text, out=out, overrides=SHARED | recipe)
        bases[name] = run.path

    # The model that starts from random weights has the same tokenizer, and attends both ways.
    from_scratch = {"data.tokenizer": str(options.out / "causal"), "model.family": "masked"}
    tuning = SHARED | TUNING | {"train.steps": options.tuning_steps, "data.val": options.test}
    tuning |= {"data.column": "sentence", "data.label": "label"}
    scores: Scores = {}
    for name, base in bases.items():
        for seed in SEEDS:
            out = options.out / f"{base.name if base else 'none'}-tuned-{seed}"
            recipe = tuning | {"train.seed": seed} | ({} if base else from_scratch)
            run = lm.train(options.preset, data=options.train, init=base, out=out, overrides=recipe)
            scores.setdefault(name, []).append(lm.score(run.path))

    print_scores(scores)
    draw_scores(scores, options.out / "scores.png")
    draw_masks(options.out / "masks.png")
    print(f"\nThe figures are scores.png and masks.png, in {options.out}")


if __name__ == "__main__":
    try:
        main()
    except lm.UserError as error:
        raise SystemExit(f"Error: {error}") from None
