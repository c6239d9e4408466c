"""The learning-rate schedule."""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lm.config.schema import Config
from lm.config.training import OptimizerConfig

STEPS_AT_ONCE = 256  # Computing them waits for the device, so it is done seldom.


def build_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The share of the peak rates to use after a number of steps.

    It rises while the optimizer's averages are young. At the end it falls, by a cosine or after a
    plateau (warmup-stable-decay), so that the weights settle into the minimum that they circled.
    """
    if config.schedule == "inverse_sqrt":  # The 2017 paper's, which needs to know of no end.
        peak = config.warmup_steps
        return lambda done: jnp.minimum((done + 1) / peak, jnp.sqrt(peak / (done + 1)))
    warmup = min(config.warmup_steps, steps - 1)
    rest = steps - warmup
    if config.schedule == "cosine":
        main = optax.cosine_decay_schedule(1.0, rest, config.final_fraction)
    elif decay := min(rest, config.decay_steps or round(config.decay_fraction * rest)):
        main = optax.linear_schedule(1.0, config.final_fraction, decay, rest - decay)
    else:
        main = optax.constant_schedule(1.0)
    # Given no steps, Optax would log that, and so set up the logging of the program that called us.
    rising = optax.linear_schedule(1 / (warmup + 1), 1.0, max(1, warmup))
    return optax.join_schedules([rising, main], [warmup])


def rate_scale(config: Config, step: int) -> np.float32:
    """The schedule's value for a step, which counts from 1.

    The compiled step is handed this, so that one program serves a run of any length. `--minutes`
    relies on that: it times the program, and only then decides the length.
    """
    stretch, place = divmod(step - 1, STEPS_AT_ONCE)
    return np.float32(_scales(config.optimizer, config.train.steps, stretch)[place])


@lru_cache(maxsize=16)
def _scales(config: OptimizerConfig, steps: int, stretch: int) -> list[np.ndarray]:
    """A call for each, since a loop or a vector would round some of them in another way."""
    schedule, first = _compiled(config, steps), stretch * STEPS_AT_ONCE
    return list(jax.device_get([schedule(np.int32(first + n)) for n in range(STEPS_AT_ONCE)]))


@lru_cache(maxsize=16)
def _compiled(config: OptimizerConfig, steps: int) -> optax.Schedule:
    return jax.jit(build_schedule(config, steps))
