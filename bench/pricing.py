"""`python -m bench.pricing FILE`: the least time that a compiled step could take on H100s.

It is a model, for comparing two programs. "The modelled step" in docs/performance.md has its rules.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from bench.contest import table
from bench.hlo import Computation, Instruction, numbers, parse
from lm.cli.process import run
from lm.errors import UserError

LAUNCH_SECONDS = 2e-6
MEMORY_BYTES_A_SECOND = 3e12
LINK_BYTES_A_SECOND = 400e9
MATMUL_FLOPS_A_SECOND = 700e12
ATTENTION_FLOPS_A_SECOND = 350e12

KINDS = ("Matmuls", "Attention", "Memory-bound kernels", "Collectives")
MATMULS, ATTENTION, MEMORY_BOUND, COLLECTIVES = KINDS
Price = dict[str, float]  # milliseconds, by the kind of kernel

_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("partition-id", "replica-id", "after-all", "add-dependency", "opt-barrier"),
}
# How many times each collective moves its array.
_MOVES = {
    "all-reduce": 2,
    **dict.fromkeys(("all-gather", "reduce-scatter", "all-to-all", "collective-permute"), 1),
}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}  # These write in place.


def price(hlo: str) -> Price:
    milliseconds = dict.fromkeys(KINDS, 0.0)
    for kind, seconds in _kernels(parse(hlo)):
        milliseconds[kind] += 1000 * seconds
    return milliseconds


def price_table(prices: Mapping[str, Price]) -> str:
    rows = [
        [name, *(f"{figure:.1f}" for figure in (sum(parts.values()), *parts.values()))]
        for name, parts in prices.items()
    ]
    return table(["", "Step, ms", *KINDS], rows)


def _kernels(computation: Computation) -> Iterator[tuple[str, float]]:
    """The kind of each, and its seconds over all the times that it runs."""
    for each in computation:
        if each.operation in _NO_KERNEL or each.operation.endswith("-done"):
            continue
        if each.operation == "while":
            trips = _trips(each)
            for part in each.called:
                yield from ((kind, trips * seconds) for kind, seconds in _kernels(part))
        elif each.operation == "conditional":
            branches = [list(_kernels(branch)) for branch in each.called]
            yield from max(branches, key=lambda kernels: sum(seconds for _, seconds in kernels))
        elif each.operation in ("call", "async-start"):
            yield from _kernels(each.called[0])
        else:
            yield _cost(each)


def _trips(loop: Instruction) -> int:
    if "known_trip_count" not in loop.backend_config:
        raise UserError("The program has a loop of unknown length, so it cannot be priced.")
    return int(loop.backend_config["known_trip_count"]["n"])


def _cost(kernel: Instruction) -> tuple[str, float]:
    if moves := _MOVES.get(kernel.operation.removesuffix("-start")):
        return COLLECTIVES, LAUNCH_SECONDS + moves * _collective_bytes(kernel) / LINK_BYTES_A_SECOND
    moving = LAUNCH_SECONDS + _bytes_moved(kernel) / MEMORY_BYTES_A_SECOND
    if flops := _attention_flops(kernel):
        return ATTENTION, max(moving, flops / ATTENTION_FLOPS_A_SECOND)
    if flops := sum(map(_matmul_flops, _contents(kernel))):
        return MATMULS, max(moving, flops / MATMUL_FLOPS_A_SECOND)
    return MEMORY_BOUND, moving


def _contents(kernel: Instruction) -> Computation:
    return kernel.called[0] if kernel.operation == "fusion" else [kernel]


def _collective_bytes(kernel: Instruction) -> float:
    """Of the whole array, which is an all-gather's result, and any other's operand."""
    given = sum(operand.bytes for operand in kernel.operands)
    if kernel.operation == "all-gather-start":  # Its results repeat its operands.
        return kernel.bytes - given
    return kernel.bytes if kernel.operation == "all-gather" else given


def _attention_flops(kernel: Instruction) -> int:
    if not (settings := kernel.backend_config.get("cudnn_fmha_backend_config")):
        return 0
    scores = math.prod(map(int, settings["intermediate_tensor_shape"]["dimensions"]))
    if "CAUSAL" in settings["mask_type"]:
        scores //= 2
    matmuls = (
        5 if 'Backward"' in kernel.attributes else 2
    )  # One of the five makes the scores again.
    head_size = kernel.operands[0].results[0].sizes[-1]
    return matmuls * 2 * scores * head_size


def _matmul_flops(each: Instruction) -> int:
    if gemm := each.backend_config.get("gemm_backend_config"):
        summed = tuple(map(int, gemm["dot_dimension_numbers"]["lhs_contracting_dimensions"]))
    elif axes := re.search(r"lhs_contracting_dims=(\S+)", each.attributes):
        summed = numbers(axes[1])
    else:
        return 0
    left = each.operands[0].results[0]
    if left.dtype != "bf16":
        raise UserError(f"The program has a matmul in {left.dtype}, and only bf16 has a price.")
    return 2 * math.prod(each.results[0].sizes) * math.prod(left.sizes[axis] for axis in summed)


def _bytes_moved(kernel: Instruction) -> float:
    """What it reads and writes. What passes between the parts of a fusion is free."""
    contents = _contents(kernel)
    readers = defaultdict(list)
    for each in contents:
        for operand in dict.fromkeys(each.operands):
            readers[operand].append(each)

    def read(array: Instruction) -> float:
        return min(array.bytes, sum(read_by(reader, array) for reader in readers[array]))

    def read_by(reader: Instruction, array: Instruction) -> float:
        if reader.operation == "bitcast" and readers[reader]:
            return read(reader)
        if array is reader.operands[0]:
            if reader.operation in _READS_A_PART:
                return reader.bytes
            if reader.operation in _UPDATE_OPERAND:
                return 0
        return array.bytes

    inputs = [each for each in contents if each.operation == "parameter"] or kernel.operands
    return sum(map(read, inputs)) + _written(contents[-1])


def _written(result: Instruction) -> float:
    if result.operation in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.operation in _UPDATE_OPERAND:
        return result.operands[_UPDATE_OPERAND[result.operation]].bytes
    if result.operation == "custom-call" and result.results[-1].dtype in ("s8", "u8"):
        return result.bytes - result.results[-1].bytes  # That is a library's workspace.
    return result.bytes


def main(
    files: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False)],
) -> None:
    """Prices programs that `lm train --dry-run --hardware h100x8 --save-hlo FILE` wrote."""
    print(price_table({str(file): price(file.read_text(encoding="utf-8")) for file in files}))


if __name__ == "__main__":
    run(partial(typer.run, main))
