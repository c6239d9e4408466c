"""Positions as waves: sinusoidal and rotary. Learned ones are a plain table, in `decoder.py`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

SINUSOID_THETA = 10_000.0


def sinusoids(positions: Int[Array, "*shape"], size: int) -> Float[Array, "*shape size"]:
    """Entries 2i and 2i + 1 are the sine and cosine of position / 10000^(2i / size)."""
    entries = jnp.arange(size)
    angles = positions[..., None] * SINUSOID_THETA ** (-(entries - entries % 2) / size)
    return jnp.where(entries % 2, jnp.cos(angles), jnp.sin(angles))


def rotate(
    x: Float[Array, "batch heads time head_size"],
    positions: Int[Array, "#batch time"],
    theta: float,
) -> Float[Array, "batch heads time head_size"]:
    """Turns pair i of each vector by position / theta^(2i / head_size) (Su et al. 2021).

    A rotated query times a rotated key then depends on their distance alone. As in Llama, the
    pairs are (i, i + head_size / 2).
    """
    pairs = x.shape[-1] // 2
    angles = positions[:, None, :, None] * theta ** (-jnp.arange(pairs) / pairs)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :pairs], x[..., pairs:]
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)
