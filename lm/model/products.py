"""Matmuls whose results feed a softmax, and so are float32 whatever their inputs are."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def einsum_float32(
    spec: str, a: Float[Array, "..."], b: Float[Array, "..."]
) -> Float[Array, "..."]:
    """`jnp.einsum`. Autodiff would do the backward matmuls in float32 too, which is slow."""
    return _einsum(spec, a, b) if a.dtype == jnp.float32 else _with_narrow_gradient(spec, a, b)


def _einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32)


def _backward(spec: str, inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, ...]:
    narrow, pull_back = jax.vjp(partial(jnp.einsum, spec), *inputs)
    return tuple(pull_back(gradient.astype(narrow.dtype)))


_with_narrow_gradient = jax.custom_vjp(_einsum, nondiff_argnums=(0,))
_with_narrow_gradient.defvjp(lambda spec, a, b: (_einsum(spec, a, b), (a, b)), _backward)
