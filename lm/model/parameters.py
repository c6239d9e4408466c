"""A decoder's parameters as a flat dict, the form in which they are optimised and stored."""

import math
from collections.abc import Mapping
from functools import cache

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike

from lm.config import ModelConfig
from lm.model.decoder import Decoder
from lm.model.stacking import is_stacked, stacked_name

Parameters = dict[str, Array]  # by dotted name, such as "blocks.0.attention.query.kernel"
FLOAT32 = jnp.dtype("float32")


def parameters_of(decoder: Decoder) -> Parameters:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(decoder)
    }


@cache
def _outline(config: ModelConfig, dtype: jnp.dtype) -> Decoder:
    """A decoder with shapes in place of arrays. Tracing is slow, so one block stands for all."""
    shallow = config.model_copy(update={"layers": 1})
    outline: Decoder = jax.eval_shape(lambda: Decoder(shallow, dtype, nnx.Rngs(0)))
    outline.config = config
    outline.blocks = nnx.List([outline.blocks[0]] * config.layers)
    return outline


def parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in parameters_of(_outline(config, FLOAT32)).items()}


@cache
def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(shape) for shape in parameter_shapes(config).values())


@cache
def count_matrix_parameters(config: ModelConfig) -> int:
    """Those in the blocks' projections."""
    shapes = parameter_shapes(config).items()
    return sum(math.prod(shape) for name, shape in shapes if name.endswith(".kernel"))


def assemble(
    config: ModelConfig, parameters: Mapping[str, ArrayLike], dtype: jnp.dtype = FLOAT32
) -> Decoder:
    """The decoder that has these parameters. Nothing is copied, so it is free under `jit`."""
    stacked = any(map(is_stacked, parameters))  # One block then holds all layers' weights.
    outline = _outline(config.model_copy(update={"layers": 1}) if stacked else config, dtype)
    leaves = [parameters[stacked_name(n) if stacked else n] for n in parameters_of(outline)]
    decoder: Decoder = jax.tree.unflatten(jax.tree.structure(outline), leaves)
    return decoder
