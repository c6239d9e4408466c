"""AdamW or Muon, and the learning-rate schedule."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from lm.config import OptimizerConfig
from lm.model.parameters import FLOAT32, Parameters
from lm.training.sharing import UNSHARED, Sharing


def build_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The share of the peak rates to use after a number of steps: warm-up, then cosine or WSD."""
    warmup = min(config.warmup_steps, steps - 1)
    rest = steps - warmup
    if config.schedule == "cosine":
        main = optax.cosine_decay_schedule(1.0, rest, config.final_fraction)
    else:
        decay = round(config.decay_fraction * rest)
        main = optax.linear_schedule(1.0, config.final_fraction, decay, rest - decay)
    rising = optax.linear_schedule(1 / (warmup + 1), 1.0, warmup)
    return optax.join_schedules([rising, main], [warmup])


def build_optimizer(
    config: OptimizerConfig, sharing: Sharing = UNSHARED, dtype: jnp.dtype = FLOAT32
) -> optax.GradientTransformation:
    """Updates at the peak rates. The step scales them, so the schedule has no state to restore.

    The state is float32. `dtype` is for Muon's matmuls.
    """

    def adam(rate: float, decay: float = 0.0) -> optax.GradientTransformation:
        return optax.adamw(rate, config.beta1, config.beta2, config.epsilon, weight_decay=decay)

    def orthogonalise_all(updates: Parameters, _: object) -> Parameters:
        ours = {name: u for name, u in updates.items() if not isinstance(u, optax.MaskedNode)}
        function = jax.vmap(partial(orthogonalise, steps=config.muon_steps))
        done = sharing.map_matrices(function, optax.tree.cast(ours, dtype))
        return updates | optax.tree.cast(done, FLOAT32)  # type: ignore[no-any-return]

    matrices = adam(config.learning_rate, config.weight_decay)
    if config.name == "muon":
        # In two steps, unlike Optax's: momentum can be kept in parts, but the rest needs a whole.
        matrices = optax.chain(
            optax.trace(config.muon_momentum, nesterov=True),
            optax.stateless(orthogonalise_all),
            optax.add_decayed_weights(config.weight_decay),
            optax.scale_by_learning_rate(config.muon_learning_rate),
        )
    by_group = {
        "matrices": matrices,
        "embeddings": adam(config.learning_rate * config.embedding_multiplier),
        "others": adam(config.learning_rate),
        "vectors": adam(config.learning_rate * config.vector_multiplier),
    }
    return optax.partition(by_group, _groups)


def orthogonalise(
    update: Float[Array, "inputs outputs"], steps: int
) -> Float[Array, "inputs outputs"]:
    """Muon (Jordan et al. 2024): Newton-Schulz steps bring every singular value near 1.

    Near is all that it aims for, so bfloat16 matmuls will do. Norms and sums are float32.
    """
    (inputs, outputs), dtype = update.shape, update.dtype
    x: Array = update.T if inputs > outputs else update  # so that x x' is the smaller square
    x = (x / (jnp.linalg.norm(x.astype(FLOAT32)) + 1e-8)).astype(dtype)
    identity = jnp.eye(len(x), dtype=FLOAT32)
    for step in range(steps):
        square = x @ x.T
        if step == 0 and steps < 5:  # A tighter bound on the largest value is worth about a step.
            bound = jnp.linalg.norm(square.astype(FLOAT32)) + 1e-8
            x, square = (x / jnp.sqrt(bound)).astype(dtype), (square / bound).astype(dtype)
        second, fourth = square.astype(FLOAT32), (square @ square).astype(FLOAT32)
        # One product with x, and no sum after it, is a quarter faster on a CPU.
        x = (3.4445 * identity - 4.775 * second + 2.0315 * fourth).astype(dtype) @ x
    # An update that widens its input needs more length to move each output as far.
    return x.T if inputs > outputs else x * math.sqrt(outputs / inputs)


def _groups(parameters: Parameters) -> dict[str, str]:
    def group(name: str) -> str:
        if name.endswith(".kernel"):
            return "matrices"
        if name.startswith(("tokens.", "positions.")):
            return "embeddings"
        return "vectors" if name.endswith((".scale", ".bias")) else "others"

    return {name: group(name) for name in parameters}


def named_state(state: optax.OptState) -> dict[str, Any]:
    """The state as `mu.NAME`, `nu.NAME` and `count`, so checkpoints outlive Optax's own layout."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def map_state(function: Callable[[str, Any], Any], state: optax.OptState) -> optax.OptState:
    """Applies `function(name, leaf)`, with the names of `named_state`."""
    return jax.tree.map_with_path(lambda path, leaf: function(_name(path), leaf), state)


def _name(path: tuple[Any, ...]) -> str:
    """Every group's count is the same, so one name serves them all."""
    *_, field, last = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    return "count" if last == "count" else f"{'mu' if field == 'trace' else field}.{last}"
