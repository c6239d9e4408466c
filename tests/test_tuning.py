"""Each in a process of its own, since the settings last as long as it does."""

import os
import platform
import subprocess
import sys

import pytest

from tests.helpers import ROOT


def printed(program):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    environment |= {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


@pytest.mark.slow
def test_the_cache_is_bounded_and_only_on_request():
    shown = "print(jax.config.jax_compilation_cache_dir, jax.config.jax_compilation_cache_max_size)"
    tuned = f"{os.environ['LM_CACHE']}/compiled {2**30}\n"
    assert printed(f"import lm; lm.tune_process(); import jax; {shown}") == tuned
    late = f"import jax, lm; lm.load; {shown}; lm.tune_process(); {shown}"
    assert printed(late) == "None -1\n" + tuned


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")
def test_freed_memory_is_kept_until_the_process_grows():
    program = """
import lm
from lm.runtime.allocator import HeapTrimmer
lm.tune_process()
def megabytes(): return int(open("/proc/self/statm").read().split()[1]) // 256
watch, start = HeapTrimmer(), megabytes()
watch.check(), watch.check()
workspace = b"x" * 200_000_000
del workspace
kept = megabytes() - start
watch.check()
print(kept > 150, megabytes() - start < 50)
"""
    assert printed(program).split() == ["True"] * 2
