"""How often each kind of 95% interval holds the true score.

    python -m bench.coverage [DATA_FOLDER] [--only WORD]

A population is a table of per-row statistics, whose own score is the truth. Samples are drawn from
it with replacement, and go through the code that lm's commands use. docs/uncertainty.md has the
results. With no folder, only the synthetic populations are run.
"""

import csv
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from jaxtyping import Float, Int
from scipy import stats

from lm.evaluation import classification, intervals, likelihood, measures, metrics
from lm.evaluation.intervals import Statistics
from lm.evaluation.measures import Measure
from lm.inference.requests import ScoreRequest

REQUIRED = 0.93
AMPLE = 0.97  # A first batch of trials with this coverage needs no more.
POPULATION = 20_000  # rows in a synthetic population
ROUNDING = 1e-9
FEWEST_GIVEN = 0.1  # Where a smaller share of samples gets an interval, too few do to measure it.
Ends = dict[str, Sequence[float] | None]


class Case(NamedTuple):
    kind: str
    population: str
    sizes: Sequence[int]
    truths: dict[str, float]
    sample: Callable[[np.random.Generator, int], Ends]


class Coverage(NamedTuple):
    covered: int
    given: int  # the samples that got an interval
    trials: int


def simulate(case: Case, size: int, trials: int, seed: int) -> dict[str, Coverage]:
    random = np.random.default_rng([seed, size, zlib.crc32(case.population.encode())])
    samples = [case.sample(random, size) for _ in range(trials)]
    found = {}
    for name, truth in case.truths.items():
        given = [ends for sample in samples if (ends := sample[name])]
        covered = sum(low - ROUNDING <= truth <= high + ROUNDING for low, high in given)
        found[name] = Coverage(covered, len(given), trials)
    return found


