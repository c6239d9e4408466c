"""llama.cpp's programs, as peers."""

import json
import os
from pathlib import Path

from bench.contest import Lap
from bench.workbench import ROOT, Workbench
from lm.errors import UserError


def llama_cpp_program(name: str) -> Path:
    path = ROOT / (os.environ.get("LM_LLAMA_CPP") or ".venv-llama-cpp/bin") / name
    if not path.exists():
        raise UserError(
            f"{path} is missing. Run `make llama-cpp`, or set LM_LLAMA_CPP to a folder that has it."
        )
    return path


def decode(bench: Workbench, file: Path, tokens: int, _round: int) -> Lap:
    """llama-bench warms up first, as the others do. It has no prompt, and draws no tokens."""
    flags = ["--n-prompt", 0, "--n-gen", tokens, "--repetitions", 1, "--threads", os.cpu_count()]
    done = bench.run(llama_cpp_program("llama-bench"), "--model", file, *flags, "--output", "json")
    [found] = json.loads(done.text)
    bytes_read = file.stat().st_size * tokens
    note = f" (build {found['build_commit']})"
    return Lap(
        found["avg_ns"] / 1e9, done.peak_bytes, None, tokens, bytes_read=bytes_read, note=note
    )
