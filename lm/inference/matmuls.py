"""The model's matmuls, arranged for decoding on a CPU. They give what the model's own give."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from lm.model.decoder import Decoder
from lm.model.parameters import parameters_of

FEW_TOKENS = 64


def project(
    x: Float[Array, "tokens inputs"], weights: Float[Array, "outputs inputs"]
) -> Float[Array, "tokens outputs"]:
    """XLA's CPU kernels repack a right operand on every call, and read a left one in place."""
    if len(x) > FEW_TOKENS:
        return x @ weights.T
    keep: Callable[[Array], Array] = jax.lax.optimization_barrier  # or XLA swaps them back
    return keep(jnp.einsum("oi,ti->ot", weights, x)).T


class WeightsFirst(nnx.Module):
    """Stands in for an `nnx.Linear`, with its kernel transposed."""

    def __init__(self, linear: nnx.Linear):
        self.transposed = nnx.Param(np.asarray(linear.kernel.get_value()).T)
        self.bias = linear.bias

    @property
    def kernel(self) -> Float[Array, "inputs outputs"]:
        """For a plug-in that reads it."""
        return jnp.transpose(self.transposed[...])

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        y = project(x.reshape(-1, x.shape[-1]), self.transposed[...]).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias[...]

    def as_stored(self) -> dict[str, object]:
        """Its arrays under an `nnx.Linear`'s names."""
        return {"kernel": np.asarray(self.transposed.get_value()).T, "bias": self.bias}


def is_faster(dtype: jnp.dtype, platform: str) -> bool:
    return platform == "cpu" and dtype == jnp.float32


def with_weights_first(decoder: Decoder) -> Decoder:
    def is_linear(part: object) -> bool:
        return isinstance(part, nnx.Linear)

    changed: Decoder = jax.tree.map(
        lambda part: WeightsFirst(part) if is_linear(part) else part, decoder, is_leaf=is_linear
    )
    return changed


def stored_parameters(decoder: Decoder) -> dict[str, Float[np.ndarray, "..."]]:
    """Views of any decoder's parameters, with the names and shapes that a checkpoint has."""

    def is_changed(part: object) -> bool:
        return isinstance(part, WeightsFirst)

    restored = jax.tree.map(
        lambda part: part.as_stored() if is_changed(part) else part, decoder, is_leaf=is_changed
    )
    return {name: np.asarray(array) for name, array in parameters_of(restored).items()}
