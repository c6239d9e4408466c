"""glibc cannot always reuse a step's freed workspace, and would then keep several of them."""

import ctypes
import mmap
import platform
from pathlib import Path

SLACK_BYTES = 128 << 20
_SIZES = Path("/proc/self/statm")


class HeapWatch:
    """Gives free pages back, but only when the process has grown: taking them again is slow."""

    def __init__(self) -> None:
        is_glibc = platform.libc_ver()[0] == "glibc" and _SIZES.exists()
        self._libc = ctypes.CDLL(None) if is_glibc else None
        self._settled: int | None = 0
        self.check()  # Placing the state has left holes,
        self._settled = 0  # and compiling the first step will too.

    def check(self) -> None:
        """To be called after each step."""
        if self._libc is None:
            return
        resident = int(_SIZES.read_text().split()[1]) * mmap.PAGESIZE
        if self._settled is None:
            self._settled = resident
        elif resident > self._settled + SLACK_BYTES:
            self._libc.malloc_trim(0)
            self._settled = None
