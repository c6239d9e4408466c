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

        # In two steps, unlike Optax's: momentum can be sharded, but the rest needs whole matrices.
        return optax.chain(
            optax.trace(config.muon_momentum, nesterov=True),
            optax.stateless(orthogonalise_all),
            optax.add_decayed_weights(config.weight_decay),
            optax.scale_by_learning_rate(config.muon_learning_rate),
        )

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
