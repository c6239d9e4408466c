"""Settings for a whole process. The commands make them; a program that imports lm must ask."""

import ctypes
import mmap
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

from lm.files import cache_folder
from lm.machine import has_accelerator

COMPILED_BYTES = 1 << 30  # Beyond this, JAX removes those unused for longest.
HUGE_HEAP_BYTES = 32 << 30
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_process(*, cache: bool = True) -> None:
    """Makes this process as fast as the commands are. Call it first, before anything computes.

    On a CPU it keeps freed memory for reuse. Unless `cache` is false, it keeps compiled programs
    on disk.
    """
    # An accelerator has its own memory, and its host's many threads would queue for one arena.
    if not has_accelerator() and (libc := glibc()):
        _keep_freed_memory(libc)
        _use_huge_pages(libc)
    if cache and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        _keep_compiled_programs()


def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _keep_compiled_programs() -> None:
    folder = cache_folder("compiled")
    with suppress(OSError):  # Without it, starts are only slower.
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            _suggest("jax_compilation_cache_dir", str(folder))
            _suggest("jax_compilation_cache_max_size", COMPILED_BYTES)
            _suggest("jax_persistent_cache_min_compile_time_secs", 0.02)


def _suggest(option: str, value: object) -> None:
    """The user's own variable wins. JAX reads variables when it is imported, which is slow."""
    if option.upper() not in os.environ:
        os.environ[option.upper()] = str(value)
        if "jax" in sys.modules:
            sys.modules["jax"].config.update(option, value)


def _keep_freed_memory(libc: ctypes.CDLL) -> None:
    """XLA frees its buffers each step, and glibc would fault them in again, page by page."""
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_ARENA_MAX, 1)


def _use_huge_pages(libc: ctypes.CDLL) -> None:
    """glibc's own switch works only at a process's start, so we grow the heap and mark it.

    That takes addresses, not memory, and is skipped where addresses are rationed too.
    """
    import resource

    with suppress(OSError):
        is_strict = Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
        limits = {
            resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
        }
        if is_strict or limits != {resource.RLIM_INFINITY}:
            return
        size = ctypes.c_size_t(
            min(HUGE_HEAP_BYTES, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2)
        )
        libc.valloc.restype = ctypes.c_void_p
        if start := ctypes.c_void_p(libc.valloc(size)):
            libc.madvise(start, size, mmap.MADV_HUGEPAGE)
            libc.valloc(1 << 26)  # Never used or freed, so that no trim takes the heap's end off.
            libc.free(start)
