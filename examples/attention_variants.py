"""Which similarity, and which kind of position, helps a small model most?

    python examples/attention_variants.py tinyshakespeare.txt

Each variant changes one setting of the `shakespeare` preset. Repeat the command to resume.
"""

import argparse
import logging
import statistics
from pathlib import Path

import lm

# QK-norm would fix each vector's length, and make the Gaussian kernel a scaled dot product.
BASE = {"model.similarity": "scaled_dot", "model.positions": "learned", "model.qk_norm": False}
VARIANTS = {
    "model.similarity": ["scaled_dot", "dot", "general", "additive", "gaussian"],
    "model.positions": ["rotary", "sinusoidal", "sinusoidal_concat", "none"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a text file or a folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--out", type=Path, default=Path("runs/variants"))
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("a spread needs at least 2 seeds")
    lm.tune_process()
    logging.getLogger("lm").setLevel(logging.WARNING)

    print("| Similarity | Positions | Loss | Each seed |\n|---|---|---|---|")
    for key, values in VARIANTS.items():
        for value in values:
            settings = BASE | {key: value, "train.steps": options.steps}
            losses = [
                lm.train(
                    "shakespeare",
                    data=options.data,
                    out=options.out / f"{value}-{seed}",
                    overrides=settings | {"train.seed": seed},
                ).val_loss
                for seed in range(options.seeds)
            ]
            print(
                f"| {settings['model.similarity']} | {settings['model.positions']} "
                f"| {statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f} "
                f"| {', '.join(f'{loss:.3f}' for loss in losses)} |",
                flush=True,
            )
    print(f"\nThe curves are in {lm.report(options.out, out=options.out / 'report.html')}")


if __name__ == "__main__":
    try:
        main()
    except lm.UserError as error:
        raise SystemExit(f"Error: {error}") from None
