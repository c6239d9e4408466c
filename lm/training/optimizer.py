"""AdamW or Muon, and the learning-rate schedule."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from lm.config import OptimizerConfig
from lm.model.parameters import Parameters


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


def build_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """Updates at the peak rates. The step scales them, so the schedule has no state to restore."""

    def adam(rate: float, decay: float = 0.0) -> optax.GradientTransformation:
        return optax.adamw(rate, config.beta1, config.beta2, weight_decay=decay)

    matrices = adam(config.learning_rate, config.weight_decay)
    if config.name == "muon":
        # Optax's `muon` also takes the embeddings by default, and decays the norms with the rest.
        matrices = optax.chain(
            optax.contrib.scale_by_muon(
                beta=config.muon_momentum, weight_dimension_numbers=_as_matrices
            ),
            optax.stateless_with_tree_map(_scale_for_shape),
            optax.add_decayed_weights(config.weight_decay),
            optax.scale_by_learning_rate(config.muon_learning_rate),
        )
    by_group = {
        "matrices": matrices,
        "embeddings": adam(config.learning_rate * config.embedding_multiplier),
        "others": adam(config.learning_rate),
    }
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return optax.chain(clip, optax.partition(by_group, _groups))


def _groups(parameters: Parameters) -> dict[str, str]:
    def group(name: str) -> str:
        if name.endswith(".kernel"):
            return "matrices"
        return "embeddings" if name.startswith(("tokens.", "positions.")) else "others"

    return {name: group(name) for name in parameters}


def _as_matrices(updates: optax.Updates) -> Any:
    return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), updates)


def _scale_for_shape(update: jax.Array, _: object) -> jax.Array:
    """An orthogonal update that widens its input needs more length to move each output as far."""
    inputs, outputs = update.shape
    return update * float(max(1, outputs / inputs) ** 0.5)


def named_state(state: optax.OptState) -> dict[str, Any]:
    """The state as `mu.NAME`, `nu.NAME` and `count`, so checkpoints outlive Optax's own layout."""
    named = ((_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(state))
    return {name: leaf for name, leaf in named if name}


def restore_state(fresh: optax.OptState, saved: Mapping[str, np.ndarray]) -> optax.OptState:
    return jax.tree.map_with_path(lambda p, leaf: saved[n] if (n := _name(p)) else leaf, fresh)


def _name(path: tuple[Any, ...]) -> str | None:
    """None for constants. Every group's count is the same, so one name serves them all."""
    *_, field, last = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    if field in ("mu", "nu"):
        return f"{field}.{last}"
    return "count" if last == "count" else None
