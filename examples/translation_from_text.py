"""Does a language model learn to translate from the pairs that happen to be in its text?

    python examples/translation_from_text.py train.fr train.en test.fr test.en

Every decoder reads the same sentences. Only the share that stand beside their translation differs.
The same command again resumes.
"""

import argparse
import json
import logging
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import lm

SHARES = (0, 0.1, 0.3, 1)
CUE = " ="  # as in the GPT-2 paper's prompt
Scores = dict[str, Any]


def documents(pairs: Sequence[tuple[str, str]], share: float) -> list[str]:
    """A larger share keeps the pairs of a smaller one. The rest are parted, and all shuffled."""
    draw = random.Random(0)
    order, count = draw.sample(pairs, len(pairs)), round(share * len(pairs))
    texts = [f"{source}{CUE} {target}" for source, target in order[:count]]
    texts += [sentence for pair in order[count:] for sentence in pair]
    return draw.sample(texts, len(texts))


def draw(decoders: dict[float, Scores], ceiling: Scores, path: Path) -> None:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes, shares = figure.subplots(), [100 * share for share in decoders]
    axes.axhline(ceiling["bleu"], color="grey", label="encoder-decoder, trained on all pairs")
    axes.axhspan(*ceiling["intervals"]["bleu"], color="grey", alpha=0.2, linewidth=0)
    axes.plot(shares, [s["bleu"] for s in decoders.values()], "o-", label="decoder, prompted")
    low, high = zip(*(scores["intervals"]["bleu"] for scores in decoders.values()), strict=True)
    axes.fill_between(shares, low, high, alpha=0.2, linewidth=0)
    axes.set_xscale("symlog", linthresh=shares[1], linscale=0.5)
    axes.set_xticks(shares, [f"{share:g}%" for share in shares])
    axes.set(xlabel="sentences that stand beside their translation", ylabel="BLEU")
    axes.legend(frameon=False, loc="center left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("sources", "targets", "test_sources", "test_targets"):
        parser.add_argument(name, type=Path, help="UTF-8, with a sentence a line")
    parser.add_argument("--epochs", type=float, default=2, help="of each decoder")
    parser.add_argument("--out", type=Path, default=Path("runs/pairs-in-text"))
    options = parser.parse_args()
    lm.tune_process()
    logging.getLogger("lm").setLevel(logging.WARNING)
    files, test = (options.sources, options.targets), (options.test_sources, options.test_targets)

    overrides: dict[str, Any] = {"data.pairs": [str(file) for file in files]}
    translator = lm.train("translator", out=options.out / "translator", overrides=overrides)
    ceiling, decoders = lm.score(translator.path, pairs=test, generate=True), {}
    lines = [file.read_bytes().decode("utf-8-sig").split("\n") for file in files]
    pairs = [(a.strip(), b.strip()) for a, b in zip(*lines, strict=False) if a.strip()]
    overrides = {"data.tokenizer": str(translator.path), "train.epochs": options.epochs}
    for share in SHARES:
        corpus = options.out / f"share-{share:g}.jsonl"
        corpus.write_text("".join(json.dumps({"text": t}) + "\n" for t in documents(pairs, share)))
        run = lm.train("tiny", data=corpus, out=corpus.with_suffix(""), overrides=overrides)
        prompted: Any = {"prompt": "{source}" + CUE, "answer": " {target}"}
        decoders[share] = lm.score(run.path, pairs=test, generate=True, **prompted)

    rows = {f"Decoder, {s:.0%} ({round(s * len(pairs)):,} pairs)": d for s, d in decoders.items()}
    print("| Model | BLEU (95% interval) | chrF | Its first answer |\n|---|---|---|---|")
    for name, scores in (rows | {"Encoder-decoder": ceiling}).items():
        bleu = "{:.1f} ({:.1f} to {:.1f})".format(scores["bleu"], *scores["intervals"]["bleu"])
        first = scores["generations"][0]["generation"]
        print(f"| {name} | {bleu} | {scores['chrf']:.1f} | {first!r} |")
    draw(decoders, ceiling, options.out / "bleu.png")
    print(f"\nThe figure is {options.out / 'bleu.png'}")


if __name__ == "__main__":
    try:
        main()
    except (lm.UserError, UnicodeError) as error:
        raise SystemExit(f"Error: {error}") from None
