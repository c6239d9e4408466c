"""This machine's processor, memory and accelerators, found without starting JAX."""

import os
from contextlib import suppress
from glob import glob
from importlib.util import find_spec
from pathlib import Path

TPU_CHIPS_PER_POD_HOST = 4
_CPU_INFO = Path("/proc/cpuinfo")
_NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")
_TPU_CHIPS = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
_PCI_VENDORS, _GOOGLE = "/sys/bus/pci/devices/*/vendor", "0x1ae0"
_WSL_GPUS, _WSL_DRIVERS = Path("/dev/dxg"), Path("/usr/lib/wsl")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cpu_gains_from_bfloat16() -> bool:
    """Whether Linux lists instructions with which XLA's bfloat16 matmuls beat its float32 ones.

    AMD's AVX-512 does twice the work in bfloat16. Intel's does no more, so it needs its AMX tiles.
    Timing a matmul would tell on any CPU, but on a busy one it gives different answers.
    """
    words = _cpu_words()
    return "amx_bf16" in words or {"AuthenticAMD", "avx512_bf16"} <= words


def cpu_lacks_vnni() -> bool:
    """Whether Linux lists an x86 CPU without the instructions for 8-bit dot products."""
    words = _cpu_words()
    return "sse2" in words and not words & {"avx512_vnni", "avx_vnni"}


def _cpu_words() -> set[str]:
    return set(_CPU_INFO.read_text("ascii", "ignore").split()) if _CPU_INFO.exists() else set()


def host_memory_bytes() -> int | None:
    """The machine's, or its container's if that is less."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def nvidia_gpus() -> int:
    """How many this process may use."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return 0
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(name not in ("", "-1", "NoDevFiles") for name in visible.split(","))
    return len(list(_NVIDIA_GPUS.glob("*"))) or int(_has_nvidia_gpu_in_wsl())


def _has_nvidia_gpu_in_wsl() -> bool:
    """WSL2 shows all GPUs, of any make, as one device. Only the driver's files tell the make."""
    places = ("lib", "drivers/*")  # A container gets only the second.
    return _WSL_GPUS.exists() and any(
        any(_WSL_DRIVERS.glob(f"{place}/libcuda.so*")) for place in places
    )


def tpu_chips() -> int:
    return sum(len(glob(pattern)) for pattern in _TPU_CHIPS) if _may_use_tpus() else 0


def has_tpus() -> bool:
    """Whether or not their library is installed. Other makers' cards have such files too."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not any(map(glob, _TPU_CHIPS)):
        return False
    return any(Path(path).read_text("ascii").strip() == _GOOGLE for path in glob(_PCI_VENDORS))


def has_accelerator() -> bool:
    """Whether JAX will compute on a GPU or a TPU."""
    return bool(tpu_chips() or (nvidia_gpus() and find_spec("jax_plugins")))


def may_be_in_tpu_pod() -> bool:
    """Unless the workers are listed, only the cloud's metadata could say that there are none."""
    if workers := os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers and _may_use_tpus()
    return tpu_chips() > 0


def _may_use_tpus() -> bool:
    return os.environ.get("JAX_PLATFORMS") != "cpu" and find_spec("libtpu") is not None


def use_own_tpus_only() -> None:
    """Else a pod's worker waits for all the others to start JAX too (jax-ml/jax#19971)."""
    chosen = any(name in os.environ for name in ("TPU_PROCESS_BOUNDS", "TPU_VISIBLE_CHIPS"))
    if may_be_in_tpu_pod() and tpu_chips() in (0, TPU_CHIPS_PER_POD_HOST) and not chosen:
        os.environ.update(
            TPU_PROCESS_BOUNDS="1,1,1",
            TPU_CHIPS_PER_PROCESS_BOUNDS="2,2,1",
            TPU_VISIBLE_CHIPS="0,1,2,3",
        )
