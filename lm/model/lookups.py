"""Looking up rows of a table, with a gradient that is quick to sum in a fixed order.

A lookup's gradient is a scatter, which adds up the gradients of all tokens that have one id. A GPU
does those additions in any order. Under `train.deterministic`, XLA first sorts every number, or
takes one token at a time. A matmul with one-hot rows gives the same sums, always in one order.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

MAX_ONE_HOT = 1 << 27  # entries at a time, which is half of a chunk of logits


@dataclass(frozen=True)
class OneHotLookup:
    dtype: jnp.dtype  # of the matmul's operands. Its sums are float32.

    def __call__(
        self, table: Float[Array, "rows width"], ids: Int[Array, "*shape"]
    ) -> Float[Array, "*shape width"]:
        @jax.custom_vjp
        def lookup(table: Array, ids: Array) -> Array:
            return jnp.take(table, ids, axis=0)

        def backward(ids: Array, gradient: Array) -> tuple[Array, None]:
            rounded = gradient.astype(self.dtype).reshape(ids.size, -1)

            def of_row(row: Array) -> Array:
                one_hot = (ids.ravel() == row).astype(self.dtype)
                return jnp.matmul(one_hot, rounded, preferred_element_type=jnp.float32)

            block = max(1, MAX_ONE_HOT // ids.size)
            sums = jax.lax.map(of_row, jnp.arange(rows), batch_size=block)
            return sums.astype(gradient.dtype), None

        rows = len(table)
        lookup.defvjp(lambda table, ids: (lookup(table, ids), ids), backward)
        return lookup(table, ids % rows)  # A negative id counts from the end.


class OneHotEmbed(nnx.Module):
    """It stands in for an `nnx.Embed` in training."""

    def __init__(self, table: nnx.Embed, lookup: OneHotLookup):
        self.embedding = nnx.data(table.embedding)
        self.features = table.features
        self.lookup = lookup

    def __call__(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape width"]:
        return self.lookup(self.embedding[...], ids)


def pick_entries(
    values: Float[Array, "*shape entries"], ids: Int[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """One from each row. Unlike `take_along_axis`, it tells XLA that no two gradients meet."""
    of_row = partial(jax.lax.dynamic_index_in_dim, keepdims=False)
    return jnp.asarray(jnp.vectorize(of_row, signature="(n),()->()")(values, ids))
