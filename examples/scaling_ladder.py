"""How does loss fall as a model grows, and can small models predict a larger one?

    python examples/scaling_ladder.py novels/

Every size sees the same tokens in the same order. Repeat the command to resume.
"""

import argparse
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

import lm

WIDTHS = (32, 48, 64, 96, 128, 192)
SHARED = {"data.tokenizer": "bpe:2048", "train.eval_every": 0, "train.final_eval_tokens": 131_072}
HEAD_SIZE = 16
FLOORS_TRIED = 2000
Values = Float[np.ndarray, " models"]


class Law(NamedTuple):
    """loss = floor + scale / parameters^exponent"""

    floor: float
    scale: float
    exponent: float

    def __call__(self, parameters: Values) -> Values:
        return np.asarray(self.floor + self.scale * parameters**-self.exponent)

    def __str__(self) -> str:
        return f"{self.floor:.2f} + {self.scale:.3g} / parameters^{self.exponent:.3f}"


def fit(parameters: Values, losses: Values) -> Law:
    """The law with the least squared error, of one for each of many possible floors.

    With the right floor subtracted, the losses lie on a straight line in a log-log plot.
    """

    def law_with_floor(floor: float) -> Law:
        slope, intercept = np.polyfit(np.log(parameters), np.log(losses - floor), 1)
        return Law(floor, np.exp(intercept), -slope)

    laws = map(law_with_floor, np.linspace(0, losses.min(), FLOORS_TRIED, endpoint=False))
    return min(laws, key=lambda law: float(np.square(law(parameters) - losses).sum()))


def draw(parameters: Values, losses: Values, law: Law, path: Path) -> None:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    sizes = np.geomspace(parameters[0], parameters[-1])
    axes.semilogx(sizes, law(sizes), color="grey", label=str(law))
    axes.plot(parameters[:-1], losses[:-1], "o", label="fitted")
    axes.plot(parameters[-1], losses[-1], "D", label="left out of the fit")
    axes.set(xlabel="parameters", ylabel="validation loss, nats a token")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a text file or a folder")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--data-dir", help="the tasks' data; by default, from the hub")
    parser.add_argument("--limit", type=int, default=50, help="rows of each task")
    parser.add_argument("--out", type=Path, default=Path("runs/ladder"))
    options = parser.parse_args()
    lm.tune_process()
    logging.getLogger("lm").setLevel(logging.WARNING)

    runs = []
    for width in WIDTHS:
        settings = SHARED | {
            "model.layers": 3,
            "model.width": width,
            "model.heads": width // HEAD_SIZE,
            "model.hidden": width * 8 // 3,  # the usual ratio for SwiGLU
            "train.steps": options.steps,
        }
        out = options.out / f"width-{width}"
        runs.append(lm.train("small", data=options.data, out=out, overrides=settings))
    models = [run.load() for run in runs]
    parameters = np.array([model.parameter_count for model in models], float)
    losses = np.array([run.val_loss for run in runs])

    law = fit(parameters[:-1], losses[:-1])
    print("| Width | Parameters | Loss | Fit without the largest |\n|---|---|---|---|")
    for width, count, loss, fitted in zip(WIDTHS, parameters, losses, law(parameters), strict=True):
        print(f"| {width} | {count:,.0f} | {loss:.3f} | {fitted:.3f} |")
    print(f"\nWithout the largest, loss = {law}\nWith it, loss = {fit(parameters, losses)}")
    draw(parameters, losses, law, options.out / "scaling.png")

    results = options.out / "results"
    lm.evaluate(models, limit=options.limit, data_dir=options.data_dir, out=results)
    print(f"The figures are {options.out / 'scaling.png'} and {results / 'figure.png'}")


if __name__ == "__main__":
    try:
        main()
    except lm.UserError as error:
        raise SystemExit(f"Error: {error}") from None
