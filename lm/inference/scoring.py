"""Scoring: the log-probability of given tokens, with logits taken only where they count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lm.inference.packing import Row, as_arrays, batches, pack
from lm.inference.replica import Replica
from lm.inference.requests import Score, ScoreRequest

ROW_TOKENS = 384  # Longer rows waste attention on sequences that cannot see each other.
LOGITS_AT_ONCE = 256


@dataclass(frozen=True)
class Window:
    """A part of a request that fits the context."""

    index: int
    inputs: tuple[int, ...]
    targets: tuple[int, ...]  # what follows each of the last inputs
    is_last: bool


def windows(index: int, request: ScoreRequest, context: int) -> Iterator[Window]:
    """Covers each scored token once, with as much of the text before it as its window holds."""
    tokens, stride = request.tokens, min(request.stride or context, context)
    done = len(tokens) - request.scored
    while done < len(tokens):
        end = min(len(tokens), max(done + stride, context + 1))
        inputs = tokens[max(0, end - 1 - context) : end - 1]
        yield Window(index, inputs, tokens[done:end], end == len(tokens))
        done = end


def plan(parts: Sequence[Window], most_sequences: int, most_tokens: int) -> list[list[Row[Window]]]:
    def joins(row: Row[Window], _: Window, shared: int, new: int) -> bool:
        limit = max(ROW_TOKENS, 2 * shared if shared > new else 0)
        return len(row.items) < most_sequences and len(row) + new <= limit

    rows = pack([(window, window.inputs) for window in parts], joins)
    return list(batches(rows, most_sequences, most_tokens))


def score(replica: Replica, rows: Sequence[Row[Window]]) -> Iterator[tuple[Window, Score]]:
    arrays = as_arrays(rows)
    x, _ = replica.prefill(arrays)
    places: list[int] = []
    targets: list[int] = []
    for n, row in enumerate(rows):
        for window, path in zip(row.items, row.paths, strict=True):
            places += [n * arrays.shape[2] + slot for slot in path[-len(window.targets) :]]
            targets += window.targets

    logprobs, best = np.zeros(len(targets)), np.zeros(len(targets), np.int32)
    for start in range(0, len(targets), LOGITS_AT_ONCE):
        part = slice(start, start + LOGITS_AT_ONCE)
        prediction = replica.predict(x, places[part])
        logprobs[part] = replica.logprobs_of(prediction, targets[part])
        best[part] = np.asarray(prediction.best)[: len(targets[part])]

    hits, start = np.equal(best, targets), 0
    for window in (window for row in rows for window in row.items):
        end = start + len(window.targets)
        logprob, greedy = float(logprobs[start:end].sum()), bool(hits[start:end].all())
        yield window, Score(logprob, end - start, greedy, bool(hits[end - 1]))
        start = end


def combine(parts: Sequence[tuple[Window, Score]]) -> Score:
    """The score of a request, from those of all its windows."""
    return Score(
        logprob=sum((part.logprob for _, part in parts), 0.0),
        token_count=sum(part.token_count for _, part in parts),
        greedy=all(part.greedy for _, part in parts),
        last_greedy=all(part.last_greedy for window, part in parts if window.is_last),
    )
