"""Matmuls whose types and layouts are chosen by hand, because autodiff's would be slow."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

# Before this version, the CPU's fast kernels refuse a left operand that is transposed.
CPU_READS_TRANSPOSED = jax.__version_info__ >= (0, 12)
# XLA has other kernels for thinner matrices, and some of those abort on the forms used here.
SMALLEST_SIDE = 8
# A transposed operand is slow to read. Once it is so many times as large as the other, as logits
# are, it pays to swap the two and transpose the result.
LONG_SIDE = 8

Matrices = Float[Array, "*batch _ _"]


def einsum_float32(
    spec: str, a: Float[Array, "..."], b: Float[Array, "..."]
) -> Float[Array, "..."]:
    """For a result that feeds a softmax. Autodiff would do the backward matmuls in float32 too."""
    return _einsum(spec, a, b) if a.dtype == jnp.float32 else _with_narrow_gradient(spec, a, b)


def _einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32)


def _backward(spec: str, inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, ...]:
    narrow, pull_back = jax.vjp(partial(jnp.einsum, spec), *inputs)
    return tuple(pull_back(gradient.astype(narrow.dtype)))


_with_narrow_gradient = jax.custom_vjp(_einsum, nondiff_argnums=(0,))
_with_narrow_gradient.defvjp(lambda spec, a, b: (_einsum(spec, a, b), (a, b)), _backward)


def matmul(
    a: Matrices,
    b: Matrices,
    result: DTypeLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Matrices:
    """a @ b in the form that the device is fastest at. It is for code that needs no autodiff."""

    def plain(a: Matrices, b: Matrices) -> Matrices:
        return jnp.einsum(_spec(transpose_a, transpose_b), a, b, preferred_element_type=result)

    def on_cpu(a: Matrices, b: Matrices) -> Matrices:
        return cpu_matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b).astype(result)

    return jnp.asarray(jax.lax.platform_dependent(a, b, cpu=on_cpu, default=plain))


def cpu_matmul(
    a: Matrices, b: Matrices, *, transpose_a: bool = False, transpose_b: bool = False
) -> Matrices:
    """a @ b, summed and returned in float32.

    XLA gives a product to the CPU's bfloat16 kernels only if its result is float32 and its operands
    lie in memory row by row. Otherwise it silently widens them, and takes twice as long.
    """
    spec, wide = _spec(transpose_a, transpose_b), jnp.promote_types(a.dtype, jnp.float32)
    if min(*a.shape[-2:], *b.shape[-2:]) < SMALLEST_SIDE:
        return jnp.einsum(spec, a.astype(wide), b.astype(wide))
    if transpose_a and not CPU_READS_TRANSPOSED:
        b = b.mT if transpose_b else b
        (terms, rows), columns = a.shape[-2:], b.shape[-1]
        # Either a is transposed, or b and the result are, whichever moves fewer bytes.
        if terms * rows * a.itemsize <= columns * (terms * b.itemsize + rows * wide.itemsize):
            return cpu_matmul(a.mT, b)
        return cpu_matmul(b.mT, a).mT
    if transpose_a and not transpose_b and a.shape[-1] >= LONG_SIDE * b.shape[-1]:
        return cpu_matmul(b, a, transpose_a=True).mT
    product = jnp.einsum(spec, _row_by_row(a), _row_by_row(b), preferred_element_type=wide)
    # Without the barrier, XLA would transpose the operands in order to spare a later transpose.
    return jnp.asarray(jax.lax.optimization_barrier(product))


def _row_by_row(x: Matrices) -> Matrices:
    """A flat array has only one layout, and the barrier hides the transposes that made it."""
    return jnp.reshape(jax.lax.optimization_barrier(x.ravel()), x.shape)


def _spec(transpose_a: bool, transpose_b: bool) -> str:
    return f"...{'km' if transpose_a else 'mk'},...{'nk' if transpose_b else 'kn'}->...mn"
