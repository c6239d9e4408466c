"""Matrices in 8 bits. Decoding is limited by reading the weights, and these are a quarter the size.

Both sides of a product are integers, so a CPU need not widen the weights first. Each token is
rounded by its own scale, and the sums are exact, so its neighbours in a batch change nothing.

A few activations dwarf all the others, which plain rounding would turn to zeros. Three things
prevent that, and none needs sample text.

- The matrix's columns are brought to one size, and the inputs take on their scales. An input that
  is always large has small weights, so this shrinks it.
- Inputs and weights are turned by one orthogonal matrix (Ashkboos et al. 2024), which leaves their
  product as it is, and spreads a large number over its neighbours.
- An input that no norm has bounded is written in two digits of 8 bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Int, Int8

LARGEST = 127
FINE_STEPS = 2 * LARGEST  # into which the second digit divides one step of the first
TURNED_TOGETHER = 64
FEW_ROWS = 32  # Up to this many, the weights come first, as in `matmuls.project`.
TINY = 1e-15  # The least scale, since a row or a column may be all zeros.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Matrix:
    """Stands for `turned(row_scales[:, None] * integers) * column_scales`."""

    integers: Int8[Array, "outputs inputs"]
    row_scales: Float[Array, " outputs"]
    column_scales: Float[Array, " inputs"]
    digits: int = field(metadata={"static": True})  # of each activation: 1 or 2

    @staticmethod
    def of(matrix: Float[Array, "outputs inputs"], digits: int = 1) -> "Int8Matrix":
        column_scales = (matrix * matrix).mean(axis=0).clip(min=TINY**2) ** 0.5
        even = _turned(matrix / column_scales)
        row_scales = abs(even).max(axis=1).clip(min=TINY) / LARGEST
        even /= row_scales[:, None]
        return Int8Matrix(even.round().astype(np.int8), row_scales, column_scales, digits)

    def rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
        return _turned(self.integers[ids] * self.row_scales[ids][..., None]) * self.column_scales

    def times(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        x = _turned(x * self.column_scales)
        scales = jnp.abs(x).max(axis=1, keepdims=True).clip(min=TINY) / LARGEST
        x = x * (1 / scales)
        first = jnp.rint(x)
        if self.digits == 1:
            return _product(first.astype(jnp.int8), self.integers) * self.row_scales * scales
        # Joined as integers, since a CPU is slow to round and concatenate in one pass.
        digits = [first.astype(jnp.int8), jnp.rint((x - first) * FINE_STEPS).astype(jnp.int8)]
        coarse, fine = jnp.split(_product(jnp.concatenate(digits), self.integers), 2)
        return (coarse + fine * (1 / FINE_STEPS)) * self.row_scales * scales


def _product(
    integers: Int8[Array, "rows inputs"], weights: Int8[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    """Each of the two orders gives the same sums."""
    multiply = partial(
        jax.lax.dot_general,
        dimension_numbers=(((1,), (1,)), ((), ())),
        preferred_element_type=jnp.int32,
    )
    rows, inputs = integers.shape
    if rows > FEW_ROWS:
        return multiply(integers, weights).astype(jnp.float32)
    # A CPU has no quick kernel for one row.
    integers = jnp.broadcast_to(integers, (max(rows, 2), inputs))
    keep: Callable[[Array], Array] = jax.lax.optimization_barrier  # or XLA swaps them back
    # XLA would also leave the result transposed in memory, which slows all that follows.
    sums: Array = with_layout_constraint(keep(multiply(weights, integers)).T, Layout((0, 1)))
    return sums[:rows].astype(jnp.float32)


def _turned(x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows inputs"]:
    """Each block of inputs, times a Hadamard matrix. Doing it again undoes it."""
    size = math.gcd(x.shape[-1], TURNED_TOGETHER)
    with jax.default_matmul_precision("highest"):
        return (x.reshape(-1, size) @ _hadamard(size)).reshape(x.shape)


@cache
def _hadamard(size: int) -> Float[np.ndarray, "size size"]:
    signs = np.ones((1, 1), np.float32)
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return signs / math.sqrt(size)
