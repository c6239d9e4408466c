"""Data parallelism with `jax.pmap`: every device holds the whole model and some of the rows.

With `parallel.shard_optimizer`, each also updates only its own shard of every parameter, and keeps
only that shard's running averages (ZeRO stage 1, Rajbhandari et al. 2020).
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from lm.model.parameters import Parameters
from lm.model.stacking import is_stacked
from lm.objectives.base import Objective
from lm.optimizers.base import MatrixFunction, Stack
from lm.planning.layout import Layout
from lm.training.parallel import collectives
from lm.training.parallel.base import EvalFunction, Parallel, StepContext, leaves_of
from lm.training.parallel.collectives import Collectives, Tree
from lm.training.state import TrainState, map_state, parameter_of

AXIS = "devices"


class PmapCollectives(Collectives):
    def __init__(self, sharded: Mapping[str, int]):
        self._sharded = sharded  # by parameter, the axis along which it is sharded, if it is

    def all_reduce(self, x: Tree) -> Tree:
        return jax.lax.psum(x, AXIS)  # type: ignore[no-any-return]

    def all_max(self, x: Array) -> Array:
        return jnp.asarray(jax.lax.pmax(x, AXIS))

    def shard(self, name: str, x: Array) -> Array:
        if (axis := self._sharded.get(name)) is None:
            return x
        size = x.shape[axis] // jax.lax.axis_size(AXIS)
        return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(AXIS) * size, size, axis)

    def all_gather(self, name: str, x: Array) -> Array:
        axis = self._sharded.get(name)
        return x if axis is None else _all_gather(x, axis)

    def reduce_scatter(self, name: str, x: Array) -> Array:
        if (axis := self._sharded.get(name)) is None:
            return self.all_reduce(x)
        return jnp.asarray(jax.lax.psum_scatter(x, AXIS, scatter_dimension=axis, tiled=True))

    def global_norm(self, shards: Parameters) -> Float[Array, ""]:
        sharded = [leaf for name, leaf in shards.items() if name in self._sharded]
        replicated = [leaf for name, leaf in shards.items() if name not in self._sharded]
        squares = partial(optax.tree.norm, squared=True)
        return jnp.sqrt(self.all_reduce(squares(sharded)) + squares(replicated))

    def squared_norms(self, shards: Parameters) -> dict[str, Float[Array, "*layers"]]:
        def whole(name: str, squares: Array) -> Array:
            axis = self._sharded.get(name)
            if axis == 0 and is_stacked(name):  # Each device has some of the layers.
                return _all_gather(squares, 0)
            return squares if axis is None else self.all_reduce(squares)

        return collectives.map_named(whole, super().squared_norms(shards))

    def map_matrices(self, function: MatrixFunction, shards: Parameters) -> Parameters:
        def matrix_axis(name: str) -> int | None:
            """0 for a matrix's inputs and 1 for its outputs. Layers and experts come before."""
            axis = self._sharded.get(name)
            return None if axis is None else axis - (shards[name].ndim - 2)

        def apply(stack: Stack, axis: int | None) -> Stack:
            if axis is not None and axis < 0:  # A device already has whole matrices of its own.
                return function(stack)
            return collectives.map_whole_matrices(function, stack, {AXIS: axis})

        return collectives.map_stacks(apply, shards, matrix_axis)


def _all_gather(shard: Array, axis: int) -> Array:
    return jnp.asarray(jax.lax.all_gather(shard, AXIS, axis=axis, tiled=True))


class Pmap(Parallel):
    def __init__(self, objective: Objective, layout: Layout, abstract_state: TrainState):
        super().__init__(objective, layout, abstract_state)
        self.devices = layout.devices
        count = len(layout.devices)
        self._sharded: dict[str, int] = {}
        for name, leaf in abstract_state.parameters.items():
            axes = [axis for axis, size in enumerate(leaf.shape) if size % count == 0]
            if axes and count > 1 and self.config.parallel.shard_optimizer:
                self._sharded[name] = axes[0]
        self.context = StepContext(self.config, layout, objective)
        if count > 1:  # Even a sum over one device would copy every gradient.
            self.context = self.context._replace(collectives=PmapCollectives(self._sharded))

        # What is replicated has no device axis: all devices sum the same gradients, and so agree.
        marked = self._map_sharded(lambda *_: AXIS, abstract_state)
        self._axes = tuple(0 if leaf is AXIS else None for leaf in leaves_of(marked))
        self._pmap = partial(jax.pmap, axis_name=AXIS, devices=layout.devices)
        mesh = Mesh(np.array(self.devices), (AXIS,))
        self._on = partial(NamedSharding, mesh)
        replicated = jax.tree.map(lambda _: self._on(P()), abstract_state)
        self.shardings = self._map_sharded(lambda _, n: self._on(P(*[None] * n, AXIS)), replicated)

    def for_training(self, step: Callable[..., Any]) -> Any:
        in_axes = (self._axes, 0, None, 0)  # of the state, the batch, the step and the flags
        out_axes = (self._axes, None, None)
        return self._pmap(step, in_axes=in_axes, out_axes=out_axes, donate_argnums=0)

    def for_evaluation(self, step: EvalFunction) -> Any:
        return self._pmap(partial(step, self.context), in_axes=(None, 0), out_axes=None)

    def abstract_arguments(self) -> tuple[TrainState, tuple[int, ...]]:
        count = len(self.devices)

        def shards(whole: jax.ShapeDtypeStruct, axis: int) -> jax.ShapeDtypeStruct:
            shape = [size // count if n == axis else size for n, size in enumerate(whole.shape)]
            return jax.ShapeDtypeStruct((count, *shape), whole.dtype)

        rows = (count, self.layout.microbatches, self.layout.microbatch_size)
        return self._map_sharded(shards, self.abstract_state), rows

    def _map_sharded(self, function: Callable[[Any, int], Any], state: TrainState) -> TrainState:
        """Applies `function(leaf, axis)` to the sharded entries of the optimizer's state."""

        def apply(name: str, leaf: Any) -> Any:
            axis = self._sharded.get(parameter_of(name))
            return leaf if axis is None else function(leaf, axis)

        return state._replace(optimizer=map_state(apply, state.optimizer))

    def _from_global(self, state: TrainState) -> TrainState:
        """pmap sees only this host's devices, and gives what is sharded a first axis for them."""
        on = partial(NamedSharding, Mesh(np.array([self.devices[n] for n in self.local]), (AXIS,)))

        def local(array: Array, axis: int | None) -> Array:
            if axis is None:
                return _with_the_same_shards(array, array.shape, on(P()))
            shape = (len(self.local), *array.sharding.shard_shape(array.shape))
            stacked = _with_the_same_shards(array, shape, on(P(AXIS))).block_until_ready()
            array.delete()  # A new shape is a copy.
            return stacked

        leaves = list(map(local, leaves_of(state), self._axes))
        return jax.tree.unflatten(jax.tree.structure(state), leaves)  # type: ignore[no-any-return]

    def _to_global(self, state: TrainState) -> TrainState:
        shapes = [leaf.shape for leaf in leaves_of(self.abstract_state)]
        leaves = map(_with_the_same_shards, leaves_of(state), shapes, leaves_of(self.shardings))
        return jax.tree.unflatten(jax.tree.structure(state), leaves)  # type: ignore[no-any-return]


def _with_the_same_shards(array: Array, shape: tuple[int, ...], sharding: NamedSharding) -> Array:
    each = sharding.shard_shape(shape)
    shards = [shard.data.reshape(each) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)
