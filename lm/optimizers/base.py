"""What an optimizer is: the rule that updates the blocks' matrices. Adam updates the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from lm.config.training import OptimizerConfig
from lm.model.parameters import Parameters

Stack = Float[Array, "matrices inputs outputs"]
MatrixFunction = Callable[[Stack], Stack]
# Applies a function to whole matrices, though each device may hold only a shard of every one.
MapMatrices = Callable[[MatrixFunction, Parameters], Parameters]


@dataclass(frozen=True)
class Optimizer:
    config: OptimizerConfig

    # Whether it calls `map_matrices`, whose copies the plan then allows for.
    needs_whole_matrices: ClassVar[bool] = False
    # Whether its products go through `products.matmul`. If not, a CPU is faster in float32.
    gains_from_bfloat16_on_a_cpu: ClassVar[bool] = False

    def for_matrices(
        self, map_matrices: MapMatrices, dtype: jnp.dtype
    ) -> optax.GradientTransformation:
        """It updates at the peak rate. The step clips before it, and applies the schedule after it.

        It may be given shards, so whatever is not elementwise must go through `map_matrices`.
        `dtype` is the type for any matmuls of its own.
        """
        return self.adam(self.config.learning_rate, self.config.weight_decay)

    def peak_rates(self) -> dict[str, float]:
        """By their names in the metrics."""
        return {"learning_rate": self.config.learning_rate}

    def adam(self, rate: float, decay: float = 0.0) -> optax.GradientTransformation:
        """Each weight moves by its mean gradient, divided by its root mean square gradient."""
        config = self.config
        return optax.adamw(rate, config.beta1, config.beta2, config.epsilon, weight_decay=decay)

    def arrays_a_matrix(self) -> int:
        """How many arrays of a matrix's shape its state holds."""
        transformation = self.for_matrices(lambda _, matrices: matrices, jnp.dtype("float32"))
        matrices = {"matrix": jax.ShapeDtypeStruct((2, 3), jnp.float32)}
        state = jax.eval_shape(transformation.init, matrices)
        return sum(leaf.shape == (2, 3) for leaf in jax.tree.leaves(state))