def measured(case: Case, size: int, trials: int, seed: int) -> dict[str, Coverage]:
    """A fifth of the trials are enough where coverage is far above what is required."""
    first = simulate(case, size, trials // 5, seed)
    if all(covered >= AMPLE * given for covered, given, _ in first.values()):
        return first
    rest = simulate(case, size, trials - trials // 5, seed + 1)
    return {name: Coverage(*np.add(first[name], rest[name]).tolist()) for name in first}


def least_coverage_of_accuracy(size: int) -> float:
    """This is exact: the worst true accuracy lies just outside an end of some interval."""
    hits = np.arange(size + 1)
    lows, highs = np.array([intervals.clopper_pearson(k, size) for k in range(size + 1)]).T / 100
    truths = np.concatenate([lows - ROUNDING, highs + ROUNDING]).clip(0, 1)[:, None]
    holds = (lows <= truths) & (truths <= highs)
    return float((stats.binom.pmf(hits, size, truths) * holds).sum(axis=1).min())


def of_measure(
    kind: str, name: str, sizes: Sequence[int], first: Measure, second: Measure | None = None
) -> Case:
    """The case of one measure, or if there is a second, of their paired difference."""

    def sample(random: np.random.Generator, size: int) -> Ends:
        rows = random.integers(len(first.statistics), size=size)
        if second is None:
            return {"": intervals.listed(first.take(rows).interval())}
        return {"": intervals.listed(measures.paired_interval(first.take(rows), second.take(rows)))}

    if second is None:
        return Case(kind, name, sizes, {"": first.value}, sample)
    return Case(f"{kind}, paired", name, sizes, {"": first.value - second.value}, sample)


def of_documents(name: str, *sources: Statistics, weights: Sequence[float] = ()) -> Case:
    """`lm score` on equally many documents from each source. A row is nats, tokens and bytes."""

    def scored(samples: Sequence[Statistics]) -> dict[str, Any]:
        sums = [likelihood.Sums(len(rows), rows) for rows in samples]
        found = [likelihood.Likelihood(each, each) for each in sums]
        return dict(likelihood.summarise(found, weights))

    def sample(random: np.random.Generator, size: int) -> Ends:
        samples = [rows[random.integers(len(rows), size=size)] for rows in sources]
        return dict(scored(samples)["intervals"])

    means = np.array([rows.mean(axis=0) for rows in sources])
    totals = (weights / means[:, 1]) @ means if weights else means.sum(axis=0)
    nats, tokens, text_bytes = totals
    truths = {"loss": nats / tokens, "bits_per_byte": nats / text_bytes / np.log(2)}
    return Case("lm score", name, (30, 60, 200, 1000), truths, sample)


def of_stream(name: str, losses: Sequence[Float[np.ndarray, " words"]], context: int) -> Case:
    """`lm score` on a run's validation set, whose windows are cut from a stream of documents."""

    def sample(random: np.random.Generator, size: int) -> Ends:
        chosen = [losses[n] for n in random.integers(len(losses), size=size)]
        stream = np.concatenate(chosen)
        starts = np.arange(0, len(stream), context)
        ends = np.cumsum([len(document) for document in chosen]) - 1
        # Two tokens stand for each window. The first is 1, for end-of-text, if a document ends
        # inside the window, and the second is 1 if a document ends at its last token.
        marks = np.zeros((len(starts), 2), int)
        marks[ends // context, (ends % context == context - 1).astype(int)] = 1
        windows = (
            likelihood.ScoredWindow(ScoreRequest((0, *mark), 2), 0) for mark in marks.tolist()
        )
        closes = [window.ends_document for window in likelihood.grouped_by_document(windows, 1)]
        opens = starts[[True, *closes[:-1]]]
        sizes = np.diff(opens, append=len(stream))
        rows = np.column_stack([np.add.reduceat(stream, opens), sizes, sizes])
        sums = likelihood.Sums(len(rows), rows)
        return dict(likelihood.summarise([likelihood.Likelihood(sums, sums)])["intervals"])

    return Case("lm score", name, (150, 300), {"loss": np.concatenate(losses).mean()}, sample)


def of_classifier(name: str, shares: Sequence[float], said: Float[np.ndarray, "true said"]) -> Case:
    """`shares` has each label's frequency, and `said` the chance of each answer to each label."""
    count = len(shares)
    cells = np.array(shares)[:, None] / sum(shares) * said
    totals = np.concatenate([cells.diagonal(), cells.sum(axis=1), cells.sum(axis=0)])
    truths = {"f1": classification.f1(totals), "matthews": classification.matthews(totals)}

    @cache  # Small samples repeat.
    def ends(counts: tuple[int, ...]) -> Ends:
        true, answers = np.divmod(np.arange(cells.size).repeat(counts), count)
        labels = [str(label) for label in range(count)]
        return dict(classification.summarise(np.eye(count)[answers], true, labels)["intervals"])

    def sample(random: np.random.Generator, size: int) -> Ends:
        return ends(tuple(random.multinomial(size, cells.ravel()).tolist()))

    if count == 2:
        sizes = [1, 10, 50, 500]
    elif count <= 10:
        sizes = [10, 50, 300]
    else:
        sizes = [10, 800]
    return Case("classifier", name, sizes, {k: float(v) for k, v in truths.items()}, sample)


def classifiers() -> Iterator[Case]:
    def confusion(recalls: Sequence[float]) -> Float[np.ndarray, "true said"]:
        hits = np.array(recalls)[:, None]
        return np.where(np.eye(len(hits)), hits, (1 - hits) / (len(hits) - 1))

    yield of_classifier("even labels, 90% right", [1, 1], confusion([0.9, 0.9]))
    yield of_classifier("even labels, 99% right", [1, 1], confusion([0.99, 0.99]))
    yield of_classifier("guessing", [1, 2], confusion([0.5, 0.5]))
    yield of_classifier("a label in 5% of rows", [19, 1], confusion([0.98, 0.6]))
    yield of_classifier("nearly constant answers", [7, 3], confusion([0.99, 0.03]))
    yield of_classifier("3 labels, one in 4% of rows", [16, 8, 1], confusion([0.95, 0.9, 0.4]))
    yield of_classifier("40 even labels, 70% right", [1] * 40, confusion([0.7] * 40))
    zipf = (1 / np.arange(1, 11)).tolist()
    yield of_classifier(
        "10 labels by Zipf's law", zipf, confusion(np.linspace(0.95, 0.4, 10).tolist())
    )


def synthetic() -> Iterator[Case]:
    random = np.random.default_rng(0)
    n = POPULATION

    def documents(spread: float, losses: Float[np.ndarray, " n"], median: int = 300) -> Statistics:
        tokens = np.ceil(median * np.sort(random.lognormal(0, spread, n)))
        return np.column_stack([tokens * losses, tokens, tokens * random.normal(4, 0.3, n)])

    even = documents(0.3, random.normal(3, 0.3, n))
    skewed = documents(1.5, random.gamma(40, 3 / 40, n))
    yield of_documents("even lengths", even)
    yield of_documents("lognormal lengths, sigma 1.5", skewed)
    easier = random.gamma(40, 3 / 40, n) * np.linspace(1.15, 0.85, n)
    yield of_documents("longer documents are easier", documents(1, easier))
    yield of_documents("longer documents are easier, sigma 1.5", documents(1.5, easier))
    tuned = documents(0.5, random.lognormal(-3, 1, n), median=12)
    yield of_documents("tuned answers, lognormal loss", tuned)
    slips = np.where(random.random(n) < 0.04, random.exponential(1, n), 0.002)
    yield of_documents("tuned answers, 4% wrong", documents(0.3, slips, median=5))
    yield of_documents("two sources", even * [0.5, 1, 1], skewed)
    yield of_documents("two sources, weighted 3 to 1", even * [0.5, 1, 1], skewed, weights=(3, 1))

    sizes = (1, 5, 20, 100, 300)
    ease = random.random(n)
    for name, changed in {"1% of rows redrawn": 0.01, "30% of rows redrawn": 0.3}.items():
        other = np.where(random.random(n) < changed, 0.8 * random.random(n), ease)
        hits = [measures.accuracy((each < 0.5).tolist()) for each in (ease, other)]
        yield of_measure("accuracy", name, sizes, *hits)
        scores = [measures.percentage(each.tolist()) for each in (ease, other)]
        yield of_measure("mean", name, sizes, *scores)
    for name, (a, b) in {"beta(1, 8)": (1, 8), "beta(0.3, 3)": (0.3, 3)}.items():
        yield of_measure("mean", name, sizes, measures.percentage(random.beta(a, b, n).tolist()))
    chance = measures.percentage(np.where(ease < 0.01, 1 / 3, 1 / 4).tolist())
    yield of_measure("mean", "chance, with 1% of rows unlike the rest", sizes, chance)
    surest = [
        measures.confident_accuracy(
            (random.random(n) < top * ease**20).tolist(), ease.tolist(), 0.01
        )
        for top in (0.7, 0.3)
    ]
    yield of_measure("surest 1%", "accuracy rises with confidence", (1000, 3610), surest[0])
    yield of_measure("surest 1%", "accuracy rises with confidence", (1000, 3610), *surest)
    yield from classifiers()


def read(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def word_losses(texts: Sequence[str], bigram: float) -> list[Float[np.ndarray, " words"]]:
    """Each word's loss under a mixture of unigrams and bigrams, counted on all the other words.

    That is cheap, and keeps the real lengths of documents and the real drift of their subjects.
    """
    split = [re.findall(r"\w+|\S", text) for text in texts]
    ids: dict[str, int] = {}
    words = np.array([ids.setdefault(word, len(ids)) for word in chain(*split)])

    def other_occurrences(keys: Int[np.ndarray, " words"]) -> Int[np.ndarray, " words"]:
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return np.asarray(counts[inverse] - 1)

    before = np.roll(words, 1)
    alone = (other_occurrences(words) + 1) / (len(words) + len(ids))
    after = other_occurrences(before * len(ids) + words) / np.maximum(1, other_occurrences(before))
    losses = -np.log((1 - bigram) * alone + bigram * after)
    return np.split(losses, np.cumsum([len(each) for each in split])[:-1])


def real_losses(data: Path) -> Iterator[Case]:
    def documents(texts: Sequence[str], bigram: float = 0.7) -> Statistics:
        pairs = zip(word_losses(texts, bigram), texts, strict=True)
        return np.array([[x.sum(), len(x), len(text.encode())] for x, text in pairs if len(x)])

    stories = (data / "corpora/tinystories.txt").read_text("utf-8").split("<|endoftext|>")
    answers = [row["response"] for row in read(data / "supervised/dolly/train.jsonl")]
    pages = [row["page"] for row in read(data / "benchmarks/wikitext2/test.jsonl")]
    novels = [path.read_text("utf-8") for path in sorted(data.glob("corpora/novels/*.txt"))]
    yield of_documents("TinyStories", documents(stories))
    yield of_stream("TinyStories in windows of 128", word_losses(stories[:-1], 0.7), 128)
    yield of_documents("Dolly's answers", documents(answers))
    yield of_documents("WikiText-2", documents(pages))
    yield of_documents("novels", documents(novels))

    sizes = (30, 60, 200, 1000)
    for name, texts in {"WikiText-2": pages, "Dolly's answers": answers}.items():
        models = [documents(texts, bigram) * [-1, 1, 1] for bigram in (0.7, 0.3)]
        words = [measures.perplexity(m[:, 0].tolist(), m[:, 1].tolist()) for m in models]
        bits = [measures.bits(m[:, 0].tolist(), m[:, 2].tolist()) for m in models]
        yield of_measure("perplexity", name, sizes, words[0])
        yield of_measure("perplexity", name, sizes, *words)
        yield of_measure("bits a byte", name, sizes, *bits)
    gpt2 = np.array([row["logprob"] for row in read(data / "reference-gpt2/lambada.jsonl")])
    noisy = gpt2 * np.random.default_rng(0).lognormal(0.1, 0.4, len(gpt2))
    both = [measures.perplexity(each.tolist(), [1] * len(gpt2)) for each in (gpt2, noisy)]
    yield of_measure("perplexity", "LAMBADA, GPT-2", sizes, both[0])
    yield of_measure("perplexity", "LAMBADA, GPT-2 and a noisy copy", sizes, *both)


def generations(data: Path, task: str) -> list[str]:
    return [row["generation"] for row in read(data / f"reference-gpt2/{task}.jsonl")]


def real_answers(data: Path) -> Iterator[Case]:
    sizes = (1, 5, 20, 100, 300)
    questions = zip(
        generations(data, "nq_open"),
        read(data / "benchmarks/nq_open/validation.jsonl"),
        strict=False,
    )
    f1 = [max(metrics.word_f1(said, a) for a in row["answer"]) for said, row in questions]
    yield of_measure("mean", "Natural Questions' F1, GPT-2", sizes, measures.percentage(f1))

    stories = read(data / "benchmarks/coqa/validation.jsonl")
    gold = [story["answers"]["input_text"] for story in stories]
    people = [story["additional_answers"]["0"]["input_text"] for story in stories]
    coqa = [
        measures.percentage(
            [sum(map(metrics.word_f1, *pair)) for pair in zip(said, gold, strict=True)],
            [len(turns) for turns in gold],
        )
        for said in (people, [["yes"] * len(turns) for turns in gold])
    ]
    yield of_measure("mean", "CoQA's F1, a person", sizes, coqa[0])
    yield of_measure("mean", "CoQA's F1, always yes", sizes, coqa[1])
    yield of_measure("mean", "CoQA's F1, those two", sizes, *coqa)

    articles = read(data / "benchmarks/cnn_dailymail/test.csv")

    def rouge_of_three_sentences(row: dict[str, Any], start: int) -> dict[str, float]:
        summary = "\n".join(metrics.sentences(row["article"])[start : start + 3])
        return metrics.rouge(summary, row["highlights"])

    first = [rouge_of_three_sentences(row, 0) for row in articles]
    later = [rouge_of_three_sentences(row, 3) for row in articles]
    for kind in ("rouge1", "rouge2"):
        rouge = [measures.percentage([row[kind] for row in rows]) for rows in (first, later)]
        yield of_measure("mean", f"{kind}, lead-3", sizes, rouge[0])
        yield of_measure("mean", f"{kind}, lead-3 and the next 3", sizes, *rouge)


def real_translations(data: Path) -> Iterator[Case]:
    pairs = [row["translation"] for row in read(data / "benchmarks/wmt14_fr_en/test.jsonl")]
    french = [pair["fr"] for pair in pairs]
    english = [pair["en"] for pair in pairs]
    said = generations(data, "wmt14_fr_en")
    gpt2 = metrics.translation_measures(said, english[: len(said)])
    copy = metrics.translation_measures(french, english)
    groups = [row["references"] for row in read(data / "supervised/e2e/test.jsonl")]
    groups = [group for group in groups if len(group) > 2]
    # The first two references stand for two people's answers, and are scored against the rest.
    references = [group[2:] for group in groups]
    one = metrics.translation_measures([group[0] for group in groups], references)
    two = metrics.translation_measures([group[1] for group in groups], references)
    sizes = (10, 20, 200)
    for name, kind in {"bleu": "BLEU", "chrf": "chrF"}.items():
        yield of_measure(kind, "WMT-14, GPT-2", sizes, gpt2[name])
        yield of_measure(kind, "WMT-14, copy the source", sizes, copy[name])
        yield of_measure(kind, "E2E, a person", sizes, one[name])
        yield of_measure(
            kind, "WMT-14, those two", sizes, gpt2[name], copy[name].take(range(len(said)))
        )
        yield of_measure(kind, "E2E, two people", sizes, one[name], two[name])


def main(
    data: Annotated[Path | None, typer.Argument(help="The folder of test data.")] = None,
    only: Annotated[str, typer.Option(help="A pattern for the kinds to run.")] = "",
    trials: Annotated[int, typer.Option(min=5, help="Samples of each size.")] = 2500,
    seed: int = 1,
) -> None:
    exact = min(map(least_coverage_of_accuracy, [*range(1, 101), 500]))
    print(f"Accuracy, exactly, at 1 to 100 rows and 500: {exact:.1%} or more\n")
    print("| Kind | Population | Rows: coverage, % (samples with an interval, if not all) |")
    print("|---|---|---|")
    least = exact
    real = [real_losses(data), real_answers(data), real_translations(data)] if data else []
    for case in chain(synthetic(), *real):
        if not re.search(only, case.kind):
            continue
        found = {size: measured(case, size, trials, seed) for size in case.sizes}
        for name in case.truths:
            cells = []
            for size, each in found.items():
                covered, given, drawn = each[name]
                if given >= FEWEST_GIVEN * drawn:
                    least = min(least, covered / given)
                    note = f" ({given / drawn:.0%})" if given < 0.995 * drawn else ""
                    cells.append(f"{size}: {100 * covered / given:.1f}{note}")
            kind = f"{case.kind}, {name}" if name else case.kind
            print(f"| {kind} | {case.population} | {'; '.join(cells)} |", flush=True)
    print(f"\nThe least is {least:.1%}.")
    if least < REQUIRED:
        raise SystemExit(f"That is under {REQUIRED:.0%}.")


if __name__ == "__main__":
    typer.run(main)
