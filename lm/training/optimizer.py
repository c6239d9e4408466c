"""From gradients to updates: each parameter's optimizer."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lm.config.schema import Config
from lm.config.training import OptimizerConfig
from lm.errors import UserError
from lm.model.heads import VOCABULARY_TABLES
from lm.model.parameters import FLOAT32, Parameters
from lm.model.roles import OptimizerGroup
from lm.optimizers import OPTIMIZERS, optimizer_of
from lm.training.parallel.collectives import ONE_DEVICE, Collectives
from lm.training.state import named_state, parameter_of, role_in_state


def build_optimizer(
    config: Config, collectives: Collectives = ONE_DEVICE, dtype: jnp.dtype = FLOAT32
) -> optax.GradientTransformationExtraArgs:
    """Updates at the peak rates. The step scales them, so the schedule has no state to restore.

    The state is float32. `dtype` is for Muon's matmuls. `update` also takes the `step` and the
    schedule's `rate_scale`, which Muon's momentum and decay may follow.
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
