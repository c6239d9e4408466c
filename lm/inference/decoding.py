"""Generating with continuous batching (Yu et al. 2022): a waiting request takes each free row.

Prefill runs all of a prompt but its last token. From there on, every row is alike: a step takes
its newest token and draws the next, on the device, where the next step finds it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from lm.config.model import ModelConfig
from lm.inference import programs
from lm.inference.capacity import Demand
from lm.inference.pool import Pool
from lm.inference.requests import Generation, GenerationRequest, Sampling
from lm.inference.sampling import random_key, stack_rules
from lm.inference.sequences import SequenceState, seen_tokens
from lm.inference.tables import Slots
from lm.tokenizer.base import Tokenizer

# Between two visits to the host. A row that ends wastes the rest, and stop strings end rows often.
STEPS_AT_ONCE = 8
STEPS_WITH_STOP_STRINGS = 2
# A prefill reads all the weights however little it has to do, so it waits for this share of rows.
FREE_ROWS_FOR_PREFILL = 1 / 4


class Decodable(Protocol):
    """One request: a sample, or a beam search."""

    index: int

    def demand(self) -> Demand: ...
    def start(self, slots: Slots) -> None: ...
    def is_running(self) -> bool: ...

    def result(self) -> Generation | None:
        """None if it has only filled its slots, and is to be started again."""


J = TypeVar("J", bound=Decodable)


def run(
    pool: Pool, jobs: Sequence[J], step: Callable[[Pool, list[J]], None]
) -> Iterator[list[tuple[int, Generation]]]:
    """After each `step`, yields the answers that it finished, with their indices."""
    waiting = deque(jobs)
    free_rows = pool.plan.rows
    running: dict[J, tuple[Slots, int]] = {}
    while waiting or running:
        if free_rows >= FREE_ROWS_FOR_PREFILL * pool.plan.rows:
            while waiting and (demand := waiting[0].demand()).rows <= free_rows:
                if (slots := pool.place(demand.prompt[:-1], demand.slots, demand.source)) is None:
                    break
                job = waiting.popleft()
                free_rows -= demand.rows
                job.start(slots)
                running[job] = slots, demand.rows
            for _ in pool.prefill(programs.prefill):
                pass  # Only the cache is wanted.

        step(pool, list(running))
        finished = []
        for job in [job for job in running if not job.is_running()]:
            slots, rows = running.pop(job)
            pool.release(slots)
            free_rows += rows
            if answer := job.result():
                finished.append((job.index, answer))
            else:
                waiting.appendleft(job)
        yield finished


class Draw:
    """A request whose tokens are drawn one by one, or greedily chosen."""

    def __init__(
        self, index: int, request: GenerationRequest, tokenizer: Tokenizer, config: ModelConfig
    ):
        self.index = index
        self.key = random_key(request)
        self.state = SequenceState(request, tokenizer, config)

    def demand(self) -> Demand:
        self.state.slide()
        return self.state.demand()

    def start(self, slots: Slots) -> None:
        self.state.start(slots)

    def is_running(self) -> bool:
        return self.state.steps_left > 0

    def result(self) -> Generation | None:
        return self.state.result() if self.state.finish_reason else None


class DrawingStep:
    """Takes a few steps, and then fetches their ids. One program serves all of `requests`."""

    def __init__(self, requests: Sequence[GenerationRequest], streams: bool = False):
        self._is_random = any(request.sampling.temperature for request in requests)
        self._penalises = any(request.sampling.repetition_penalty != 1 for request in requests)
        if streams:
            self._steps = 1
        elif any(request.stop for request in requests):
            self._steps = STEPS_WITH_STOP_STRINGS
        else:
            self._steps = STEPS_AT_ONCE

    def __call__(self, pool: Pool, jobs: list[Draw]) -> None:
        replica = pool.replica
        states = [job.state for job in jobs]
        steps = min(self._steps, max(state.steps_left for state in states))
        parts = [state.next_part(steps) for state in states]
        inputs = replica.put(pool.step_inputs(parts))
        rows = len(inputs.tokens)
        padding = rows - len(jobs)
        rules = stack_rules([state.request.sampling for state in states] + [Sampling()] * padding)
        seen: Any = None
        if self._penalises:
            seen = replica.put(seen_tokens(states, rows, replica.vocab_size))
        keys: Any = np.pad([job.key for job in jobs], [(0, padding), (0, 0)])
        counts: Any = np.pad([len(state.tokens) for state in states], (0, padding)).astype(np.int32)

        # A row that runs out of slots before the last step goes on as padding.
        positions = np.zeros((steps, rows), np.int32)
        slots = np.full((steps, rows), pool.plan.slots, np.int32)
        for row, part in enumerate(parts):
            ahead = part.slots[part.start :]
            positions[:, row] = np.minimum(part.start + np.arange(steps), len(part.slots) - 1)
            slots[: len(ahead), row] = ahead

        drawn = []
        for n in range(steps):
            randomness = programs.Randomness(keys, counts + n) if self._is_random else None
            arguments = inputs, rules, seen, randomness
            tokens, logprobs, seen = replica.run(programs.decode, pool.layers, *arguments)
            drawn.append((tokens, logprobs))
            if n + 1 < steps:
                following = replica.put((positions[n + 1], slots[n + 1]))
                inputs = programs.ProgramInputs(
                    tokens, *following, inputs.table, inputs.source_table
                )

        for tokens, logprobs in jax.device_get(drawn):
            for state, token, logprob in zip(states, tokens, logprobs, strict=False):
                if state.steps_left:
                    state.accept(int(token), float(logprob))
