"""A shuffle that is computed, so that it needs no table and never changes."""

import math

import numpy as np
from jaxtyping import Int, UInt64

_ROUNDS = 6


def shuffled(
    places: Int[np.ndarray, " rows"], count: int, seed: int, epochs: Int[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"]:
    """What stands at these places of each epoch's permutation of 0 to `count` - 1.

    A Feistel network permutes a power of four; what lands beyond `count` goes through it again.
    """
    half = np.uint64(max(2, math.ceil((count - 1).bit_length() / 2)))  # in bits
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    keys = mix(mix(np.full(len(places), seed, np.uint64)) + epochs.astype(np.uint64))
    values = places.astype(np.uint64)
    outside = np.ones(len(places), bool)
    while outside.any():
        left = values[outside] >> half
        right = values[outside] & low_bits
        key = keys[outside]
        for _ in range(_ROUNDS):
            key = mix(key)
            left, right = right, left ^ (mix(key + right) & low_bits)
        values[outside] = (left << half) | right
        outside = values >= count
    return values.astype(np.int64)


def mix(x: UInt64[np.ndarray, " rows"]) -> UInt64[np.ndarray, " rows"]:
    """SplitMix64. NumPy's generators may change between releases, and a run's order must not."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))
