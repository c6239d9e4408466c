"""Beam search: keep the few likeliest texts so far, and at each step, their likeliest successors.

It is Transformers' search, with `early_stopping=False`. A beam is a list of slots in the KV cache,
so when one beam replaces another, no key is copied.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from lm.config.model import ModelConfig
from lm.inference import programs
from lm.inference.capacity import Demand
from lm.inference.pool import Pool
from lm.inference.programs import Candidates
from lm.inference.requests import GenerationRequest, Progress, Sampling
from lm.inference.sampling import stack_rules
from lm.inference.sequences import SequenceState, seen_tokens
from lm.inference.tables import Slots
from lm.tokenizer.base import Tokenizer


class Beam(NamedTuple):
    score: float
    state: SequenceState


class BeamSearch:
    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer, config: ModelConfig):
        first = SequenceState(request, tokenizer, config)
        first.request = replace(request, max_tokens=first.steps_left)  # A full context ends it.
        self.request = request
        self._demand = first.demand(request.beams)
        # With this many candidates, enough are left even if every beam could end in every way.
        self.candidate_count = (1 + len(tokenizer.end_ids)) * request.beams
        self.beams = [Beam(0.0, first)]
        self._finished: list[Beam] = []

    def demand(self) -> Demand:
        return self._demand

    def start(self, slots: Slots) -> None:
        [(_, first)] = self.beams
        first.start(slots)
        first.slots, self._spare = np.split(first.slots, [len(first.window)])

    def is_running(self) -> bool:
        return bool(self.beams)

    def progress(self) -> Progress:
        """No text is certain until the search ends."""
        if self.beams:
            return Progress()
        answer = self._finished[0].state.result()
        return Progress(answer.text, answer=answer)

    def advance(self, candidates: Candidates) -> None:
        """`candidates` has a row for each of `beams`."""
        width = self.request.beams
        parents = self.beams
        self.beams = []
        totals = np.array([beam.score for beam in parents])[:, None] + candidates.scores
        # Each token lowers a sum, so without this divisor, the shortest text would win.
        divisor = (len(parents[0].state.logprobs) + 1) ** self.request.length_penalty
        best = np.argsort(-totals, axis=None, kind="stable")[: self.candidate_count]
        for rank, index in enumerate(best):
            if len(self.beams) == width:
                break
            parent, choice = divmod(int(index), totals.shape[1])
            state = parents[parent].state.fork()
            state.accept(
                int(candidates.tokens[parent, choice]), float(candidates.logprobs[parent, choice])
            )
            if not state.finish_reason:
                state.slots = np.append(state.slots, self._spare[0])
                self._spare = self._spare[1:]
                self.beams.append(Beam(totals[parent, choice], state))
            elif rank < width:
                self._finished.append(Beam(totals[parent, choice] / divisor, state))

        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[:width]
        is_full = len(self._finished) == width
        if is_full and self.beams and self.beams[0].score / divisor <= self._finished[-1].score:
            self.beams = []


def step(pool: Pool, searches: list[BeamSearch]) -> None:
    replica = pool.replica
    states = [beam.state for search in searches for beam in search.beams]
    inputs = replica.put(pool.step_inputs([state.next_part(1) for state in states]))
    samplings = [state.request.sampling for state in states]
    rows = len(inputs.tokens)
    rules = stack_rules(samplings + [Sampling()] * (rows - len(states)))
    seen: Any = None
    if any(sampling.repetition_penalty != 1 for sampling in samplings):
        seen = seen_tokens(states, rows, replica.vocab_size)
    count = min(max(search.candidate_count for search in searches), replica.vocab_size)
    found = jax.device_get(replica.run(programs.search, pool.layers, inputs, rules, seen, count))
    ends = np.cumsum([len(search.beams) for search in searches])
    for search, end in zip(searches, ends, strict=True):
        search.advance(Candidates(*(part[end - len(search.beams) : end] for part in found)))
