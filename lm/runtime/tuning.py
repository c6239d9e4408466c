"""Settings for a whole process. The commands make them; a program that imports lm must ask."""

import gc
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm.files import cache_folder
from lm.runtime.allocator import keep_freed_memory
from lm.runtime.machine import has_accelerator, use_own_tpus_only

COMPILED_BYTES = 1 << 30  # Beyond this, JAX removes those unused for longest.


def tune_process(*, cache: bool = True) -> None:
    """Makes this process as fast as the commands are. Call it first, before anything computes.

    It collects garbage less often, and on a CPU keeps freed memory for reuse. Unless `cache` is
    false, it keeps compiled programs on disk.
    """
    collect_less_often()
    # An accelerator has its own memory, and its host's many threads would queue for one arena.
    if not has_accelerator():
        keep_freed_memory()
    if cache and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        _keep_compiled_programs()


def tune_for_inference() -> None:
    """For a command that runs a model, and trains none."""
    share_accelerators()
    tune_process()


def share_accelerators() -> None:
    """JAX would claim three quarters of each GPU at once, which a training run may be using."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    use_own_tpus_only()


def collect_less_often() -> None:
    """By default, Python would keep rescanning what JAX imports, and a vocabulary's tokens."""
    gc.set_threshold(10_000)


def _keep_compiled_programs() -> None:
    folder = cache_folder("compiled")
    with suppress(OSError):  # Without it, starts are only slower.
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            _suggest("jax_compilation_cache_dir", str(folder))
            _suggest("jax_compilation_cache_max_size", COMPILED_BYTES)
            _suggest("jax_persistent_cache_min_compile_time_secs", 0.02)
            _empty_when_bad(folder)


def _empty_when_bad(folder: Path) -> None:
    """JAX never replaces an entry that a full disk cut short, and warns of it at every start."""
    show = warnings.showwarning

    def notice(message: Warning | str, *details: Any, **named: Any) -> None:
        if "persistent compilation cache entry" not in str(message):
            show(message, *details, **named)
            return
        for path in folder.glob("*"):
            with suppress(OSError):
                path.unlink()

    warnings.showwarning = notice


def _suggest(option: str, value: object) -> None:
    """The user's own variable wins. JAX reads variables when it is imported, which is slow."""
    if option.upper() not in os.environ:
        os.environ[option.upper()] = str(value)
        if "jax" in sys.modules:
            sys.modules["jax"].config.update(option, value)
