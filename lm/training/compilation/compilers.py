"""NVIDIA's and Google's compilers, run on a machine that has neither's devices.

They run in a process of their own, since they read their settings once, need other versions of
some libraries than training does, and are best kept off the network.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm.config.schema import Config
from lm.errors import UserError, log
from lm.planning.layout import Layout
from lm.planning.memory import mask_gradient_bytes
from lm.registry import plugins_to_load
from lm.runtime.devices import DETERMINISTIC_FLAGS
from lm.runtime.hardware import Hardware, Tpu

PACKAGE = Path(__file__).resolve().parents[2]
CHECKOUT_ENVIRONMENT = PACKAGE.parent / ".venv-compilers"  # `make compilers` builds it
NO_NETWORK = ("unshare", "-rn")  # and no right to make files in /dev, which libcuda would
_GPU_FLAGS = (
    "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS "
    "--xla_gpu_enable_triton_gemm=false"  # With no card to tune on, Triton gets useless tiles.
)
_INSTALLS = {"gpu": "'jax[cuda13]'", "tpu": "'jax[tpu]'"}


def compile_for(
    hardware: Hardware, config: Config, layout: Layout, *, keep_hlo: bool
) -> tuple[int | None, str]:
    """The step's bytes on a device, or None if the compiler finds it too large; and its HLO."""
    chosen = ("remat", "microbatches", "microbatch_size", "loss_chunks", "real_ids")
    request = {
        "hardware": asdict(hardware) | {"chip": hardware.chip.kind},
        "config": config.model_dump(mode="json"),
        "layout": {name: getattr(layout, name) for name in chosen},
        "hlo": keep_hlo,
        "plugins": plugins_to_load(config),
    }
    with tempfile.TemporaryDirectory(prefix="lm-compile-") as folder:
        answer = _run(hardware, config, request, Path(folder))
        counted, hlo = answer["bytes"], Path(folder, "step.hlo")
        if counted is not None and not answer["mask_gradient"]:  # The plan is for this JAX.
            counted += mask_gradient_bytes(config, layout)
        return counted, hlo.read_text(encoding="utf-8") if hlo.exists() else ""


def _run(hardware: Hardware, config: Config, request: dict[str, Any], folder: Path) -> Any:
    python = _interpreter()
    (folder / "lm").symlink_to(PACKAGE)  # so that it compiles this very code
    (folder / "mps").mkdir()
    done = subprocess.run(
        [*_isolation(), python, "-m", "lm.training.compilation.topology"],
        input=json.dumps(request),
        env=os.environ | _variables(hardware, config, python.parent.parent, folder),
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    install = (
        f"Run `make compilers` in lm's checkout, with -B to try again: it does `pip install "
        f"{_INSTALLS[hardware.platform]}` in an environment of its own. LM_COMPILERS can name one "
        "that is elsewhere. Without --compile, the plan uses an estimate."
    )
    if done.returncode:
        said = "\n".join(line[:300] for line in done.stderr.strip().splitlines()[-4:])
        raise UserError(
            f"The compiler for {hardware.name} failed, under {python}, with status "
            f"{done.returncode}:\n{said}\nIf its versions are the cause: {install}"
        )
    answer = json.loads((folder / "answer.json").read_text(encoding="utf-8"))
    if not answer["installed"]:
        prefix = python.parent.parent
        raise UserError(f"The compiler for {hardware.name} is not installed in {prefix}. {install}")
    if re.search("involuntary full rematerialization", done.stderr, re.IGNORECASE):
        log.warning("Warning: to reshard a tensor, the compiler copies it whole to every device.")
    return answer


def _interpreter() -> Path:
    if named := os.environ.get("LM_COMPILERS"):
        python = Path(named).expanduser().absolute() / "bin" / "python"
        if not python.is_file():
            raise UserError(f"LM_COMPILERS is {named}, which has no bin/python.")
        return python
    python = CHECKOUT_ENVIRONMENT / "bin" / "python"
    return python if python.is_file() else Path(sys.executable)


def _isolation() -> tuple[str, ...]:
    probe = [*NO_NETWORK, "true"]
    if shutil.which(probe[0]) and not subprocess.run(probe, capture_output=True).returncode:
        return NO_NETWORK
    log.info(
        "Note: `unshare -rn` does not work here, so the compiler is not cut off from the network."
    )
    return ()


def _variables(hardware: Hardware, config: Config, prefix: Path, folder: Path) -> dict[str, str]:
    variables = {
        "PYTHONPATH": str(folder),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TPU_SKIP_MDS_QUERY": "1",  # Else libtpu asks the cloud's metadata server what it runs on.
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        "TPU_LOG_DIR": "disabled",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "CUDA_MPS_PIPE_DIRECTORY": str(folder / "mps"),  # so that it joins no server for real cards
    }
    if isinstance(hardware.chip, Tpu):
        return variables | {"TPU_ACCELERATOR_TYPE": hardware.name.replace("v5e", "v5litepod")}

    def joined(name: str, separator: str, *ours: str) -> dict[str, str]:
        return {name: separator.join(filter(None, [*ours, os.environ.get(name)]))}

    deterministic = DETERMINISTIC_FLAGS if config.train.deterministic else ""
    return (
        variables
        | joined("XLA_FLAGS", " ", _GPU_FLAGS, deterministic)
        | joined("LD_LIBRARY_PATH", os.pathsep, str(prefix / "cuda-compat"))  # for libcuda
    )
