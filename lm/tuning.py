"""Settings for a whole process. The commands make them; a program that imports lm must ask."""

import ctypes
import os
import platform
import sys
from contextlib import suppress

from lm.files import cache_folder

COMPILED_BYTES = 1 << 30  # Beyond this, JAX removes those unused for longest.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_process(*, cache: bool = True) -> None:
    """Makes this process as fast as the commands are. Call it first, before anything computes.

    It keeps freed memory for reuse, and unless `cache` is false, compiled programs on disk.
    """
    _keep_freed_memory()
    if cache and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        _keep_compiled_programs()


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


def _keep_freed_memory() -> None:
    """XLA frees its buffers each step, and glibc would fault them in again, page by page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)
