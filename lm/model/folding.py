"""Moving a norm's gain g and bias b into the matrices after it: (x g + b) W = x (g W) + b W.

Their gradients then come from W's, which spares several passes over all the activations. It is
right only if the norm's result is used for nothing else. So the readers that a layer declares are
checked against what the layer really computes, and if they differ, the norm is left as it is.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lm.config.model import ModelConfig
from lm.model.masks import Mask
from lm.model.parameters import Parameters, abstract_decoder, parameters_of, roles_of
from lm.model.side_inputs import SideInputs

# Each norm of a block, and the layer that reads it where norms come first.
LAYER_AFTER = {"attention_norm": "attention", "feed_forward_norm": "feed_forward"}


def fold_norms(config: ModelConfig, parameters: Parameters) -> Parameters:
    """Parameters that give the same logits, with gains of 1 and biases of 0 where that is safe."""
    folded = dict(parameters)
    if config.norm_position != "pre":
        return folded
    one_block = abstract_decoder(config.shallow()).blocks[0]
    for norm, layer in LAYER_AFTER.items():
        readers = _readers(getattr(one_block, layer), config)
        gain = f"{norm}.scale"
        blocks = [name.removesuffix(gain) for name in parameters if name.endswith(f".{gain}")]
        for block in blocks:
            folded |= _fold(parameters, block + norm, block + layer, readers)
    return folded


def _fold(
    parameters: Parameters, norm: str, layer: str, readers: dict[str, str | None]
) -> Parameters:
    """The parameters that change, if any."""
    gain, bias = parameters[f"{norm}.scale"], parameters.get(f"{norm}.bias")
    if not readers or (bias is not None and None in readers.values()):  # b W has nowhere to go.
        return {}
    changed = {}
    for matrix_name, bias_name in readers.items():
        matrix = parameters[f"{layer}.{matrix_name}"]
        # A scan puts an axis for the layers first, and a matrix may have more after that one.
        own_axes = tuple(range(gain.ndim - 1, matrix.ndim - 2))
        changed[f"{layer}.{matrix_name}"] = jnp.expand_dims(gain[..., None], own_axes) * matrix
        if bias is not None:
            through = (bias[..., None] * matrix).sum(axis=-2)
            changed[f"{layer}.{bias_name}"] = parameters[f"{layer}.{bias_name}"] + through
    changed[f"{norm}.scale"] = jnp.ones_like(gain)
    if bias is not None:
        changed[f"{norm}.bias"] = jnp.zeros_like(bias)
    return changed


def _readers(layer: Any, config: ModelConfig) -> dict[str, str | None]:
    """The matrices that read a layer's input, each with its bias. None do, if the check fails."""
    roles = roles_of(layer)
    readers: dict[str, str | None] = {}
    for name, role in roles.items():
        if role.reads_norm:
            bias = name.removesuffix("kernel") + "bias"
            readers[name] = bias if role.is_linear and bias in roles else None

    def run(x: jax.Array, layer: Any) -> Any:
        collected: list[Any] = []
        positions = jnp.arange(len(x))[None]
        values = jnp.zeros((len(x), config.key_heads * config.head_width))
        side = SideInputs(positions, Mask(), token_values=values, collect=collected.append)
        return layer(x, side), collected

    two_tokens = jax.ShapeDtypeStruct((2, config.width), jnp.float32)
    traced = jax.make_jaxpr(run)(two_tokens, layer).jaxpr
    x, *leaves = traced.invars
    declared = [
        leaf for name, leaf in zip(parameters_of(layer), leaves, strict=True) if name in readers
    ]
    return readers if _only_multiplied(traced, {id(x)}, set(map(id, declared))) else {}


def _only_multiplied(jaxpr: Any, inputs: set[int], matrices: set[int]) -> bool:
    """Whether the inputs and the matrices are used for nothing but products of one with the other.

    Both sets have the ids of variables in a traced program, and grow by the casts of those.
    """
    for equation in jaxpr.eqns:
        operands = [id(each) for each in equation.invars]
        if (inputs | matrices).isdisjoint(operands):
            continue
        if equation.primitive.name == "convert_element_type":
            (inputs if operands[0] in inputs else matrices).add(id(equation.outvars[0]))
        elif equation.primitive.name == "jit":
            inner = equation.params["jaxpr"].jaxpr
            inside = [set(_passed(operands, inner.invars, each)) for each in (inputs, matrices)]
            if not _only_multiplied(inner, *inside):
                return False
        elif not _is_input_times_matrix(equation, inputs, matrices):
            return False
    return (inputs | matrices).isdisjoint(map(id, jaxpr.outvars))


def _passed(
    operands: Sequence[int], arguments: Sequence[Any], wanted: Collection[int]
) -> Iterator[int]:
    """What some of a call's operands are known as within the call."""
    pairs = zip(operands, arguments, strict=True)
    return (id(argument) for operand, argument in pairs if operand in wanted)


def _is_input_times_matrix(equation: Any, inputs: set[int], matrices: set[int]) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    summed_axes, _ = equation.params["dimension_numbers"]
    has_input = has_matrix = False
    for operand, axes in zip(equation.invars, summed_axes, strict=True):
        from_the_end = [axis - operand.aval.ndim for axis in axes]
        has_input |= id(operand) in inputs and from_the_end == [-1]
        has_matrix |= id(operand) in matrices and from_the_end == [-2]
    return has_input and has_matrix
