"""The model's products, arranged for inference. They give what the model's own give."""

from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from lm.model.attention import attend
from lm.model.decoder import Decoder
from lm.model.layers import Dropout
from lm.model.parameters import parameters_of
from lm.model.similarity import Similarity

FEW_TOKENS = 64
LONG_PROMPT, PROMPT_PARTS = 512, 4


def attend_in_parts(
    queries: Float[Array, "batch heads time head_size"],
    keys: Float[Array, "batch kv_heads slots head_size"],
    values: Float[Array, "batch kv_heads slots head_size"],
    mask: Bool[Array, "batch time slots"],
    dropout: Dropout,
    similarity: Similarity,
) -> Float[Array, "batch heads time head_size"]:
    """No token of a prompt sees a later slot, so each part needs only the keys up to its end."""
    time = queries.shape[2]
    if time <= LONG_PROMPT or time != keys.shape[2]:
        return attend(queries, keys, values, mask, dropout, similarity)

    def part(start: int, end: int) -> Float[Array, "batch heads _ head_size"]:
        seen = keys[:, :, :end], values[:, :, :end], mask[:, start:end, :end]
        return attend(queries[:, :, start:end], *seen, dropout, similarity)

    edges = [time * n // PROMPT_PARTS for n in range(PROMPT_PARTS + 1)]
    return jnp.concatenate([part(*pair) for pair in pairwise(edges)], axis=2)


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

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        y = project(x, self.transposed[...])
        return y if self.bias is None else y + self.bias[...]


def gains(dtype: jnp.dtype, platform: str) -> bool:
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
    arrays = {name: np.asarray(array) for name, array in parameters_of(decoder).items()}
    for name in [name for name in arrays if name.endswith(".transposed")]:
        arrays[name.removesuffix("transposed") + "kernel"] = arrays.pop(name).T
    return arrays
