"""Scoring: the log-probability of given tokens, with logits taken only where they count."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from lm.errors import UserError
from lm.inference import programs
from lm.inference.pool import Pool
from lm.inference.requests import RankedToken, Score, ScoreRequest
from lm.inference.sampling import Ranks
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
        logprobs, hits = _look_up(pool, programs.score, np.concatenate(places), targets)
        ends = np.cumsum([len(window.targets) for window in batch])
        for window, end in zip(batch, ends, strict=True):
            own = slice(end - len(window.targets), end)
            found = Score(
                logprob=float(logprobs[own].sum(dtype=np.float64)),
                token_count=len(window.targets),
                greedy=bool(hits[own].all()),
                last_greedy=bool(hits[end - 1]),
            )
            yield window, found


def rank(pool: Pool, places: Slots, targets: Sequence[int]) -> list[RankedToken]:
    """Runs all that `pool` has placed, and ranks each target after the token in its place."""
    found = Ranks(*_look_up(pool, programs.rank, places, np.array(targets, np.int32)))
    return [ranked_token(found, row, token) for row, token in enumerate(targets)]


def ranked_token(ranks: Ranks, row: int, token: int) -> RankedToken:
    best = list(
        zip(ranks.best_tokens[row].tolist(), ranks.best_logprobs[row].tolist(), strict=True)
    )
    # Clients compare the two values to tell a greedy token, so they must not differ by rounding.
    return RankedToken(token, dict(best).get(token, float(ranks.logprobs[row])), best)


def _look_up(
    pool: Pool, program: Callable[..., Any], places: Slots, targets: Int[np.ndarray, " count"]
) -> list[Any]:
    """Each of the program's results, with a row for each target after the token in its place."""
    chosen, results = [], []
    most = LOGITS_AT_ONCE[-1]
    for slots, x in pool.prefill(programs.forward, places):
        rows = np.full(pool.plan.slots + 1, -1)
        rows[slots] = np.arange(len(slots))
        here = np.flatnonzero(rows[places] >= 0)
        # An open pool's programs are all compiled ahead, so it has one for each size of chunk.
        sizes = [min(len(slots), most)] if pool.plan.is_open else LOGITS_AT_ONCE
        for start in range(0, len(here), sizes[-1]):
            some = here[start : start + sizes[-1]]
            padded = np.resize(some, next(size for size in sizes if size >= len(some)))
            chosen.append(padded)
            results.append(pool.replica.look_up(program, x, rows[places[padded]], targets[padded]))
    _, order = np.unique(np.concatenate(chosen), return_index=True)
    return [np.concatenate(parts)[order] for parts in zip(*jax.device_get(results), strict=True)]


def combine(parts: Sequence[tuple[ScoringPass, Score]]) -> Score:
    """The score of a request, from those of all its windows."""
    return Score(
        logprob=sum((part.logprob for _, part in parts), 0.0),
        token_count=sum(part.token_count for _, part in parts),
        greedy=all(part.greedy for _, part in parts),
        last_greedy=all(part.last_greedy for window, part in parts if window.is_last),
    )
