"""Servers on loopback, each in a process of its own, and OpenAI's client for them."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bench.llama_cpp import llama_cpp_program
from bench.workbench import ROOT, Workbench, loopback_address
from lm.errors import UserError

if TYPE_CHECKING:
    from openai import AsyncOpenAI


class RunningServer(NamedTuple):
    url: str
    process: subprocess.Popen[str]
    log: Path
    seconds_to_start: float

    def client(self) -> "AsyncOpenAI":
        import openai

        direct = openai.DefaultAsyncHttpxClient(trust_env=False)  # and so through no proxy
        address = f"{self.url}/v1"
        return openai.AsyncOpenAI(base_url=address, api_key="-", max_retries=0, http_client=direct)

    def programs(self) -> int:
        """How many it has compiled or loaded so far."""
        return self.log.read_text().count("Finished XLA compilation")

    def resident_bytes(self) -> int:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def ours(bench: Workbench, model: str) -> Iterator[RunningServer]:
    env = {"LM_CACHE": str(bench.scratch / "cache"), "PYTHONPATH": str(ROOT), "LM_API_KEY": ""}
    env |= {"JAX_LOG_COMPILES": "1", **bench.environment}
    command = [bench.our_python, "-m", "lm", "serve", model, "--port", "0"]
    started = time.perf_counter()
    with _running(bench, command, env) as (process, log):
        assert process.stdout is not None
        if not (line := process.stdout.readline()):
            raise UserError(f"lm serve failed:\n{log.read_text()[-2000:]}")
        yield RunningServer(line.split()[-1], process, log, time.perf_counter() - started)


@contextmanager
def llama_cpp(bench: Workbench, file: Path, clients: int) -> Iterator[RunningServer]:
    host, port = loopback_address().split(":")
    command = [llama_cpp_program("llama-server"), "--model", file, "--host", host, "--port", port]
    command += ["--parallel", clients, "--ctx-size", 256 * clients, "--threads", os.cpu_count()]
    started = time.perf_counter()
    with _running(bench, [*map(str, command), "--offline"], {}) as (process, log):
        while "server is listening" not in log.read_text():
            if process.poll() is not None:
                raise UserError(f"llama-server failed:\n{log.read_text()[-2000:]}")
            time.sleep(0.05)
        yield RunningServer(f"http://{host}:{port}", process, log, time.perf_counter() - started)


@contextmanager
def _running(
    bench: Workbench, command: list[str], env: dict[str, str]
) -> Iterator[tuple[subprocess.Popen[str], Path]]:
    log = bench.folder() / "log.txt"
    with log.open("w") as errors:
        process = subprocess.Popen(
            command,
            env=os.environ | env,
            cwd=bench.scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        try:
            yield process, log
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=60)
            process.kill()
