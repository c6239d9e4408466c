"""bfloat16 on a CPU, which has instructions for it in matmuls and nowhere else.

So the activations stay float32, and are rounded only on their way into a product, in the backward
pass as in the forward one. An accelerator keeps bfloat16 activations, and needs none of this.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lm.model.attention import Attend, Heads, KVHeads
from lm.model.products import cpu_matmul

Unprojected = Float[Array, "tokens inputs"]
Kernel = Float[Array, "inputs outputs"]
Projected = Float[Array, "tokens outputs"]


def round_in_linear_layers(model: nnx.Module, dtype: jnp.dtype) -> None:
    """For a model that was assembled for one step. As elsewhere, only `matrices` are rounded."""

    def is_linear(part: object) -> bool:
        return isinstance(part, nnx.Linear)

    def dot_general(x: Array, kernel: Kernel, *_: Any, **__: Any) -> Array:
        return _project(dtype, x.reshape(-1, len(kernel)), kernel).reshape(*x.shape[:-1], -1)

    for layer in filter(is_linear, jax.tree.leaves(model, is_linear)):
        if layer.kernel.get_metadata()["role"].is_matrix and layer.dtype == jnp.float32:
            layer.dot_general = dot_general


def with_rounded_inputs(kernel: Attend, dtype: jnp.dtype) -> Attend:
    """A kernel multiplies in the type of the queries, keys and values that it is given."""

    def attend(q: Heads, k: KVHeads, v: KVHeads, *others: Any) -> Heads:
        return kernel(q.astype(dtype), k.astype(dtype), v.astype(dtype), *others).astype(q.dtype)

    return attend


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(dtype: jnp.dtype, x: Unprojected, kernel: Kernel) -> Projected:
    return _forward(dtype, x, kernel)[0]


def _forward(
    dtype: jnp.dtype, x: Unprojected, kernel: Kernel
) -> tuple[Projected, tuple[Unprojected, Kernel]]:
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    return cpu_matmul(x, kernel), (x, kernel)


def _backward(
    dtype: jnp.dtype, rounded: tuple[Unprojected, Kernel], gradient: Projected
) -> tuple[Unprojected, Kernel]:
    x, kernel = rounded
    gradient = gradient.astype(dtype)
    return cpu_matmul(gradient, kernel, transpose_b=True), cpu_matmul(x, gradient, transpose_a=True)


_project.defvjp(_forward, _backward)
