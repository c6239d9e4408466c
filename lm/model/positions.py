"""Positions as waves: sinusoidal and rotary. Learned ones are an embedding, in `embeddings.py`."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig

SINUSOID_THETA = 10_000.0


def sinusoids(positions: Int[Array, "*shape"], size: int) -> Float[Array, "*shape size"]:
    """Entries 2i and 2i + 1 are the sine and cosine of position / 10000^(2i / size)."""
    entries = jnp.arange(size)
    angles = positions[..., None] * SINUSOID_THETA ** (-(entries - entries % 2) / size)
    return jnp.where(entries % 2, jnp.cos(angles), jnp.sin(angles))


def rotate(
    x: Float[Array, "batch heads time head_size"],
    positions: Int[Array, "#batch time"],
    config: ModelConfig,
) -> Float[Array, "batch heads time head_size"]:
    """Turns pair i of each vector by position times frequency i (Su et al. 2021).

    A rotated query times a rotated key then depends on their distance alone. As in Llama, the
    pairs are (i, i + n / 2), among the first n features. That is all of them, unless
    `model.rotary_fraction` leaves some as they are.
    """
    frequencies, attention_factor = rotary_frequencies(config)
    angles = positions[:, None, :, None] * jnp.asarray(frequencies)
    cos, sin = attention_factor * jnp.cos(angles), attention_factor * jnp.sin(angles)
    # A pair (a, b) becomes (a, b) cos + (b, a) (-sin, sin). In this form, with one cast and no
    # `jnp.split`, a GPU stores no part of the gradient.
    pairs = len(frequencies)
    y = x[..., : 2 * pairs].astype(jnp.promote_types(x.dtype, jnp.float32))
    swapped = jnp.concatenate([y[..., pairs:], y[..., :pairs]], axis=-1)
    cos, sin = jnp.concatenate([cos, cos], axis=-1), jnp.concatenate([-sin, sin], axis=-1)
    turned = (y * cos + swapped * sin).astype(x.dtype)
    if config.rotary_width == config.head_width:
        return turned
    return jnp.concatenate([turned, x[..., 2 * pairs :]], axis=-1)


def rotary_frequencies(config: ModelConfig) -> tuple[Float[np.ndarray, " pairs"], float]:
    """Each pair's radians per position, and the attention factor that scales queries and keys.

    Pair i has the frequency 1 / theta^(2i / n). To read a longer text than it was trained
    on, a model slows its pairs by `rope_factor`, so that it meets no angle that is new to it.
    Linear scaling slows them all (Chen et al. 2023). Llama 3's and YaRN (Peng et al. 2023) spare
    the fast ones, which have been through every angle already, and which tell neighbours apart.
    """
    pairs = config.rotary_width // 2
    frequencies = config.rope_theta ** (-np.arange(pairs) / pairs)
    if config.rope_scaling == "none":
        return frequencies, 1.0
    slowed = frequencies / config.rope_factor
    if config.rope_scaling == "linear":
        return slowed, 1.0

    assert config.rope_original_context is not None
    turns = config.rope_original_context * frequencies / (2 * math.pi)  # in the original context
    if config.rope_scaling == "llama3":
        kept = _ramp(turns, config.rope_low_freq_factor, config.rope_high_freq_factor)
        return kept * frequencies + (1 - kept) * slowed, 1.0

    # YaRN ramps over the pairs' numbers: from the one that makes beta_fast turns, to beta_slow's.
    first = pairs * math.log(turns[0] / config.rope_beta_fast, config.rope_theta)
    last = pairs * math.log(turns[0] / config.rope_beta_slow, config.rope_theta)
    if config.rope_truncate:
        first, last = math.floor(first), math.ceil(last)
    kept = 1 - _ramp(np.arange(pairs), max(first, 0), min(last, config.rotary_width - 1))
    attention_factor = config.rope_attention_factor or yarn_attention_factor(config.rope_factor)
    return kept * frequencies + (1 - kept) * slowed, attention_factor


def yarn_attention_factor(factor: float, slope: float = 1.0) -> float:
    """A softmax over more tokens is flatter, so YaRN sharpens it."""
    return 1 + 0.1 * slope * math.log(max(factor, 1))


def _ramp(x: Float[np.ndarray, " pairs"], start: float, end: float) -> Float[np.ndarray, " pairs"]:
    """0 up to `start`, 1 from `end` on, and a straight line between."""
    width = end - start if end != start else 1e-3  # A step is a very steep ramp.
    return np.asarray((x - start) / width).clip(0, 1)
