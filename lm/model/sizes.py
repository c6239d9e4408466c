"""The layers whose sizes `log.layers` follows, and the parameters that each of them has.

A block has two or three, each with its norm. As in a scan, a * stands for all blocks of a stack.
"""

import re
from functools import cache, partial

import jax

from lm.config.model import ModelConfig
from lm.model.embeddings import InputLayers
from lm.model.parameters import parameter_shapes, parameters_of

EMBEDDING, HEAD = "embedding", "head"
ENCODER_NORM = "encoder.final_norm"
BLOCKS, ENCODER_BLOCKS = "blocks.*.", "encoder.blocks.*."
_IN_A_BLOCK = re.compile(r"(.*blocks)\.(\d+|\*)\.(\w+?)(?:_norm)?(?:\.|$)")


def layer_depths(config: ModelConfig) -> dict[str, int]:
    """Each kind of layer, in the order of the forward pass, and how many the model has of it."""
    kinds = {layer_of(config, name)[0] for name in parameter_shapes(config.shallow())}
    # Within a block, the alphabet happens to have that order.
    between = sorted(kinds - {EMBEDDING, HEAD}, key=lambda k: (k.startswith(BLOCKS), k))
    return {kind: config.copies_of(kind) for kind in (EMBEDDING, *between, HEAD)}


def layer_of(config: ModelConfig, parameter: str) -> tuple[str, int | None]:
    """The kind of layer that has a parameter or an adapter, and its depth, or None in a scan."""
    if found := _IN_A_BLOCK.match(parameter):
        stack, depth, part = found.groups()
        return f"{stack}.*.{part}", None if depth == "*" else int(depth)
    if parameter.startswith(ENCODER_NORM):
        return ENCODER_NORM, 0
    return EMBEDDING if parameter.partition(".")[0] in _input_parts(config) else HEAD, 0


@cache
def _input_parts(config: ModelConfig) -> set[str]:
    layers = jax.eval_shape(partial(InputLayers, config))
    return {name.partition(".")[0] for name in parameters_of(layers)}
