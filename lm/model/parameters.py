"""A decoder's parameters as a flat dict, the form in which they are optimised and stored."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.model.arrangements import block_for
from lm.model.decoder import Decoder
from lm.model.encoder import EncoderDecoder, encoder_of
from lm.model.feed_forward import FEED_FORWARD_LAYERS
from lm.model.masks import MASK_RULES
from lm.model.neighbours import aimed
from lm.model.roles import Role, Shape, Values
from lm.model.stacking import in_first_block, is_stacked, stacked_name

Parameters = dict[str, Array]  # by dotted name, such as "blocks.0.attention.query.kernel"
FLOAT32 = jnp.dtype("float32")


def assemble(
    config: ModelConfig, parameters: Mapping[str, ArrayLike], dtype: jnp.dtype = FLOAT32
) -> Decoder:
    """The decoder that has these parameters. Nothing is copied, so it is free under `jit`."""
    if any(map(is_stacked, parameters)):  # One block then holds all layers' weights.
        abstract = abstract_decoder(config.shallow(), dtype)
        names = [stacked_name(name) for name in parameters_of(abstract)]
    else:
        abstract = abstract_decoder(config, dtype)
        names = list(parameters_of(abstract))
    leaves = [parameters[name] for name in names]
    decoder: Decoder = jax.tree.unflatten(jax.tree.structure(abstract), leaves)
    return decoder


def parameters_of(module: nnx.Module) -> Parameters:
    leaves = jax.tree.leaves_with_path(module)
    return {_dotted(path).removesuffix(".value"): leaf for path, leaf in leaves}


def roles_of(module: nnx.Module) -> dict[str, Role]:
    roles = {}
    for path, leaf in jax.tree.leaves_with_path(module, lambda x: isinstance(x, nnx.Variable)):
        role = leaf.get_metadata().get("role") if isinstance(leaf, nnx.Variable) else None
        if role is None:
            raise UserError(
                f"The model's {_dotted(path)} has no role, so lm cannot tell how to start and "
                "train it. Make it with `parameter` or `linear`, from lm.plugin."
            )
        roles[_dotted(path)] = role
    return roles


def role_of(config: ModelConfig, name: str) -> Role:
    """`name` may also stand for all blocks' copies of a parameter, as it does in a scan."""
    return _roles(config.shallow(), _layer_types(config))[in_first_block(name)]


def parameter_shapes(config: ModelConfig) -> dict[str, Shape]:
    return {name: leaf.shape for name, leaf in parameters_of(abstract_decoder(config)).items()}


def initial_parameters(config: ModelConfig, seed: int) -> dict[str, Values]:
    return dict(draw_parameters(config, seed))


def draw_parameters(
    config: ModelConfig, seed: int, but: Container[str] = ()
) -> Iterator[tuple[str, Values]]:
    """One at a time, so that a host can keep just its own shard of each."""
    random = np.random.default_rng(seed)
    for name, shape in sorted(parameter_shapes(config).items()):
        if name in but:
            continue
        values = np.asarray(role_of(config, name).initialiser(random, shape, config), np.float32)
        if values.shape != shape:
            raise UserError(f"The initialiser of {name} gave {values.shape}, and not {shape}.")
        yield name, aimed(name, values, random, config) if config.neighbour_init else values


class ParameterCounts(NamedTuple):
    everything: int
    in_matrices: int  # which leaves out the embeddings and the vectors
    used_by_a_token: int  # of those in matrices. In a mixture of experts, that is not all of them.


def parameter_counts(config: ModelConfig) -> ParameterCounts:
    return _counts(config, _layer_types(config))


def count_parameters(config: ModelConfig) -> int:
    return parameter_counts(config).everything


def plugin_code(config: ModelConfig) -> dict[str, str]:
    """A hash of each plug-in that the model has a part of, by the setting that chooses the part."""
    hashes = {
        FEED_FORWARD_LAYERS.setting: FEED_FORWARD_LAYERS.code_of(config.feed_forward),
        MASK_RULES.setting: MASK_RULES.code_of(config.mask),
    }
    return {setting: code for setting, code in hashes.items() if code is not None}


def abstract_decoder(config: ModelConfig, dtype: jnp.dtype = FLOAT32) -> Decoder:
    """A decoder with shapes in place of arrays. Callers share it, and must not change it."""
    return _abstract_decoder(config, dtype, _layer_types(config))


def _layer_types(config: ModelConfig) -> tuple[object, ...]:
    """They are a part of each cache's key, since a notebook may define a plug-in's layer again."""
    return FEED_FORWARD_LAYERS[config.feed_forward], MASK_RULES[config.mask]


@cache
def _abstract_decoder(config: ModelConfig, dtype: jnp.dtype, _: tuple[object, ...]) -> Decoder:
    """Tracing is slow, so one block is built, and it stands for all."""
    build: Callable[[], Decoder] = partial(Decoder, config.shallow(), dtype, block_for(config))
    if config.encoder_layers:
        build = partial(EncoderDecoder, config.shallow(), dtype)
    abstract: Decoder = jax.eval_shape(build)
    abstract.config = config
    abstract.blocks = nnx.List([abstract.blocks[0]] * config.layers)
    if encoder := encoder_of(abstract):
        encoder.blocks = nnx.List([encoder.blocks[0]] * config.encoder_layers)
    return abstract


@cache
def _roles(shallow: ModelConfig, _: tuple[object, ...]) -> dict[str, Role]:
    return roles_of(abstract_decoder(shallow))


@cache
def _counts(config: ModelConfig, _: tuple[object, ...]) -> ParameterCounts:
    everything = in_matrices = used = 0
    for name, shape in parameter_shapes(config.shallow()).items():
        role = role_of(config, name)
        count = math.prod(shape) * config.copies_of(name)
        everything += count
        if role.is_matrix:
            in_matrices += count
            used += round(count * role.used_share)
    return ParameterCounts(everything, in_matrices, used)


def _dotted(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
