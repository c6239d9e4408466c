"""Which devices compute, and in what precision."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from lm.config.base import Precision
from lm.errors import UserError, log, require_at_least
from lm.runtime.hardware import BY_KIND, Gpu, Hardware, Tpu
from lm.runtime.machine import has_tpus, host_memory_bytes, nvidia_gpus

Device = Any  # jax.Device, which type checkers see as a variable

MAX_LOCAL_DEVICES = 1024
CPU_MEMORY_SHARE = 0.6  # The rest is for the system, and for a save on its way to the disk.
GPU_MEMORY_SHARE = 0.9  # The rest is for the driver and NCCL.
DETERMINISTIC_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


def local_devices(count: int | None = None) -> list[Device]:
    """All of this machine's devices, or `count` of them. A CPU is split into as many as asked."""
    if count is not None:
        require_at_least("--devices", count, 1)
        if count > MAX_LOCAL_DEVICES:
            raise UserError(f"--devices can be {MAX_LOCAL_DEVICES} at most, not {count:,}.")
        with suppress(RuntimeError):  # Too late once JAX has started; the check below reports that.
            jax.config.update("jax_num_cpu_devices", count)
    devices = jax.local_devices()
    if devices[0].platform == "cpu" and nvidia_gpus():
        log.warning(
            "Warning: this machine has an NVIDIA GPU, and JAX runs on the CPU. To use it: "
            'make install EXTRAS=cuda12, or pip install "jax[cuda12]".'
        )
    elif devices[0].platform == "cpu" and has_tpus():
        log.warning(
            "Warning: this machine has a TPU, and JAX runs on the CPU. To use it: "
            'make install EXTRAS=tpu, or pip install "jax[tpu]".'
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
        known = chip_memory(chip) if chip else None
        return (local[0].memory_stats() or {}).get("bytes_limit") or known
    total = host_memory_bytes()
    return int(CPU_MEMORY_SHARE * total) // len(local) if total else None


def chip_memory(chip: Gpu | Tpu) -> int:
    names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    share = float(next(filter(None, map(os.environ.get, names)), GPU_MEMORY_SHARE))
    return int(1e9 * chip.gigabytes * (share if isinstance(chip, Gpu) else 1))


def peak_flops(devices: Sequence[Device], dtype: jnp.dtype) -> float | None:
    """It is known only in the type that the chip is quickest in."""
    chip = BY_KIND.get(devices[0].device_kind)
    return chip.tflops * 1e12 * len(devices) if chip and dtype == chip.precision else None


def check_attached(hardware: Hardware, devices: Sequence[Device]) -> None:
    """A price is that of some hardware, so on any other, the budget would be wrong."""
    kind = devices[0].device_kind
    if BY_KIND.get(kind) != hardware.chip or len(devices) != hardware.devices:
        raise UserError(
            f"--hardware names {hardware.name}, and this run would train on {len(devices)} x "
            f"{kind}. To plan for that hardware, add --dry-run. To train here, leave it out."
        )


def nvidia_generation(device: Device) -> float:
    """Its compute capability: 7.5 for a T4, 8 for an A100, 9 for an H100; 0 for other makes."""
    capability = str(getattr(device, "compute_capability", ""))
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else 0


def stand_in_devices(hosts: int, per_host: int, like: Device | Hardware) -> list[Device]:
    """For planning: all that a layout asks of devices that are not attached."""
    if isinstance(like, Hardware):
        kind, capability = like.chip.kind, getattr(like.chip, "capability", "")
    else:
        kind, capability = like.device_kind, getattr(like, "compute_capability", "")
    facts = {"platform": like.platform, "device_kind": kind, "compute_capability": capability}
    return [SimpleNamespace(process_index=n // per_host, **facts) for n in range(hosts * per_host)]


def configure_xla(deterministic: bool) -> None:
    """For training. XLA reads these once, when JAX first computes."""
    # It would leave a quarter of each card unused. It refuses to start if both names are set.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    flags = os.environ.get("XLA_FLAGS", "")
    if deterministic and DETERMINISTIC_FLAGS not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {DETERMINISTIC_FLAGS}".strip()


def compute_dtype(precision: Precision, device: Device) -> jnp.dtype:
    """On a CPU, `auto` is float32 here. `planning/precision.py` decides that for training."""
    if precision not in ("auto", "float32", "bfloat16"):
        raise UserError(f"The precision must be auto, float32 or bfloat16, not {precision}.")
    if precision == "auto":
        is_old = device.platform == "gpu" and 0 < nvidia_generation(device) < 8
        precision = "float32" if device.platform == "cpu" or is_old else "bfloat16"
    return jnp.dtype(precision)


def true_precision(dtype: jnp.dtype, platform: str) -> AbstractContextManager[object]:
    """Accelerators round the inputs of float32 matmuls unless told not to."""
    if dtype == jnp.float32 and platform != "cpu":
        return jax.default_matmul_precision("highest")  # type: ignore[no-any-return]
    return nullcontext()
