"""glibc's malloc, which on a CPU also holds XLA's buffers."""

import ctypes
import mmap
import platform
from pathlib import Path

SLACK_BYTES = 128 << 20
_SIZES = Path("/proc/self/statm")
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """XLA frees its buffers each step, and glibc would fault them in again, page by page."""
    if libc := glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)


def reserve_huge_pages(size: int) -> None:
    """Lets the next `size` bytes that are allocated lie in huge pages, which are quicker to read.

    NumPy asks Linux for them in any large array, and after `keep_freed_memory`, that outlives it.
    """
    import numpy as np

    np.empty(size, np.uint8)


def release_freed_memory() -> None:
    if libc := glibc():
        libc.malloc_trim(0)


class HeapTrimmer:
    """glibc cannot always reuse a step's freed workspace, and would then keep several of them.

    This gives free pages back, but only when the process has grown: taking them again is slow.
    """

    def __init__(self, platform: str = "cpu") -> None:
        self._libc = glibc() if platform == "cpu" and _SIZES.exists() else None
        self._settled: int | None = 0  # so that the first check trims what compiling left
        if self._libc:
            self._libc.malloc_trim(0)  # Placing the state has left holes.

    def check(self) -> None:
        """To be called after each step."""
        if self._libc is None:
            return
        _, pages, of_files, *_ = map(int, _SIZES.read_text().split())
        resident = (pages - of_files) * mmap.PAGESIZE
        if self._settled is None:
            self._settled = resident
        elif resident > self._settled + SLACK_BYTES:
            self._libc.malloc_trim(0)
            self._settled = None
