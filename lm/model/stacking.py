"""For a scan over layers, all blocks' copies of a parameter are one array, with layers first.

The step then has as few arrays as a model of one layer, so depth adds nothing to compiling it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

ALL_BLOCKS = "blocks.*."
_BLOCK = re.compile(r"blocks\.(\d+)\.")


def is_stacked(name: str) -> bool:
    return ALL_BLOCKS in name


def stacked_name(name: str) -> str:
    return _BLOCK.sub(ALL_BLOCKS, name)


def in_first_block(name: str) -> str:
    """The name of the first block's copy of a parameter, or of a stack of them."""
    return stacked_name(name).replace(ALL_BLOCKS, "blocks.0.")


def stack_layers(
    arrays: Mapping[str, Any], stack: Callable[[list[Any]], Any] = np.stack
) -> dict[str, Any]:
    """Of parameters, or of the optimizer's averages."""
    stacked = {}
    layers: dict[str, dict[int, Any]] = defaultdict(dict)
    for name, array in arrays.items():
        if block := _BLOCK.search(name):
            layers[stacked_name(name)][int(block[1])] = array
        else:
            stacked[name] = array
    for name, by_depth in layers.items():
        stacked[name] = stack([by_depth[depth] for depth in sorted(by_depth)])
    return stacked


def unstack_layers(name: str, array: Any) -> dict[str, Any]:
    if not is_stacked(name):
        return {name: array}
    return {name.replace("*", str(n)): layer for n, layer in enumerate(array)}
