"""A decoder's parameters as a flat dict, the form in which they are optimised and stored."""

import math
from collections.abc import Mapping
from functools import cache

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike

from lm.config.model import ModelConfig
from lm.model.decoder import Decoder
from lm.model.encoder import EncoderDecoder
from lm.model.stacking import is_stacked, stacked_name

Parameters = dict[str, Array]  # by dotted name, such as "blocks.0.attention.query.kernel"
FLOAT32 = jnp.dtype("float32")


def parameters_of(decoder: Decoder) -> Parameters:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(decoder)
    }


@cache
def _abstract_decoder(config: ModelConfig, dtype: jnp.dtype) -> Decoder:
    """A decoder with shapes in place of arrays. Tracing is slow, so one block stands for all."""
    kind = EncoderDecoder if config.encoder_layers else Decoder
    abstract: Decoder = jax.eval_shape(lambda: kind(config.shallow(), dtype, nnx.Rngs(0)))
    abstract.config = config
    abstract.blocks = nnx.List([abstract.blocks[0]] * config.layers)
    if isinstance(abstract, EncoderDecoder):
        abstract.encoder.blocks = nnx.List([abstract.encoder.blocks[0]] * config.encoder_layers)
    return abstract


def parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {
        name: leaf.shape for name, leaf in parameters_of(_abstract_decoder(config, FLOAT32)).items()
    }


@cache
def count_parameters(config: ModelConfig, suffix: str = "") -> int:
    """With the suffix ".kernel", only those in the blocks' matrices."""
    return sum(
        math.prod(shape) * config.copies_of(name)
        for name, shape in parameter_shapes(config.shallow()).items()
        if name.endswith(suffix)
    )


def assemble(
    config: ModelConfig, parameters: Mapping[str, ArrayLike], dtype: jnp.dtype = FLOAT32
) -> Decoder:
    """The decoder that has these parameters. Nothing is copied, so it is free under `jit`."""
    stacked = any(map(is_stacked, parameters))  # One block then holds all layers' weights.
    abstract = _abstract_decoder(config.shallow() if stacked else config, dtype)
    leaves = [parameters[stacked_name(n) if stacked else n] for n in parameters_of(abstract)]
    decoder: Decoder = jax.tree.unflatten(jax.tree.structure(abstract), leaves)
    return decoder
