"""Timing the compiled step, so that a run which was given minutes can be given its steps."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax

from lm.data.batches import Batches
from lm.data.corpus import ValidationSet, share_budget
from lm.data.read_ahead import ReadAhead
from lm.planning import speed
from lm.runtime import clock, hosts
from lm.runtime.allocator import HeapTrimmer
from lm.runtime.devices import true_precision
from lm.runtime.progress import Activity
from lm.training.compilation.lowering import compile_to_fit
from lm.training.parallel.base import Parallel
from lm.training.step import eval_step, train_step

TIMED_SHARE = 0.025  # of the run's time
MOST_SECONDS_TIMED = 120
WARM_UP_STEPS = 2  # The first ones also claim their memory.


def measure_pace(
    parallel: Parallel, batches: Batches, held_out: Sequence[ValidationSet], timer: clock.Clock
) -> tuple[Parallel, speed.Pace]:
    """All hosts must call it, and all get the same. The `Parallel` keeps what was compiled.

    It trains a state of its own, which is thrown away, so the run depends on its settings alone.
    """
    config, began = parallel.config, clock.now()
    state = jax.block_until_ready(parallel.start())
    drawn = clock.now()
    step = compile_to_fit(parallel.step(train_step), state)
    compiling, parallel = clock.now() - drawn, step.parallel
    layout, heap = parallel.layout, HeapTrimmer(parallel.layout.platform)

    def train(steps: int) -> None:
        """As the loop does it."""
        nonlocal state
        numbers, unread = range(1, steps + 1), []
        with ReadAhead(
            parallel.split(batches.for_step(n, parallel.rows)) for n in numbers
        ) as ahead:
            for number in numbers:
                state, metrics, _ = step(state, next(ahead), number)
                unread.append(metrics)
                if len(unread) > layout.steps_ahead or number == steps:
                    jax.block_until_ready(metrics if number == steps else unread.pop(0))
                heap.check()

    def validate(count: int) -> None:
        evaluate = partial(parallel.evaluation(eval_step), state.parameters | state.frozen)
        for _ in range(count):
            jax.block_until_ready(evaluate(parallel.split(batches.for_step(1, parallel.rows))))

    stretch = min(TIMED_SHARE * (config.dial.seconds or 0), MOST_SECONDS_TIMED)
    most = config.train.steps // 10  # A small corpus may end the run long before its time.
    with true_precision(layout.dtype, layout.platform), Activity("timing the step"):
        validate(1)  # which compiles
        train(WARM_UP_STEPS)
        count, a_step = _time_for(train, 0.9 * stretch, most)
        _, a_batch = _time_for(validate, 0.1 * stretch, most // 4)

    def validation(max_tokens: int, blocks: int) -> float:
        budgets = zip(held_out, share_budget(held_out, max_tokens), strict=True)
        rows = [math.ceil(budget / each.tokens_a_row / blocks) for each, budget in budgets]
        return a_batch * blocks * sum(math.ceil(each / config.batch_rows) for each in rows)

    sample = hosts.slowest(compiling if timer.is_of_a_command else 0)
    return parallel, speed.Pace(
        starting=hosts.slowest(timer.elapsed() + drawn - began),  # The weights are drawn again.
        step=a_step + (0 if layout.steps_ahead else speed.LOGGING_SECONDS),
        validation=validation,
        save=speed.save_seconds(config, layout),
        ending=speed.closing_seconds(config, layout, sample),
        basis=f"at the speed of {count:,} steps that were timed",
    )


def _time_for(repeat: Callable[[int], None], seconds: float, most: int) -> tuple[int, float]:
    """How many fill the time, up to `most`, and the seconds for each. All hosts do equally many."""
    count, more, taken = 0, 1, 0.0
    while more > 0:
        began = clock.now()
        repeat(more)
        taken += hosts.slowest(clock.now() - began)
        count += more
        more = min(round((seconds - taken) * count / taken), 8 * count, most - count)
    return count, taken / count
