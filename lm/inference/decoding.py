"""A step of sampling. Each row's token is drawn on the device, where the next step finds it."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.inference import programs, sampling
from lm.inference.capacity import Demand
from lm.inference.json_schemas import SchemaMatcher
from lm.inference.pool import Pool
from lm.inference.requests import GenerationRequest, Progress, RankedToken, Sampling
from lm.inference.sampling import Randomness, Ranks
from lm.inference.scoring import ranked_token
from lm.inference.sequences import SequenceState, seen_tokens
from lm.inference.tables import SequencePart, Slots
from lm.tokenizer.base import Tokenizer

# Between two visits to the host. A row that ends wastes the rest, and stop strings end rows often.
STEPS_AT_ONCE = 8
STEPS_WITH_STOP_STRINGS = 2


class Ranking(Enum):
    """Which tokens are reported beside the likeliest ones in their places."""

    NONE = auto()
    DRAWN = auto()
    ALL = auto()  # It needs a prompt that fits the context, and a cache that shares no prefix.


class Draw:
    """A request whose tokens are drawn one by one, or greedily chosen."""

    def __init__(
        self,
        request: GenerationRequest,
        tokenizer: Tokenizer,
        config: ModelConfig,
        matcher: SchemaMatcher | None = None,
        ranking: Ranking = Ranking.NONE,
    ):
        self.key = sampling.random_key(request)
        self.state = SequenceState(request, tokenizer, config)
        self.matcher = matcher
        self.is_ranked = ranking is not Ranking.NONE
        self.unranked_prompt = request.prompt[1:] if ranking is Ranking.ALL else ()
        self._error: UserError | None = None
        # What `progress` has yet to report.
        self._reported_pieces = 0
        self._ranked: list[RankedToken] = []
        self._ranked_prompt: list[RankedToken] = []

    @property
    def steps_at_once(self) -> int:
        if self.matcher:  # The host works out what may follow each token.
            return 1
        return STEPS_WITH_STOP_STRINGS if self.state.request.stop else STEPS_AT_ONCE

    def demand(self) -> Demand:
        self.state.slide()
        return self.state.demand()

    def start(self, slots: Slots) -> None:
        self.state.start(slots)

    def is_running(self) -> bool:
        return self.state.steps_left > 0 and self._error is None

    def take_ranked_prompt(self, ranked: list[RankedToken]) -> None:
        self.unranked_prompt, self._ranked_prompt = (), ranked

    def accept(self, token: int, logprob: float, ranks: Ranks | None, row: int) -> None:
        try:
            is_last = self.matcher is not None and self.matcher.advance(token)
        except UserError as error:  # The other rows go on.
            self._error = error
            return
        self.state.accept(token, logprob, is_last)
        if self.is_ranked and ranks:
            self._ranked.append(ranked_token(ranks, row, token))

    def progress(self) -> Progress:
        """What is new since the last call."""
        state = self.state
        text = "".join(state.pieces[self._reported_pieces :])
        answer = state.result() if state.finish_reason else None
        made = Progress(text, self._ranked, self._ranked_prompt, answer, self._error)
        self._reported_pieces, self._ranked, self._ranked_prompt = len(state.pieces), [], []
        return made


def step(pool: Pool, jobs: Sequence[Draw], streams: bool) -> None:
    """Takes a few steps, or one if it `streams`, and then fetches their ids."""
    replica = pool.replica
    steps = 1 if streams else min(job.steps_at_once for job in jobs)
    steps = min(steps, max(job.state.steps_left for job in jobs))
    parts = [job.state.next_part(steps) for job in jobs]
    inputs = replica.put(pool.step_inputs(parts))
    rows = len(inputs.tokens)
    positions, slots = _places(parts, steps, rows, pool.plan.slots)

    # Each row has rules of its own. Work that no row needs is left out, which changes no token.
    samplings = [job.state.request.sampling for job in jobs]
    rules = sampling.stack_rules(samplings + [Sampling()] * (rows - len(jobs)))
    first = _randomness(jobs, rows) if any(each.temperature for each in samplings) else None
    seen: Any = None
    if any(each.repetition_penalty != 1 for each in samplings):
        seen = replica.put(seen_tokens([job.state for job in jobs], rows, replica.vocab_size))
    allowed = _allowed(jobs, rows, replica.vocab_size)
    is_ranked = any(job.is_ranked for job in jobs)

    drawn = []
    for n in range(steps):
        logits = shaped = replica.run(programs.decode, pool.layers, inputs)
        if seen is not None:
            shaped, seen = sampling.penalise(shaped, seen, inputs.tokens, rules.repetition_penalty)
        if allowed is not None:
            shaped = sampling.restrict(shaped, allowed)
        randomness = first and Randomness(first.keys, first.counts + n)
        tokens, logprobs = sampling.choose(logits, shaped, rules, randomness)
        drawn.append((tokens, logprobs, sampling.ranks(logits, tokens) if is_ranked else None))
        if n + 1 < steps:
            following = replica.put((positions[n + 1], slots[n + 1]))
            inputs = programs.ProgramInputs(tokens, *following, inputs.table, inputs.source_table)

    for tokens, logprobs, ranks in jax.device_get(drawn):
        for row, job in enumerate(jobs):
            if job.is_running():
                job.accept(int(tokens[row]), float(logprobs[row]), ranks, row)


def _places(
    parts: Sequence[SequencePart], steps: int, rows: int, cache_size: int
) -> tuple[Int[Any, "steps rows"], Int[Any, "steps rows"]]:
    """Positions and slots. A row that runs out of slots before the last step goes on as padding."""
    positions = np.zeros((steps, rows), np.int32)
    slots = np.full((steps, rows), cache_size, np.int32)
    for row, part in enumerate(parts):
        ahead = part.slots[part.start :]
        positions[:, row] = np.minimum(part.start + np.arange(steps), len(part.slots) - 1)
        slots[: len(ahead), row] = ahead
    return positions, slots


def _randomness(jobs: Sequence[Draw], rows: int) -> Randomness:
    keys: Any = np.zeros((rows, 2), np.uint32)
    counts: Any = np.zeros(rows, np.int32)
    keys[: len(jobs)] = [job.key for job in jobs]
    counts[: len(jobs)] = [len(job.state.tokens) for job in jobs]
    return Randomness(keys, counts)


def _allowed(
    jobs: Sequence[Draw], rows: int, vocab_size: int
) -> Bool[np.ndarray, "rows vocab"] | None:
    if not any(job.matcher for job in jobs):
        return None
    allowed = np.ones((rows, vocab_size), bool)
    for row, job in enumerate(jobs):
        if job.matcher:
            allowed[row] = job.matcher.allowed
    return allowed
