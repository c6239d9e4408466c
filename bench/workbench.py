"""Where contestants run: each in a new process, with the inputs that the user pointed to."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.runtime.machine import cpu_gains_from_bfloat16

ROOT = Path(__file__).parent.parent

# What our commands do for themselves, and PyTorch's own switch for huge pages.
TUNED_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=2147483647",
    "THP_MEM_ALLOC_ENABLE": "1",
}


def peer_environments() -> dict[str, dict[str, str]]:
    """Each way to run a PyTorch peer's training, by the words that follow its name.

    Autocast is tried where the CPU has the instructions, though it does not help at every size.
    """
    ways = {"in float32": TUNED_ALLOCATOR}
    if cpu_gains_from_bfloat16():
        ways["under autocast"] = TUNED_ALLOCATOR | {"BENCH_AUTOCAST": "1"}
    return ways


@dataclass(frozen=True)
class Finished:
    text: str
    seconds: float
    seconds_to_last_output: float
    peak_bytes: int
    errors: str = ""

    @property
    def programs(self) -> int:
        """How many programs one of our commands compiled, if it ran with empty caches."""
        return self.errors.count("Finished XLA compilation")

    @property
    def answer(self) -> Any:
        """The JSON on the last line of the output, where a worker prints its result."""
        return json.loads(self.text.splitlines()[-1])


@dataclass(frozen=True)
class Workbench:
    scratch: Path
    data: Path | None = None
    nanogpt: Path | None = None
    toy: bool = False  # tiny sizes, to see that it all runs
    peer_batch: int | None = None
    our_python: str = sys.executable  # lm's side may have another, and so another JAX.
    # By default lm runs on the CPU, as the peers do, even where there is a GPU.
    environment: Mapping[str, str] = field(default_factory=lambda: {"JAX_PLATFORMS": "cpu"})
    nanochat: Path | None = None

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def input(self, name: str) -> Path:
        if self.data is None or not (self.data / name).exists():
            raise UserError(f"This needs --data, a folder that has {name}.")
        return self.data.absolute() / name

    def checkout(self) -> Path:
        if self.nanogpt is None or not (self.nanogpt / "configurator.py").exists():
            raise UserError("This needs --nanogpt, a checkout of nanoGPT.")
        return self.nanogpt.absolute()

    def nanochat_checkout(self) -> Path:
        if self.nanochat is None or not (self.nanochat / "nanochat" / "core_eval.py").exists():
            raise UserError("This needs --nanochat, a checkout of nanochat.")
        return self.nanochat.absolute()

    def python(
        self, *arguments: object, env: Mapping[str, str] = {}, cwd: Path | None = None
    ) -> Finished:
        return self.run(sys.executable, *arguments, env=env, cwd=cwd)

    def run(
        self, *arguments: object, env: Mapping[str, str] = {}, cwd: Path | None = None
    ) -> Finished:
        command = list(map(str, arguments))
        ours = {"LM_CACHE": str(self.scratch / "cache"), "PYTHONPATH": str(ROOT)}
        inherited = dict(os.environ)
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed peers have their bytecode.
        if not self.toy:  # It would make a cold start warm.
            inherited.pop("JAX_COMPILATION_CACHE_DIR", None)
        done = subprocess.run(
            [sys.executable, "-m", "bench.meter", *command],
            env={**inherited, **ours, **self.environment, **env},
            cwd=cwd or self.scratch,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        errors = done.stderr.decode(errors="replace")
        if done.returncode:
            raise UserError(f"{' '.join(command)} failed:\n{errors[-2000:]}")
        return Finished(**json.loads(done.stdout), errors=errors)

    def lm(self, *arguments: object, cold: bool = False) -> Finished:
        """One of our commands. A cold one has no compiled programs and no token store yet."""
        env = {"LM_CACHE": str(self.folder()), "JAX_LOG_COMPILES": "1"} if cold else {}
        return self.run(self.our_python, "-m", "lm", *arguments, env=env)

    def worker(self, name: str, env: Mapping[str, str] = {}, **job: object) -> Finished:
        """`name` is module.function, in `bench/workers/`."""
        module, function = name.split(".")
        path = self.folder() / "job.json"
        path.write_text(json.dumps(job, default=str))
        python = sys.executable if module.startswith("torch") else self.our_python
        return self.run(python, "-m", f"bench.workers.{module}", function, path, env=env)


def loopback_address() -> str:
    """A free port on this machine, for the coordinator of several hosts."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def as_arguments(settings: Mapping[str, object]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]
