"""The accelerators that lm knows, from their makers' data sheets, and their `--hardware` names."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from lm.errors import UserError

GPUS_PER_HOST = 8
MAX_DEVICES = 16_384
TPU_LANES = 128  # A TPU pads the last axis of an array to a multiple of this.
SLICE_SIZES = {  # as in their names, by the dimensions of the torus
    2: (1, 4, 8, 16, 32, 64, 128, 256),
    3: (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192),
}


class Gpu(NamedTuple):
    kind: str  # as JAX names it
    tflops: float  # dense, in `precision`, and summed in float32
    gigabytes: float
    capability: str
    multiprocessors: int
    gigabytes_per_second: int
    precision: str = "bfloat16"  # the quickest that lm can use on it


class Tpu(NamedTuple):
    """Figures are for one JAX device."""

    kind: str
    generation: str  # as its compiler names it
    tflops: float
    gigabytes: float
    dimensions: int  # of the torus
    counted: int = 1  # what Google's name counts for each device: v4-8 has 4
    devices_per_chip: int = 1
    precision: str = "bfloat16"


GPUS = {
    "a10": Gpu("NVIDIA A10", 125, 23.7, "8.6", 72, 600),
    "a100-40": Gpu("NVIDIA A100-SXM4-40GB", 312, 42.3, "8.0", 108, 1555),
    "a100-40-pcie": Gpu("NVIDIA A100-PCIE-40GB", 312, 42.3, "8.0", 108, 1555),
    "a100-80": Gpu("NVIDIA A100-SXM4-80GB", 312, 85.1, "8.0", 108, 2039),
    "a100-80-pcie": Gpu("NVIDIA A100 80GB PCIe", 312, 85.1, "8.0", 108, 1935),
    "b200": Gpu("NVIDIA B200", 2250, 191.5, "10.0", 148, 7700),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 989, 84.9, "9.0", 132, 3352),
    "h100-nvl": Gpu("NVIDIA H100 NVL", 835, 99.9, "9.0", 132, 3938),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", 756, 84.9, "9.0", 114, 2039),
    "h200": Gpu("NVIDIA H200", 989, 150.0, "9.0", 132, 4800),
    "l4": Gpu("NVIDIA L4", 121, 23.6, "8.9", 58, 300),
    "l40s": Gpu("NVIDIA L40S", 362, 47.6, "8.9", 142, 864),
    "rtx3090": Gpu("NVIDIA GeForce RTX 3090", 71, 25.3, "8.6", 82, 936),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 165.2, 25.3, "8.9", 128, 1008),
    "rtx5090": Gpu("NVIDIA GeForce RTX 5090", 209.5, 33.7, "12.0", 170, 1792),
    # Its tensor cores, which reach 65 TFLOPS, take float16 but not bfloat16.
    "t4": Gpu("Tesla T4", 8.1, 15.8, "7.5", 40, 320, precision="float32"),
}
TPUS = {
    "v4": Tpu("TPU v4", "v4", 275, 33.0, 3, counted=2),
    "v5e": Tpu("TPU v5 lite", "v5e", 197, 16.9, 2),
    "v5p": Tpu("TPU v5", "v5", 459, 102.8, 3, counted=2),
    "v6e": Tpu("TPU v6 lite", "v6e", 918, 33.5, 2),
    "tpu7x": Tpu("TPU7x", "tpu7x", 1153.5, 101.7, 3, devices_per_chip=2),
}
_CHIPS: list[Gpu | Tpu] = [*GPUS.values(), *TPUS.values()]
BY_KIND = {chip.kind: chip for chip in _CHIPS} | {
    f"TPU {name}": TPUS[name] for name in ("v5e", "v5p", "v6e")
}


@dataclass(frozen=True)
class Hardware:
    name: str
    chip: Gpu | Tpu
    hosts: int
    devices_per_host: int

    @property
    def platform(self) -> str:
        return "gpu" if isinstance(self.chip, Gpu) else "tpu"

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host


def find_hardware(name: str, hosts: int | None = None) -> Hardware:
    """A card and a count, such as `h100x8`, or a TPU slice, such as `v5e-8`."""
    spelled = name.strip().lower().replace("v5litepod", "v5e")
    card = re.fullmatch(rf"({'|'.join(GPUS)})(?:x(\d{{1,9}}))?", spelled)
    if card:
        return _cards(card[1], int(card[2] or 1), hosts)
    tpu = re.fullmatch(r"(\w+)-(\d{1,9})", spelled)
    if tpu and tpu[1] in TPUS:
        if hosts is not None:
            raise UserError(f"The slice {name} has its own number of hosts. Leave out --hosts.")
        return _slice(tpu[1], int(tpu[2]))
    raise UserError(
        f"There is no hardware {name}. Name a card and a count, such as h100x8, from: "
        f"{', '.join(GPUS)}. Or name a TPU slice, such as v5e-8, from: {', '.join(TPUS)}."
    )


def _cards(card: str, count: int, hosts: int | None) -> Hardware:
    total = count * (hosts or 1)
    if not 1 <= total <= MAX_DEVICES:
        raise UserError(f"--hardware takes from 1 to {MAX_DEVICES:,} cards, not {total:,}.")
    if count > GPUS_PER_HOST and (hosts or count % GPUS_PER_HOST):
        each = next(size for size in range(GPUS_PER_HOST, 0, -1) if count % size == 0)
        raise UserError(
            f"lm plans for up to {GPUS_PER_HOST} cards a host. For {count} in all, name one host's "
            f"cards and the number of hosts: --hardware {card}x{each} --hosts {count // each}."
        )
    hosts = hosts or math.ceil(count / GPUS_PER_HOST)
    return Hardware(f"{card}x{total}", GPUS[card], hosts, total // hosts)


def _slice(generation: str, count: int) -> Hardware:
    chip = TPUS[generation]
    sizes = SLICE_SIZES[chip.dimensions]
    if count not in sizes:
        names = ", ".join(f"{generation}-{size}" for size in sizes)
        raise UserError(f"lm knows no slice {generation}-{count}. Choose from: {names}.")
    devices = count // chip.counted
    is_one_host = chip.dimensions == 2 and devices <= 8
    a_host = devices if is_one_host else 4 * chip.devices_per_chip
    return Hardware(f"{generation}-{count}", chip, devices // a_host, a_host)


def torus(chips: int, dimensions: int) -> tuple[int, ...]:
    """A slice's shape: as near a square or a cube as its power of two allows."""
    doublings = chips.bit_length() - 1
    sides = tuple(1 << (doublings + n) // dimensions for n in range(dimensions))
    return (2, 2, 1) if sides == (1, 2, 2) else sides
