"""Contamination: which of a benchmark's 8-grams also occur in a training corpus.

The benchmark's 8-grams are held as 64-bit hashes and the corpus streams past them, so memory
depends on the benchmark alone.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from jaxtyping import UInt64

from lm.evaluation.task import Benchmark
from lm.tokenizer.base import chunks

NGRAM_WORDS = 8
_WORD = re.compile(r"[^\W_]+")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Overlap:
    sources: Sequence[str]
    ngrams: int
    found: int
    rows: frozenset[int]  # those with at least one 8-gram in the corpus


def find_overlap(
    benchmarks: Sequence[Benchmark], sources: Sequence[str], documents: Iterable[Iterable[str]]
) -> dict[str, Overlap]:
    """By task name. Each document is its text in pieces."""
    words = {
        benchmark.task.name: {
            case.row: _WORD.findall(benchmark.task.text(case.example).lower())
            for case in benchmark.cases
        }
        for benchmark in benchmarks
    }
    vocabulary = sorted({word for rows in words.values() for row in rows.values() for word in row})
    random_codes = np.random.default_rng(0).integers(1, 2**63, len(vocabulary))
    codes = dict(zip(vocabulary, random_codes.tolist(), strict=True))

    def hashes(text: list[str]) -> UInt64[np.ndarray, " ngrams"]:
        coded = np.fromiter(map(codes.get, text, repeat(0)), np.uint64, len(text))
        total = np.zeros(max(0, len(text) - NGRAM_WORDS + 1), np.uint64)
        for offset in range(NGRAM_WORDS):
            total = total * _MULTIPLIER + coded[offset : offset + len(total)]
        return total

    ngrams = {task: {n: hashes(row) for n, row in rows.items()} for task, rows in words.items()}
    wanted = np.unique(np.concatenate([row for rows in ngrams.values() for row in rows.values()]))
    found = np.zeros(len(wanted), bool)
    for pieces in documents if len(wanted) else ():
        text: list[str] = []
        for chunk in chunks(pieces):
            text = text[1 - NGRAM_WORDS :] + _WORD.findall(chunk.lower())
            seen = hashes(text)
            places = np.searchsorted(wanted, seen).clip(max=len(wanted) - 1)
            found[places[wanted[places] == seen]] = True

    overlaps = {}
    for task, rows in ngrams.items():
        hits = {n: int(found[np.searchsorted(wanted, row)].sum()) for n, row in rows.items()}
        overlapping = frozenset(n for n, count in hits.items() if count)
        overlaps[task] = Overlap(
            sources, sum(map(len, rows.values())), sum(hits.values()), overlapping
        )
    return overlaps
