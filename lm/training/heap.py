"""glibc cannot always reuse a step's freed workspace, and would then keep several of them."""

import mmap
from pathlib import Path

from lm.tuning import glibc

SLACK_BYTES = 128 << 20
_SIZES = Path("/proc/self/statm")


class HeapWatch:
    """Gives free pages back, but only when the process has grown: taking them again is slow."""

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
