"""How large a cache and a batch to use. Each new shape costs a compilation, so there are few."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.inference.replica import PAGE_SIZE


class Shapes(NamedTuple):
    rows: int  # the most sequences in a step, unless the user says
    separate_rows: int  # the same where they share nothing, and reading the cache soon dominates
    chunks: tuple[tuple[int, int], ...]  # of prefill: groups, and tokens in each
    block_size: int  # keys that attention takes at a time


CPU = Shapes(64, 32, ((1, 16), (1, 64), (1, 256)), 256)
ACCELERATOR = Shapes(256, 256, ((1, 256), (8, 256)), 1024)
ADDITIVE = Shapes(64, 32, ((1, 16), (1, 64)), 128)  # It holds a vector for each pair of tokens.

SCORING_CHUNKS = 8
GROUP_ROWS = 16  # In decoding, this many neighbours read their shared prefix together.
# Rough costs on a CPU, against that of reading one slot of the cache in place.
PREFILL_COST, GATHER_COST, QUERY_COST = 200, 2, 0.25


class Demand(NamedTuple):
    """What one request asks of the cache."""

    prompt: Sequence[int]
    slots: int  # in all, by the time it ends
    steps: float  # expected
    rows: int = 1
    source: Sequence[int] = ()  # for an encoder; `slots` counts it


@dataclass(frozen=True)
class Capacity:
    slots: int
    rows: int
    shares: bool  # Sequences share their prefixes' slots. If not, each has whole pages.


def shapes_for(platform: str, config: ModelConfig) -> Shapes:
    if config.similarity == "additive":
        return ADDITIVE
    return CPU if platform == "cpu" else ACCELERATOR


def bucket(size: int, smallest: int = 1, per_doubling: int = 1) -> int:
    """Rounds up to one of few sizes."""
    if size <= smallest:
        return smallest
    power_below = 1 << ((size - 1).bit_length() - 1)
    step = max(smallest, power_below // per_doubling)
    return -(-size // step) * step


def step_width(rows: int, plan: Capacity) -> int:
    return 1 if plan.rows == 1 else 4 if rows <= 4 else bucket(rows, GROUP_ROWS)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    differ = np.not_equal(first[:length], second[:length])
    return int(differ.argmax()) if differ.any() else length


def shared_lengths(ordered: Sequence[Sequence[int]]) -> list[int]:
    """Sorting puts shared prefixes side by side, so each need only look at the one before it."""
    return list(itertools.starmap(common_prefix, itertools.pairwise([(), *ordered])))


def distinct_tokens(sequences: Iterable[Sequence[int]]) -> int:
    """How many tokens must be run, if no prefix is run twice."""
    ordered = sorted(map(tuple, sequences))
    return sum(map(len, ordered)) - sum(shared_lengths(ordered))


def plan_generation(
    demands: Sequence[Demand], batch_size: int | None, shapes: Shapes, room: int, last: int
) -> Capacity:
    """`demands` are sorted by prompt. Memory has `room` slots, and the last cache had `last`."""
    shared = np.array(shared_lengths([demand.prompt[:-1] for demand in demands]))
    lengths = np.array([len(demand.prompt) for demand in demands])
    slots, steps, widths = np.array([(each.slots, each.steps, each.rows) for each in demands]).T
    gathered = (GATHER_COST + QUERY_COST * GROUP_ROWS) * (lengths - shared + steps / 2)
    extra = (steps * (gathered - lengths - steps)).sum()
    needs_slot_table = widths.max() > 1 or bool(demands[0].source)
    shares = bool(needs_slot_table or PREFILL_COST * shared.sum() > max(0, extra))

    most = batch_size or (shapes.rows if shares else shapes.separate_rows)
    needs = slots - shared if shares else -(-slots // PAGE_SIZE) * PAGE_SIZE
    together = int(max(1, min(most // widths.max(), room / 2 // needs.mean())))
    if not shares:  # These tend to end together, so equal waves leave none nearly empty.
        together = -(-len(demands) // -(-len(demands) // together))
    totals = np.concatenate([[0], needs.cumsum()])
    together = min(together, len(demands))
    busiest = (totals[together:] - totals[:-together]).max() + shared.max() * shares
    size = cache_size(int(busiest), int(slots.max()), room, last, per_doubling=1 if shares else 4)
    return Capacity(size, together * int(widths.max()), shares)


def plan_scoring(
    lengths: Sequence[int], batch_size: int | None, shapes: Shapes, room: int, last: int
) -> Capacity:
    """Nothing is generated, so the cache need only hold enough to fill a few chunks."""
    wanted = min(sum(lengths), SCORING_CHUNKS * math.prod(shapes.chunks[-1]))
    return Capacity(cache_size(wanted, max(lengths), room, last), batch_size or shapes.rows, True)


def cache_size(wanted: int, longest: int, room: int, last: int, per_doubling: int = 1) -> int:
    """Half of the free memory is left for activations and logits, unless one sequence needs it."""
    least = -(-longest // PAGE_SIZE) * PAGE_SIZE
    if least > room:
        raise UserError(
            f"The KV cache needs room for {longest:,} tokens, and this device's memory holds "
            f"{max(0, room):,}. Use a shorter prompt, fewer beams or a lower --max-tokens."
        )
    half = 2 ** int(math.log2(max(PAGE_SIZE, room // 2)))  # rounded down to a power of two
    size = max(least, min(bucket(max(wanted, least), PAGE_SIZE, per_doubling), half))
    last_will_do = max(least, size * 3 // 4) <= last <= min(2 * size, room)
    return last if last_will_do else size  # The same size needs no new programs.
