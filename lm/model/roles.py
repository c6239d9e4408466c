"""What a layer declares of each of its parameters, so that no other code must guess from a name."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from lm.config.model import ModelConfig

Shape = tuple[int, ...]
Values = Float[np.ndarray, "..."]
# NumPy draws the first values, so nothing has to be compiled for them.
Initialiser = Callable[[np.random.Generator, Shape, ModelConfig], Values]
OptimizerGroup = Literal["matrices", "embeddings", "adapters", "vectors", "others"]
MeshAxis = Literal["fsdp", "tensor"]

GPT2_STD = 0.02


@dataclass(frozen=True)
class Role:
    initialiser: Initialiser
    group: OptimizerGroup
    """Only `matrices` get `optimizer.name`'s rule, and are rounded in mixed precision.

    Their last two axes are inputs and outputs, and any before those number separate matrices.
    """
    sharding: tuple[MeshAxis | None, ...] = ()
    """The axes of a mesh that split its last axes, where they divide them.

    `fsdp` is for the residual stream's side of a matrix. `tensor` is for the heads and the hidden
    units, so that each layer ends in one all-reduce (Shoeybi et al. 2019).
    """
    reads_norm: bool = False
    """Whether the layer's input, which comes from a norm, is multiplied by this matrix."""
    used_share: float = 1.0
    """The share of its weights that one token uses, for counting FLOPs."""
    is_table: bool = False
    """Whether its rows are looked up by id. `layers.embedding` sets this."""
    is_linear: bool = False
    """Whether it is the kernel of a linear layer, which LoRA can adapt. `layers.linear` sets it."""

    def __post_init__(self) -> None:
        if self.group not in get_args(OptimizerGroup):
            raise ValueError(f"A role's group is one of {get_args(OptimizerGroup)}.")
        axes = [axis for axis in self.sharding if axis is not None]
        if not set(axes) <= set(get_args(MeshAxis)) or len(set(axes)) < len(axes):
            raise ValueError(f"A role's sharding may name each of {get_args(MeshAxis)} once.")
        if not 0 < self.used_share <= 1:
            raise ValueError("A role's used_share is above 0, and at most 1.")

    @property
    def is_matrix(self) -> bool:
        return self.group == "matrices"


def parameter(shape: Shape, role: Role) -> nnx.Param[Array]:
    """It is made empty. Its values come from its initialiser, or from a checkpoint."""
    needs_matrix = role.is_matrix or role.reads_norm
    if len(shape) < len(role.sharding) or (needs_matrix and len(shape) < 2):
        raise ValueError(f"A parameter of the shape {shape} has too few axes for its role.")
    return nnx.Param(jnp.zeros(shape), role=role)


def normal(random: np.random.Generator, shape: Shape, std: float) -> Values:
    """Zeros take nothing from the generator."""
    if std == 0:
        return np.zeros(shape, np.float32)
    return std * random.standard_normal(shape, np.float32)


def zeros(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    return np.zeros(shape, np.float32)


def ones(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    return np.ones(shape, np.float32)


def small(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    return normal(random, shape, GPT2_STD)


def inner_matrix(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    """For a matrix whose result stays within its layer."""
    inputs = shape[-2]
    return normal(random, shape, 1 / math.sqrt(3 * inputs) if config.zero_init else GPT2_STD)


def residual_matrix(random: np.random.Generator, shape: Shape, config: ModelConfig) -> Values:
    """For a matrix whose result joins the residual stream."""
    if config.zero_init:  # Each block starts as the identity, so training needs no warm-up.
        return np.zeros(shape, np.float32)
    # GPT-2 shrinks these, so that depth does not inflate the stream.
    return normal(random, shape, GPT2_STD / math.sqrt(2 * config.layers))


# The first matrices of a block's layer, and its last one.
FROM_STREAM = Role(inner_matrix, "matrices", ("fsdp", "tensor"), reads_norm=True)
TO_STREAM = Role(residual_matrix, "matrices", ("tensor", "fsdp"))
BIAS = Role(zeros, "vectors")
GAIN = Role(ones, "vectors")
