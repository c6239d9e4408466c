"""How much more of its devices' memory this process can take, whatever else is running."""

import ctypes
from collections.abc import Sequence

from lm.runtime.devices import Device, memory_bytes, nvidia_generation

ASSUMED_FREE_BYTES = 4 << 30  # beside a second copy of the weights, on a device of unknown size


def free_memory_bytes(local: Sequence[Device], known: int) -> int:
    """What the fullest device has left. At least `known` bytes of each are, or will be, in use."""
    limit = memory_bytes(local)

    def free_on(device: Device) -> int:
        counts = device.memory_stats() or {}
        in_use = max(counts.get("bytes_in_use", 0), known)
        capacity = limit or 2 * in_use + ASSUMED_FREE_BYTES
        if nvidia_generation(device):  # JAX's limit takes no account of other processes.
            claimed = counts.get("pool_bytes", counts.get("bytes_in_use", known))
            capacity = min(capacity, claimed + unclaimed_bytes(device.local_hardware_id))
        return int(capacity - in_use)

    return min(map(free_on, local))


def unclaimed_bytes(ordinal: int) -> int:
    """What no process has taken of an NVIDIA card. JAX has already started the driver."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(cuda, function)(*arguments):
            raise RuntimeError(f"NVIDIA's driver gave the error {status} in {function}.")

    card, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuDeviceGet", ctypes.byref(card), ordinal)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), card)  # the one that JAX uses
    call("cuCtxPushCurrent_v2", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    call("cuCtxPopCurrent_v2", ctypes.byref(context))
    call("cuDevicePrimaryCtxRelease_v2", card)
    return free.value
