"""All that the training step must know of other devices. On one device, that is nothing."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from lm.model.attention import Attend
from lm.model.parameters import Parameters
from lm.model.stacking import is_stacked
from lm.objectives.cross_entropy import Loss
from lm.optimizers.base import MatrixFunction, Stack

Tree = TypeVar("Tree")
Kind = TypeVar("Kind", bound=Hashable)
SummedLoss = Callable[[Array, Array, Array, Array], Loss]  # of x, embedding, targets, loss mask


def map_named(function: Callable[[str, Array], Array], tree: Tree) -> Tree:
    """Applies `function(name, leaf)` to parameters, gradients or updates."""
    mapped: Tree = jax.tree.map_with_path(lambda path, leaf: function(path[0].key, leaf), tree)
    return mapped


def map_stacks(
    function: Callable[[Stack, Kind], Stack], matrices: Parameters, kind: Callable[[str], Kind]
) -> Parameters:
    """Applies `function` to each stack of matrices that have one shape and are of one kind."""
    groups = defaultdict(list)
    for name, matrix in matrices.items():
        groups[matrix.shape, kind(name)].append(name)
    results: Parameters = {}
    for (shape, of_kind), names in groups.items():
        stack = jnp.stack([matrices[name] for name in names])  # Each may be a stack of layers.
        done = function(stack.reshape(-1, *shape[-2:]), of_kind).reshape(stack.shape)
        results.update(zip(names, jnp.unstack(done), strict=True))
    return results


def map_whole_matrices(
    function: MatrixFunction, stack: Stack, sharded: Mapping[str, int | None]
) -> Stack:
    """An all-to-all trades a shard of every matrix for the whole of a few, and another trades back.

    `sharded` has each axis of devices, and the axis of a matrix that it shards, if any.
    """
    count = len(stack)
    stack = jnp.pad(stack, ((0, -count % jax.lax.axis_size(tuple(sharded))), (0, 0), (0, 0)))
    sharded = {name: axis for name, axis in sharded.items() if jax.lax.axis_size(name) > 1}
    for name, axis in sharded.items():
        if axis is None:
            each = len(stack) // jax.lax.axis_size(name)
            stack = jax.lax.dynamic_slice_in_dim(stack, jax.lax.axis_index(name) * each, each)
        else:
            stack = jax.lax.all_to_all(stack, name, 0, axis + 1, tiled=True)
    stack = function(stack)
    for name, axis in reversed(sharded.items()):
        if axis is None:
            stack = jax.lax.all_gather(stack, name, tiled=True)
        else:
            stack = jax.lax.all_to_all(stack, name, axis + 1, 0, tiled=True)
    return stack[:count]


class Collectives:
    """`pmap.py` overrides the collectives, and `mesh.py` the sharding hints for the compiler."""

    def all_reduce(self, x: Tree) -> Tree:
        """The sum over all devices."""
        return x

    def all_max(self, x: Array) -> Array:
        return x

    def shard(self, name: str, x: Array) -> Array:
        """The shard of a parameter that this device updates."""
        return x

    def all_gather(self, name: str, x: Array) -> Array:
        """The whole parameter, from each device's shard."""
        return x

    def reduce_scatter(self, name: str, x: Array) -> Array:
        """This device's shard of a gradient's sum over all devices."""
        return x

    def global_norm(self, shards: Parameters) -> Float[Array, ""]:
        return optax.tree.norm(shards)  # type: ignore[no-any-return]

    def squared_norms(self, shards: Parameters) -> dict[str, Float[Array, "*layers"]]:
        """Of each whole parameter, or if it holds all layers of a scan, of each layer's part."""
        return {
            name: jnp.square(x).sum(axis=range(1, x.ndim) if is_stacked(name) else None)
            for name, x in shards.items()
        }

    def map_matrices(self, function: MatrixFunction, shards: Parameters) -> Parameters:
        """Applies `function` to each whole matrix, on one device, and returns the same shards."""
        return map_stacks(lambda stack, _: function(stack), shards, lambda name: None)

    def shard_rows(self, x: Float[Array, "tokens _"]) -> Array:
        """Keeps each token's activations on the devices that have its sequence."""
        return x

    def replicate(self, embedding: Float[Array, "rows width"]) -> Array:
        """Any token may need any row, so each device gets an embedding whole."""
        return embedding

    def shard_loss(self, loss: SummedLoss) -> SummedLoss:
        """Has each device score its own tokens."""
        return loss

    def shard_attention(self, kernel: Attend) -> Attend:
        """For a kernel that the compiler cannot shard by itself."""
        return kernel


ONE_DEVICE = Collectives()
