"""Muon (Jordan et al. 2024): momentum, with each matrix's update made nearly orthogonal."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from lm.model.parameters import FLOAT32, Parameters
from lm.model.products import matmul
from lm.optimizers.base import MapMatrices, Optimizer

MOMENTUM_WARMUP = 400  # steps
Numeric = float | Array


class Muon(Optimizer):
    needs_whole_matrices = True
    gains_from_bfloat16_on_a_cpu = True

    def for_matrices(
        self, map_matrices: MapMatrices, dtype: jnp.dtype
    ) -> optax.GradientTransformation:
        config = self.config

        def orthogonalise_all(updates: Parameters, _: object) -> Parameters:
            ours = {name: u for name, u in updates.items() if not isinstance(u, optax.MaskedNode)}
            function = jax.vmap(partial(orthogonalise, steps=config.muon_steps))
            done = map_matrices(function, optax.tree.cast(ours, dtype))
            return updates | optax.tree.cast(done, FLOAT32)  # type: ignore[no-any-return]

        def at(step: Numeric, rate_scale: Numeric) -> optax.GradientTransformation:
            # In two parts, unlike Optax's: momentum can be sharded, but orthogonalising needs whole
            # matrices.
            return optax.chain(
                optax.trace(self._momentum(step, rate_scale), nesterov=True),
                optax.stateless(orthogonalise_all),
                self._decay(rate_scale),
                optax.scale_by_learning_rate(config.muon_learning_rate),
            )

        def update(
            updates: optax.Updates,
            state: optax.OptState,
            params: optax.Params | None = None,
            **progress: Numeric,
        ) -> tuple[optax.Updates, optax.OptState]:
            """Unless it is told how far the run has come, everything is at its peak."""
            step, rate_scale = progress.get("step", MOMENTUM_WARMUP), progress.get("rate_scale", 1)
            updates, state = at(step, rate_scale).update(updates, state, params)
            return updates, state

        return optax.GradientTransformationExtraArgs(at(0, 1).init, update)

    def _momentum(self, step: Numeric, rate_scale: Numeric) -> Numeric:
        """A long memory helps only while the gradients change slowly, as in the middle of a run."""
        low, peak = self.config.muon_low_momentum, self.config.muon_momentum
        if low is None:
            return peak
        return low + (peak - low) * jnp.minimum(1, step / MOMENTUM_WARMUP) * rate_scale

    def _decay(self, rate_scale: Numeric) -> optax.GradientTransformation:
        decay = self.config.weight_decay
        if not self.config.muon_cautious_decay:
            return optax.add_decayed_weights(decay)

        def cautiously(update: Array, weight: Array | None) -> Array:
            """It never pulls a weight against its update (Chen et al. 2025)."""
            assert weight is not None
            return update + jnp.where(update * weight >= 0, decay * rate_scale * weight, 0)

        return optax.stateless_with_tree_map(cautiously)

    def peak_rates(self) -> dict[str, float]:
        return super().peak_rates() | {"muon_learning_rate": self.config.muon_learning_rate}


def orthogonalise(
    update: Float[Array, "inputs outputs"], steps: int
) -> Float[Array, "inputs outputs"]:
    """Newton-Schulz steps bring every singular value near 1.

    Near is all that it aims for, so bfloat16 matmuls will do. Norms and sums are float32.
    """
    (inputs, outputs), dtype = update.shape, update.dtype
    x: Array = update.T if inputs > outputs else update  # so that x x' is the smaller square
    x = (x / (jnp.linalg.norm(x.astype(FLOAT32)) + 1e-8)).astype(dtype)
    identity = jnp.eye(len(x), dtype=FLOAT32)
    for step in range(steps):
        square = matmul(x, x, dtype, transpose_b=True)
        if step == 0 and steps < 5:  # A tighter bound on the largest value is worth about a step.
            bound = jnp.linalg.norm(square.astype(FLOAT32)) + 1e-8
            x, square = (x / jnp.sqrt(bound)).astype(dtype), (square / bound).astype(dtype)
        second, fourth = square.astype(FLOAT32), matmul(square, square, dtype).astype(FLOAT32)
        # One matmul with x, and no sum after it, is a quarter faster on a CPU.
        x = matmul((3.4445 * identity - 4.775 * second + 2.0315 * fourth).astype(dtype), x, dtype)
    # An update that widens its input needs more length to move each output as far.
    return x.T if inputs > outputs else x * math.sqrt(outputs / inputs)
