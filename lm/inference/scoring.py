"""Scoring: the log-probability of given tokens, with logits taken only where they count."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from lm.errors import UserError
from lm.inference import programs
from lm.inference.pool import Pool
from lm.inference.requests import Score, ScoreRequest
from lm.inference.tables import Slots

LOGITS_AT_ONCE = (16, 64, 256)


@dataclass(frozen=True)
class ScoringPass:
    """A part of a request that fits the context."""

    index: int
    inputs: tuple[int, ...]
    targets: tuple[int, ...]  # what follows each of the last inputs
    is_last: bool
    source: tuple[int, ...] = ()  # for an encoder

    @property
    def slots(self) -> int:
        return len(self.inputs) + len(self.source)


def windows(
    index: int, request: ScoreRequest, context: int, source: tuple[int, ...] = ()
) -> Iterator[ScoringPass]:
    """Covers each scored token once, with as much of the text before it as its window holds."""
    if source and request.scored > context:
        raise UserError(
            f"A target has {request.scored:,} tokens, and the context holds {context:,}."
        )
    tokens = request.tokens
    stride = min(request.stride or context, context)
    done = len(tokens) - request.scored
    while done < len(tokens):
        end = min(len(tokens), max(done + stride, context + 1))
        inputs = tokens[max(0, end - 1 - context) : end - 1]
        yield ScoringPass(index, inputs, tokens[done:end], end == len(tokens), source)
        done = end


def score(pool: Pool, parts: Sequence[ScoringPass]) -> Iterator[tuple[ScoringPass, Score]]:
    """`parts` are sorted by their inputs. They are run a cacheful at a time."""
    waiting = deque(parts)
    while waiting:
        batch: list[ScoringPass] = []
        places: list[Slots] = []
        pool.clear()  # A shared prefix's activations last for one batch only.
        while waiting and len(batch) < pool.plan.rows:
            window = waiting[0]
            if (slots := pool.place(window.inputs, window.slots, window.source)) is None:
                break
            batch.append(waiting.popleft())
            places.append(slots[: len(window.inputs)][-len(window.targets) :])
        targets = np.concatenate([window.targets for window in batch])
        logprobs, hits = _look_up(pool, np.concatenate(places), targets)
        ends = np.cumsum([len(window.targets) for window in batch])
        for window, end in zip(batch, ends, strict=True):
            own = slice(end - len(window.targets), end)
            found = Score(
                logprob=float(logprobs[own].sum()),
                token_count=len(window.targets),
                greedy=bool(hits[own].all()),
                last_greedy=bool(hits[end - 1]),
            )
            yield window, found


def _look_up(
    pool: Pool, places: Slots, targets: Int[np.ndarray, " count"]
) -> tuple[Float[np.ndarray, " count"], Bool[np.ndarray, " count"]]:
    """Of each target, after the token in its place: the log-probability, and whether it is best."""
    chosen, results = [], []
    for slots, x in pool.prefill(programs.forward, places):
        rows = np.full(pool.plan.slots + 1, -1)
        rows[slots] = np.arange(len(slots))
        here = np.flatnonzero(rows[places] >= 0)
        for start in range(0, len(here), LOGITS_AT_ONCE[-1]):
            some = here[start : start + LOGITS_AT_ONCE[-1]]
            size = next(size for size in LOGITS_AT_ONCE if size >= len(some))
            padded = np.resize(some, size)
            chosen.append(padded)
            results.append(pool.replica.score(x, rows[places[padded]], targets[padded]))
    logprobs = np.zeros(len(targets))
    hits = np.zeros(len(targets), bool)
    for some, result in zip(chosen, jax.device_get(results), strict=True):
        logprobs[some], hits[some] = result
    return logprobs, hits


def combine(parts: Sequence[tuple[ScoringPass, Score]]) -> Score:
    """The score of a request, from those of all its windows."""
    return Score(
        logprob=sum((part.logprob for _, part in parts), 0.0),
        token_count=sum(part.token_count for _, part in parts),
        greedy=all(part.greedy for _, part in parts),
        last_greedy=all(part.last_greedy for window, part in parts if window.is_last),
    )
