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
from lm.training.loss import Loss

Tree = TypeVar("Tree")
Kind = TypeVar("Kind", bound=Hashable)
Stack = Float[Array, "matrices inputs outputs"]
MatrixFunction = Callable[[Stack], Stack]
SummedLoss = Callable[[Array, Array, Array, Array], Loss]  # of x, the table, targets and `scored`


def by_name(function: Callable[[str, Array], Array], tree: Tree) -> Tree:
    """Applies `function(name, leaf)` to parameters, gradients or updates."""
    mapped: Tree = jax.tree.map_with_path(lambda path, leaf: function(path[0].key, leaf), tree)
    return mapped


def in_stacks(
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


def deal_out(function: MatrixFunction, stack: Stack, cuts: Mapping[str, int | None]) -> Stack:
    """Trades a part of every matrix for the whole of a few, applies `function`, and trades back.

    `cuts` has each axis of devices, and the axis of a matrix that it cuts, if it cuts any.
    """
    count = len(stack)
    stack = jnp.pad(stack, ((0, -count % jax.lax.axis_size(tuple(cuts))), (0, 0), (0, 0)))
    cuts = {axis: cut for axis, cut in cuts.items() if jax.lax.axis_size(axis) > 1}
    for axis, cut in cuts.items():
        if cut is None:
            each = len(stack) // jax.lax.axis_size(axis)
            stack = jax.lax.dynamic_slice_in_dim(stack, jax.lax.axis_index(axis) * each, each)
        else:
            stack = jax.lax.all_to_all(stack, axis, 0, cut + 1, tiled=True)
    stack = function(stack)
    for axis, cut in reversed(cuts.items()):
        if cut is None:
            stack = jax.lax.all_gather(stack, axis, tiled=True)
        else:
            stack = jax.lax.all_to_all(stack, axis, cut + 1, 0, tiled=True)
    return stack[:count]


class Sharing:
    """`pmap.py` overrides the sums and the parts, and `mesh.py` the hints to the compiler."""

    def total(self, share: Tree) -> Tree:
        """The sum over all devices."""
        return share

    def part(self, name: str, whole: Array) -> Array:
        """The part of a parameter that this device updates."""
        return whole

    def whole(self, name: str, part: Array) -> Array:
        return part

    def total_part(self, name: str, share: Array) -> Array:
        """This device's part of a gradient's sum over all devices."""
        return self.part(name, self.total(share))

    def norm(self, parts: Parameters) -> Float[Array, ""]:
        return optax.tree.norm(parts)  # type: ignore[no-any-return]

    def map_matrices(self, function: MatrixFunction, parts: Parameters) -> Parameters:
        """Applies `function` to each whole matrix, on one device, and gives back the same parts."""
        return in_stacks(lambda stack, _: function(stack), parts, lambda name: None)

    def by_rows(self, x: Float[Array, "tokens _"]) -> Array:
        """Keeps each token's activations on the devices that have its sequence."""
        return x

    def table(self, table: Float[Array, "rows width"]) -> Array:
        """Any token may need any row, so each device gets a table whole."""
        return table

    def over_tokens(self, loss: SummedLoss) -> SummedLoss:
        """Has each device score its own tokens."""
        return loss

    def on_each_device(self, kernel: Attend) -> Attend:
        """For a kernel that the compiler cannot divide by itself."""
        return kernel


UNSHARED = Sharing()
