"""The peak arithmetic and memory speed of this machine's CPU, for the roofline."""

import timeit
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

SIDE = 1536


@dataclass(frozen=True)
class Limits:
    flops_per_second: float
    bytes_per_second: float
    bfloat16_flops_per_second: float

    def seconds(self, flops: float, bytes_read: float, in_bfloat16: bool) -> float:
        peak = self.bfloat16_flops_per_second if in_bfloat16 else self.flops_per_second
        return max(flops / peak, bytes_read / self.bytes_per_second)

    def __str__(self) -> str:
        return (
            f"{self.flops_per_second / 1e9:.0f} GFLOP/s in float32, "
            f"{self.bfloat16_flops_per_second / 1e9:.0f} in bfloat16, and "
            f"{self.bytes_per_second / 1e9:.1f} GB/s"
        )


def measure_limits() -> Limits:
    """The best of several products: square ones in BLAS and XLA, and one too large for a cache."""
    square = np.ones((SIDE, SIDE), np.float32)
    tall = np.ones((100_000, 1024), np.float32)
    # For a second or so, the system may keep both of BLAS's threads on one core.
    in_blas = min(timeit.repeat(lambda: square @ square, number=1, repeat=60))
    read = min(timeit.repeat(lambda: tall @ tall[0], number=1, repeat=10))
    wide = min(in_blas, _seconds_in_xla(jnp.asarray(square)))
    narrow = _seconds_in_xla(jnp.asarray(square, jnp.bfloat16))
    return Limits(2 * SIDE**3 / wide, tall.nbytes / read, 2 * SIDE**3 / narrow)


def _seconds_in_xla(square: jax.Array) -> float:
    def multiply() -> None:
        jnp.matmul(square, square, preferred_element_type=jnp.float32).block_until_ready()

    return min(timeit.repeat(multiply, number=1, repeat=30))
