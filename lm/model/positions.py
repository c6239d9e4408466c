"""Rotary positions (Su et al. 2021). Learned positions are a plain table, in `decoder.py`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def rotate(
    x: Float[Array, "batch heads time head_size"],
    positions: Int[Array, "#batch time"],
    theta: float,
) -> Float[Array, "batch heads time head_size"]:
    """Turns pair i of each vector by position / theta^(2i / head_size).

    A rotated query times a rotated key then depends on their distance alone. As in Llama, the
    pairs are (i, i + head_size / 2).
    """
    pairs = x.shape[-1] // 2
    angles = positions[:, None, :, None] * theta ** (-jnp.arange(pairs) / pairs)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :pairs], x[..., pairs:]
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)
