"""What a check finds: how far a fast path is from the plain one, and how far rounding may take it.

Limits are counted in roundings, so one count serves both types. docs/checking.md derives each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

# The most that one rounding changes a number by, as a share of it. bfloat16 has 8 significant bits.
# float32 has 24, but a long sum rounds at each term, and 2^14 errors add up to 2^7 times one.
ROUNDING = {"bfloat16": 2.0**-8, "float32": 2.0**-17}


class Gap(NamedTuple):
    """Between the two results for one quantity, such as the gradient of the keys."""

    quantity: str
    figure: float
    limit: float

    @property
    def severity(self) -> float:
        """Above 1, it fails. A NaN does too."""
        if self.limit and np.isfinite(self.figure):
            return self.figure / self.limit
        return 0 if self.figure == 0 else np.inf


class Speed(NamedTuple):
    tokens_per_second: float
    mfu: float | None  # if the devices' peak is known


class Finding(NamedTuple):
    path: str  # what ran, as in "cudnn in bfloat16"
    gaps: Sequence[Gap]
    speed: Speed | None = None


class Inapplicable(Exception):
    """This machine would not take the path, so there is nothing to compare."""


def limit_of(roundings: int, dtype: jnp.dtype) -> float:
    return roundings * ROUNDING[dtype.name]


def relative_error(found: ArrayLike, expected: ArrayLike) -> float:
    """Of the worst vector along the last axis, so that one wrong token shows among a thousand.

    A vector whose terms cancel is short, but its error is not, so it counts as one of usual length.
    """
    ours, plain = np.atleast_1d(np.asarray(found, np.float64), np.asarray(expected, np.float64))
    lengths = np.linalg.norm(plain, axis=-1)
    usual = np.sqrt(np.mean(lengths**2))
    with np.errstate(all="ignore"):  # A NaN is a result, which fails.
        return float(np.max(np.linalg.norm(ours - plain, axis=-1) / np.maximum(lengths, usual)))
