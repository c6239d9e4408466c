"""Which devices compute, and in what precision."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from lm.config import Precision
from lm.errors import UserError, log
from lm.hardware import BY_KIND, Gpu, Hardware, Tpu
from lm.machine import gpu_memory_share, nvidia_gpus

Device = Any  # jax.Device, which type checkers see as a variable

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
DETERMINISTIC_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


def local_devices(count: int | None = None) -> list[Device]:
    """All of this machine's devices, or `count` of them. A CPU is split into as many as asked."""
    if count is not None:
        if count < 1:
            raise UserError(f"--devices must be at least 1, not {count}.")
        with suppress(RuntimeError):  # Too late once JAX has started; the check below reports that.
            jax.config.update("jax_num_cpu_devices", count)
    devices = jax.local_devices()
    if devices[0].platform == "cpu" and nvidia_gpus():
        log.warning(
            "Warning: this machine has an NVIDIA GPU, and JAX runs on the CPU. To use it: "
            'make install EXTRAS=cuda12, or pip install "jax[cuda12]".'
        )
    if len(devices) < (count or 0):
        hint = " A CPU can be split only before JAX first computes; set JAX_NUM_CPU_DEVICES."
        raise UserError(
            f"{count} devices were asked for, and JAX has {len(devices)}."
            + (hint if devices[0].platform == "cpu" else "")
        )
    return list(devices[:count])


def memory_bytes(local: Sequence[Device]) -> int | None:
    """What one of this host's devices can hold in all, so it is the same at each start."""
    if local[0].platform != "cpu":
        chip = BY_KIND.get(local[0].device_kind)  # Some allocators keep no count.
        return (local[0].memory_stats() or {}).get("bytes_limit") or (chip and chip_memory(chip))
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    # The system, and the copy of the state that a save makes, need the rest.
    return int(0.6 * min(limits)) // len(local) if limits else None


def chip_memory(chip: Gpu | Tpu) -> int:
    return int(1e9 * chip.gigabytes * (gpu_memory_share() if isinstance(chip, Gpu) else 1))


def peak_flops(devices: Sequence[Device], dtype: jnp.dtype) -> float | None:
    chip = BY_KIND.get(devices[0].device_kind)
    return chip.tflops * 1e12 * len(devices) if chip and dtype == jnp.bfloat16 else None


def nvidia_generation(device: Device) -> float:
    """Its compute capability: 7.5 for a T4, 8 for an A100, 9 for an H100; 0 for other makes."""
    capability = str(getattr(device, "compute_capability", ""))
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else 0


def as_if_on(hosts: int, local: Sequence[Device]) -> list[Device]:
    """Stand-ins for the devices of as many hosts like this one, to plan with."""
    facts = ("platform", "device_kind", "compute_capability")
    like = {name: getattr(local[0], name, "") for name in facts}
    return [SimpleNamespace(process_index=host, **like) for host in range(hosts) for _ in local]


def stand_ins(hardware: Hardware) -> list[Device]:
    """For the devices of hardware that is not attached."""
    like = SimpleNamespace(
        platform=hardware.platform,
        device_kind=hardware.chip.kind,
        compute_capability=getattr(hardware.chip, "capability", ""),
    )
    return as_if_on(hardware.hosts, [like] * hardware.devices_a_host)


def make_deterministic() -> None:
    """Asks GPUs for repeatable sums. XLA reads its flags once, when JAX first computes."""
    flags = os.environ.get("XLA_FLAGS", "")
    if DETERMINISTIC_FLAGS not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {DETERMINISTIC_FLAGS}".strip()


def compute_dtype(precision: Precision, device: Device) -> jnp.dtype:
    """Parameters are always float32. `auto` computes in bfloat16 where that is faster."""
    if precision not in ("auto", "float32", "bfloat16"):
        raise UserError(f"The precision must be auto, float32 or bfloat16, not {precision}.")
    if precision == "auto":
        is_old = device.platform == "gpu" and 0 < nvidia_generation(device) < 8
        precision = "float32" if device.platform == "cpu" or is_old else "bfloat16"
    return jnp.dtype(precision)


def true_precision(dtype: jnp.dtype, platform: str) -> AbstractContextManager[object]:
    """Accelerators round the inputs of float32 products unless told not to."""
    if dtype == jnp.float32 and platform != "cpu":
        return jax.default_matmul_precision("highest")  # type: ignore[no-any-return]
    return nullcontext()
