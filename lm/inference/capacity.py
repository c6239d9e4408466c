"""How large a cache and a batch to use. Each new shape costs a compilation, so there are few."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.inference.replica import PAGE_SIZE
from lm.runtime.hardware import TPU_LANES


class Shapes(NamedTuple):
    rows: int  # the most sequences in a step, unless the user says
    separate_rows: int  # the same where they share nothing, and reading the cache soon dominates
    chunks: tuple[tuple[int, int], ...]  # of prefill: groups, and tokens in each
    block_size: int  # keys that attention takes at a time
    open_rows: int  # as `rows`, where requests come at any time
    open_slots: int  # the most that the cache then has, unless the user says
    strips_a_row: int  # which attention then takes at a time


CPU = Shapes(
    rows=64,
    separate_rows=32,
    chunks=((1, 16), (1, 64), (1, 256)),
    block_size=256,
    open_rows=16,
    open_slots=16_384,
    strips_a_row=2,
)
ACCELERATOR = Shapes(
    rows=256,
    separate_rows=256,
    chunks=((1, 256), (8, 256)),
    block_size=1024,
    open_rows=64,
    open_slots=131_072,
    strips_a_row=8,
)
# Additive attention holds a vector for each pair of tokens.
ADDITIVE = CPU._replace(chunks=((1, 16), (1, 64)), block_size=128)

SCORING_CHUNKS = 8
FEW_ROWS = 4  # The last few sequences of a batch get a narrower program.
GROUP_ROWS = 16  # In decoding, this many neighbours read their shared prefix together.
# Rough costs on a CPU, against that of reading one slot of the cache in place.
PREFILL_COST = 200
GATHER_COST = 2
QUERY_COST = 0.25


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
    is_open: bool = False  # Requests come at any time, so no shape may depend on which have come.


def shapes_for(platform: str, config: ModelConfig) -> Shapes:
    if config.similarity == "additive":
        return ADDITIVE
    return CPU if platform == "cpu" else ACCELERATOR


def slot_bytes(config: ModelConfig, dtype: jnp.dtype, platform: str) -> int:
    """What one token's keys and values take, in all layers."""
    lanes = TPU_LANES if platform == "tpu" else 1
    head = divide_up(config.head_width, lanes) * lanes
    return 2 * config.layers * config.key_heads * head * dtype.itemsize


def divide_up(total: int, parts: int) -> int:
    return -(-total // parts)


def bucket(size: int, smallest: int = 1, per_doubling: int = 1) -> int:
    """Rounds up to one of few sizes."""
    if size <= smallest:
        return smallest
    power_below = 1 << ((size - 1).bit_length() - 1)
    step = max(smallest, power_below // per_doubling)
    return divide_up(size, step) * step


def step_width(rows: int, plan: Capacity) -> int:
    """The rows of the program that takes a step for so many sequences."""
    if plan.rows == 1 or (plan.is_open and rows == 1):
        return 1
    return FEW_ROWS if rows <= FEW_ROWS else bucket(rows, GROUP_ROWS)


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
    slots = np.array([demand.slots for demand in demands])
    widest = max(demand.rows for demand in demands)
    needs_slot_table = widest > 1 or len(demands[0].source) > 0
    shares = needs_slot_table or _sharing_pays(demands, shared)

    most_rows = batch_size or (shapes.rows if shares else shapes.separate_rows)
    needs = slots - shared if shares else np.ceil(slots / PAGE_SIZE) * PAGE_SIZE
    together = int(max(1, min(most_rows // widest, room / 2 // needs.mean())))
    if not shares:  # These tend to end together, so equal waves leave none nearly empty.
        waves = divide_up(len(demands), together)
        together = divide_up(len(demands), waves)
    together = min(together, len(demands))

    # The cache must hold the run of neighbours that needs the most.
    totals = np.concatenate([[0], needs.cumsum()])
    busiest = (totals[together:] - totals[:-together]).max()
    if shares:
        busiest += shared.max()
    size = cache_size(int(busiest), int(slots.max()), room, last, per_doubling=1 if shares else 4)
    return Capacity(size, together * widest, shares)


def _sharing_pays(demands: Sequence[Demand], shared: Int[np.ndarray, " demands"]) -> bool:
    """Sharing spares the prefill of `shared` tokens, but then each step must gather its keys."""
    lengths = np.array([len(demand.prompt) for demand in demands])
    steps = np.array([demand.steps for demand in demands])
    gathered = (GATHER_COST + QUERY_COST * GROUP_ROWS) * (lengths - shared + steps / 2)
    extra = (steps * (gathered - lengths - steps)).sum()
    return bool(PREFILL_COST * shared.sum() > max(0, extra))


def plan_serving(
    longest: Demand, shapes: Shapes, room: int, rows: int | None, slots: int | None
) -> Capacity:
    """For requests that are yet to come. The user may have chosen the `rows` or the `slots`."""
    rows = rows or shapes.open_rows
    each = divide_up(longest.slots, PAGE_SIZE) * PAGE_SIZE
    wanted = slots or min(rows * each, shapes.open_slots, max(PAGE_SIZE, room // 2))
    size = divide_up(wanted, PAGE_SIZE) * PAGE_SIZE
    if size > room:
        raise UserError(
            f"The KV cache is to hold {size:,} tokens, and this device's memory holds "
            f"{max(0, room):,}. Lower --cache-tokens, or choose a smaller --precision."
        )
    return Capacity(size, rows, shares=len(longest.source) > 0, is_open=True)


def plan_scoring(
    lengths: Sequence[int], batch_size: int | None, shapes: Shapes, room: int, last: int
) -> Capacity:
    """Nothing is generated, so the cache need only hold enough to fill a few chunks."""
    wanted = min(sum(lengths), SCORING_CHUNKS * math.prod(shapes.chunks[-1]))
    size = cache_size(wanted, max(lengths), room, last)
    return Capacity(size, batch_size or shapes.rows, shares=True)


def cache_size(wanted: int, longest: int, room: int, last: int, per_doubling: int = 1) -> int:
    """Half of the free memory is left for activations and logits, unless one sequence needs it."""
    least = divide_up(longest, PAGE_SIZE) * PAGE_SIZE
    if least > room:
        raise UserError(
            f"The KV cache needs room for {longest:,} tokens, and this device's memory holds "
            f"{max(0, room):,}. Use a shorter prompt, fewer beams or a lower --max-tokens."
        )
    half = 2 ** int(math.log2(max(PAGE_SIZE, room // 2)))  # rounded down to a power of two
    size = max(least, min(bucket(max(wanted, least), PAGE_SIZE, per_doubling), half))
    last_will_do = max(least, size * 3 // 4) <= last <= min(2 * size, room)
    return last if last_will_do else size  # The same size needs no new programs.
