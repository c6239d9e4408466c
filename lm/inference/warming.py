"""Compiling all of an open scheduler's programs before its first request, by running each once."""

import math
from collections.abc import Iterable
from contextlib import suppress

from lm.errors import UserError
from lm.inference import capacity
from lm.inference.decoding import Ranking
from lm.inference.engine import Engine
from lm.inference.requests import GenerationRequest, Sampling
from lm.inference.scheduler import Decodable, Scheduler

_GREEDY = GenerationRequest((0,), max_tokens=1)
_DRAWN = GenerationRequest((0,), max_tokens=1, sampling=Sampling(1.0, repetition_penalty=1.1))
_WITH_SCHEMA = GenerationRequest((0,), max_tokens=1, json_schema="{}")


def warm_up(engine: Engine, scheduler: Scheduler, ranks_prompts: bool) -> None:
    plan = scheduler.plan
    longest = min(engine.context, plan.slots) - 1
    for total in _prefill_sizes(engine, has_sources=plan.shares):
        count = capacity.divide_up(total, max(1, longest))
        request = GenerationRequest((0,) * max(1, total // count - 1), max_tokens=1)
        for ranking in [Ranking.NONE, Ranking.ALL] if ranks_prompts else [Ranking.NONE]:
            _run(scheduler, [engine.job(request, ranking) for _ in range(min(count, plan.rows))])

    fewest_rows = {capacity.step_width(rows, plan): rows for rows in range(plan.rows, 0, -1)}
    for rows in fewest_rows.values():
        _run(scheduler, [engine.job(_GREEDY) for _ in range(rows)])
        _run(scheduler, [engine.job(_DRAWN, Ranking.DRAWN) for _ in range(rows)])
        with suppress(UserError):  # A vocabulary of characters may not spell any JSON.
            _run(scheduler, [engine.job(_WITH_SCHEMA) for _ in range(rows)])


def _prefill_sizes(engine: Engine, has_sources: bool) -> list[int]:
    shapes = capacity.shapes_for(engine.devices[0].platform, engine.config)
    chunks = [math.prod(shape) for shape in shapes.chunks]
    if not has_sources:
        return chunks
    # An encoder takes whole sources, padded to a power of two.
    largest = capacity.bucket(max(*chunks, engine.context))
    return [1 << power for power in range(4, largest.bit_length())]


def _run(scheduler: Scheduler, jobs: Iterable[Decodable]) -> None:
    for job in jobs:
        scheduler.submit(job)
    while scheduler.has_work:
        scheduler.step()
