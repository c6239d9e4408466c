"""Compiles the step for devices that are not attached. `compilers.py` runs this as a program.

It reads a request as JSON on standard input, and writes `answer.json` and `step.hlo`.
"""

import json
import os
import sys
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jax.experimental import topologies

from lm.config.schema import Config
from lm.model.kernels import cudnn
from lm.planning.layout import choose_layout
from lm.registry import load_plugin
from lm.runtime.devices import Device
from lm.runtime.hardware import BY_KIND, Gpu, Hardware, torus
from lm.training.compilation.lowering import compile_step, lower_step

# By compute capability, from the CUDA programming guide: a multiprocessor's kB of shared memory,
# threads and float32 units, then a typical card's MB of L2 cache and GHz.
_ARCHITECTURES = {
    "7.5": (64, 1024, 64, 4, 1.59),
    "8.0": (164, 2048, 64, 40, 1.41),
    "8.6": (100, 1536, 128, 6, 1.70),
    "8.9": (100, 1536, 128, 48, 2.52),
    "9.0": (228, 2048, 128, 50, 1.98),
    "10.0": (228, 2048, 128, 126, 1.97),
    "12.0": (100, 1536, 128, 96, 2.41),
}


def abstract_devices(hardware: Hardware) -> list[Device]:
    chip = hardware.chip
    options: dict[str, Any] = {}
    if isinstance(chip, Gpu):
        options["topology"] = f"1x{hardware.hosts}x{hardware.devices_per_host}"
        return topologies.get_topology_desc(
            platform="cuda", target_config=describe_gpu(chip), **options
        ).devices
    if hardware.devices == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    if chip.counted == 2:  # A chip's two cores are one device.
        options["chip_config_name"] = "megacore"
    shape = "x".join(map(str, torus(hardware.devices // chip.devices_per_chip, chip.dimensions)))
    return topologies.get_topology_desc(f"{chip.generation}:{shape}", "tpu", **options).devices


def describe_gpu(gpu: Gpu) -> str:
    """As XLA's `GpuTargetConfigProto`, in text form."""
    shared_kb, threads, units, cache_mb, gigahertz = _ARCHITECTURES[gpu.capability]
    major, minor = map(int, gpu.capability.split("."))
    cuda, cudnn = _cuda_versions() or (0, "0.0.0")
    runtime = version("nvidia-cuda-runtime-cu12" if cuda == 12 else "nvidia-cuda-runtime").split(
        "."
    )[:2]
    features = "feature_extension: " + ("ACCELERATED_FEATURES" if major >= 9 else "NONE")
    device = {
        "name": json.dumps(gpu.kind),
        "cuda_compute_capability": f"{{major: {major} minor: {minor} {features}}}",
        "dnn_version": json.dumps(cudnn),
        **dict.fromkeys(("driver_version", "runtime_version"), f'"{runtime[0]}.{runtime[1]}.0"'),
        "core_count": gpu.multiprocessors,
        "fpus_per_core": units,
        "clock_rate_ghz": gigahertz,
        "device_memory_size": int(gpu.gigabytes * 1e9),
        "memory_bandwidth": gpu.gigabytes_per_second * 10**9,
        "l2_cache_size": cache_mb << 20,
        "shared_memory_per_core": shared_kb << 10,
        "shared_memory_per_block_optin": (shared_kb - 1) << 10,
        "shared_memory_per_block": 48 << 10,
        "threads_per_core_limit": threads,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        **{f"registers_per_{unit}_limit": 1 << 16 for unit in ("core", "block")},
        **{f"thread_dim_limit_{axis}": 64 if axis == "z" else 1024 for axis in "xyz"},
        **{f"block_dim_limit_{axis}": 2 ** (31 if axis == "x" else 16) - 1 for axis in "xyz"},
    }
    dnn_major, dnn_minor, _ = cudnn.split(".")
    return f"""
        platform_name: "CUDA"
        device_description_str: {device["name"]}
        runtime_version {{major: {cuda}}}
        dnn_version_info {{major: {dnn_major} minor: {dnn_minor}}}
        gpu_device_info {{{" ".join(f"{key}: {value}" for key, value in device.items())}}}
    """


def _cuda_versions() -> tuple[int, str] | None:
    """CUDA's and cuDNN's, if JAX's plugin for them is installed."""
    for cuda in (13, 12):
        try:
            version(f"jax-cuda{cuda}-plugin")
            return cuda, ".".join(version(f"nvidia-cudnn-cu{cuda}").split(".")[:3])
        except PackageNotFoundError:
            continue
    return None


def answer(request: dict[str, Any]) -> dict[str, Any]:
    hardware = Hardware(**request["hardware"] | {"chip": BY_KIND[request["hardware"]["chip"]]})
    if not (_cuda_versions() if hardware.platform == "gpu" else find_spec("libtpu")):
        return {"installed": False}
    for name, folder in request["plugins"]:  # The command that asks for this has loaded them.
        if folder:
            sys.path.append(folder)
        load_plugin(name)
    config = Config.model_validate(request["config"])
    layout = replace(choose_layout(config, abstract_devices(hardware)), **request["layout"])
    counted, hlo = compile_step(lower_step(config, layout), request["hlo"])
    Path("step.hlo").write_text(hlo, encoding="utf-8")
    return {"installed": True, "bytes": counted, "mask_gradient": cudnn.COMPUTES_MASK_GRADIENT}


if __name__ == "__main__":
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or os.environ.get("JAX_PLATFORMS") != "cpu":
        sys.exit("Only `lm train --dry-run --compile` sets what this program needs.")
    Path("answer.json").write_text(json.dumps(answer(json.load(sys.stdin))), encoding="utf-8")
