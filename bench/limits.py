"""The peak arithmetic and memory speed of this machine's CPU, for the roofline."""

import timeit
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Limits:
    flops_per_second: float
    bytes_per_second: float

    def seconds(self, flops: float, bytes_read: float) -> float:
        return max(flops / self.flops_per_second, bytes_read / self.bytes_per_second)

    def __str__(self) -> str:
        return f"{self.flops_per_second / 1e9:.0f} GFLOP/s, {self.bytes_per_second / 1e9:.1f} GB/s"


def measure_limits() -> Limits:
    """The best of several float32 products in BLAS: a square one, and one too large for a cache."""
    square = np.ones((1536, 1536), np.float32)
    tall = np.ones((100_000, 1024), np.float32)
    # For a second or so, the system may keep both of BLAS's threads on one core.
    multiply = min(timeit.repeat(lambda: square @ square, number=1, repeat=60))
    read = min(timeit.repeat(lambda: tall @ tall[0], number=1, repeat=10))
    return Limits(2 * len(square) ** 3 / multiply, tall.nbytes / read)
