"""Which devices compute, and in what precision."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import jax
import jax.numpy as jnp

from lm.config import Precision
from lm.errors import UserError

Device = Any  # jax.Device, which type checkers see as a variable


def local_devices(count: int | None = None) -> list[Device]:
    """All of this machine's devices, or `count` of them. A CPU is split into as many as asked."""
    if count is None:
        return list(jax.local_devices())
    if count < 1:
        raise UserError(f"--devices must be at least 1, not {count}.")
    with suppress(RuntimeError):  # Too late once JAX has started; the check below reports that.
        jax.config.update("jax_num_cpu_devices", count)
    devices = jax.local_devices()
    if len(devices) < count:
        hint = " A CPU can be split only before JAX first computes; set JAX_NUM_CPU_DEVICES."
        raise UserError(
            f"{count} devices were asked for, and JAX has {len(devices)}."
            + (hint if devices[0].platform == "cpu" else "")
        )
    return list(devices[:count])


def compute_dtype(precision: Precision, platform: str) -> jnp.dtype:
    """Parameters are always float32. `auto` computes in bfloat16 where that is faster."""
    if precision not in ("auto", "float32", "bfloat16"):
        raise UserError(f"The precision must be auto, float32 or bfloat16, not {precision}.")
    if precision == "auto":
        precision = "float32" if platform == "cpu" else "bfloat16"
    return jnp.dtype(precision)


def true_precision(dtype: jnp.dtype, platform: str) -> AbstractContextManager[object]:
    """Accelerators round the inputs of float32 products unless told not to."""
    if dtype == jnp.float32 and platform != "cpu":
        return jax.default_matmul_precision("highest")  # type: ignore[no-any-return]
    return nullcontext()
