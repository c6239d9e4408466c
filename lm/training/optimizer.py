"""From gradients to updates: each parameter's optimizer, and the learning-rate schedule."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lm.config.schema import Config, OptimizerConfig
from lm.errors import UserError
from lm.model.heads import VOCABULARY_TABLES
from lm.model.parameters import FLOAT32, Parameters
from lm.model.roles import OptimizerGroup
from lm.optimizers import OPTIMIZERS, optimizer_of
from lm.training.parallel.collectives import ONE_DEVICE, Collectives
from lm.training.state import named_state, parameter_of, role_in_state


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


def build_optimizer(
    config: Config, collectives: Collectives = ONE_DEVICE, dtype: jnp.dtype = FLOAT32
) -> optax.GradientTransformation:
    """Updates at the peak rates. The step scales them, so the schedule has no state to restore.

    The state is float32. `dtype` is for Muon's matmuls.
    """
    settings = config.optimizer
    optimizer = optimizer_of(settings)
    rate = settings.learning_rate
    by_group: dict[Hashable, optax.GradientTransformation] = {
        "matrices": optimizer.for_matrices(collectives.map_matrices, dtype),
        "embeddings": optimizer.adam(rate * settings.embedding_multiplier),
        "adapters": optimizer.adam(rate * settings.lora_multiplier, settings.weight_decay),
        "others": optimizer.adam(rate),
        "vectors": optimizer.adam(rate * settings.vector_multiplier),
    }

    def groups(parameters: Parameters) -> dict[str, OptimizerGroup]:
        return {name: role_in_state(config.model, name).group for name in parameters}

    return optax.partition(by_group, groups)


def check_optimizer(config: OptimizerConfig) -> None:
    """Checkpoints and sharding rely on the form of its state, which a plug-in's may not have."""
    if OPTIMIZERS.code_of(config.name) is None:
        return
    transformation = optimizer_of(config).for_matrices(ONE_DEVICE.map_matrices, FLOAT32)
    shape = (2, 3)
    state = transformation.init({"matrix": np.ones(shape, np.float32)})
    named = named_state(state)
    averages = [leaf for leaf in jax.tree.leaves(state) if leaf.shape]
    is_storable = len(averages) == len(named.keys() - {"count"}) and all(
        name == "count" or (parameter_of(name) == "matrix" and leaf.shape == shape)
        for name, leaf in named.items()
    )
    if not is_storable or any(np.any(np.asarray(leaf)) for leaf in named.values()):
        raise UserError(
            f"lm cannot store the state of the optimizer {config.name}. It must start at zero, and "
            "each array in it must be a count, or have its parameter's shape and a name of its own."
        )


def with_fast_tokens(
    config: OptimizerConfig, updates: Parameters, parameters: Parameters, collectives: Collectives
) -> Parameters:
    """A token that pretraining never showed has far to go, and at the common rate would not arrive.

    `updates` may be shards of the `parameters`.
    """
    if not config.fast_tokens:
        return updates
    faster = dict(updates)
    for name in sorted(updates.keys() & VOCABULARY_TABLES):
        shape = parameters[name].shape
        is_fast = jnp.isin(jnp.arange(shape[0]), jnp.array(config.fast_tokens))
        rates = jnp.broadcast_to(jnp.where(is_fast, config.lora_multiplier, 1)[:, None], shape)
        faster[name] = updates[name] * collectives.shard(name, rates)
    return faster
