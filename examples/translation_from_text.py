"""Does a language model learn to translate from the pairs that happen to be in its text?

    python examples/translation_from_text.py train.fr train.en test.fr test.en

Every decoder reads the same sentences. Only the share that stand beside their translation differs.
Repeat the command to resume.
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
    """That share of the pairs as one document each, and each other sentence as its own document.

    A larger share keeps all the pairs of a smaller one. The documents come in a random order.
    """
    generator = random.Random(0)
    order = generator.sample(pairs, len(pairs))
    count = round(share * len(pairs))
    texts = [f"{source}{CUE} {target}" for source, target in order[:count]]
    texts += [sentence for pair in order[count:] for sentence in pair]
    return generator.sample(texts, len(texts))


def draw(decoders: dict[float, Scores], translator: Scores, path: Path) -> None:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    shares = [100 * share for share in decoders]
    axes.axhline(translator["bleu"], color="grey", label="encoder-decoder, trained on all pairs")
    axes.axhspan(*translator["intervals"]["bleu"], color="grey", alpha=0.2, linewidth=0)
    bleus = [scores["bleu"] for scores in decoders.values()]
    axes.plot(shares, bleus, "o-", label="decoder, prompted")
    low, high = zip(*(scores["intervals"]["bleu"] for scores in decoders.values()), strict=True)
    axes.fill_between(shares, low, high, alpha=0.2, linewidth=0)
    axes.set_xscale("symlog", linthresh=shares[1], linscale=0.5)
    axes.set_xticks(shares, [f"{share:g}%" for share in shares])
    axes.set(xlabel="sentences that stand beside their translation", ylabel="BLEU")
    axes.legend(frameon=False, loc="center left")
    figure.savefig(path, dpi=110)


def read_pairs(sources: Path, targets: Path) -> list[tuple[str, str]]:
    source_lines = sources.read_bytes().decode("utf-8-sig").split("\n")
    target_lines = targets.read_bytes().decode("utf-8-sig").split("\n")
    pairs = zip(source_lines, target_lines, strict=False)  # Only one may end with a newline.
    return [(source.strip(), target.strip()) for source, target in pairs if source.strip()]


def print_row(name: str, scores: Scores) -> None:
    low, high = scores["intervals"]["bleu"]
    bleu = f"{scores['bleu']:.1f} ({low:.1f} to {high:.1f})"
    first_answer = scores["generations"][0]["generation"]
    print(f"| {name} | {bleu} | {scores['chrf']:.1f} | {first_answer!r} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("sources", "targets", "test_sources", "test_targets"):
        parser.add_argument(name, type=Path, help="UTF-8, with a sentence a line")
    parser.add_argument("--epochs", type=float, default=2, help="of each decoder")
    parser.add_argument("--out", type=Path, default=Path("runs/pairs-in-text"))
    options = parser.parse_args()
    lm.tune_process()
    logging.getLogger("lm").setLevel(logging.WARNING)
    test = (options.test_sources, options.test_targets)

    overrides: dict[str, Any] = {"data.pairs": [str(options.sources), str(options.targets)]}
    translator = lm.train("translator", out=options.out / "translator", overrides=overrides)
    translator_scores = lm.score(translator.path, pairs=test, generate=True)

    pairs = read_pairs(options.sources, options.targets)
    decoders: dict[float, Scores] = {}
    overrides = {"data.tokenizer": str(translator.path), "train.epochs": options.epochs}
    for share in SHARES:
        corpus = options.out / f"share-{share:g}.jsonl"
        lines = [json.dumps({"text": text}) + "\n" for text in documents(pairs, share)]
        corpus.write_text("".join(lines))
        run = lm.train("tiny", data=corpus, out=corpus.with_suffix(""), overrides=overrides)
        templates: Any = {"prompt": "{source}" + CUE, "answer": " {target}"}
        decoders[share] = lm.score(run.path, pairs=test, generate=True, **templates)

    print("| Model | BLEU (95% interval) | chrF | Its first answer |\n|---|---|---|---|")
    for share, scores in decoders.items():
        print_row(f"Decoder, {share:.0%} ({round(share * len(pairs)):,} pairs)", scores)
    print_row("Encoder-decoder", translator_scores)
    draw(decoders, translator_scores, options.out / "bleu.png")
    print(f"\nThe figure is {options.out / 'bleu.png'}")


if __name__ == "__main__":
    try:
        main()
    except (lm.UserError, UnicodeError) as error:
        raise SystemExit(f"Error: {error}") from None
