"""Data parallelism with `jax.pmap`: every device holds the whole model and some of the rows.

With `parallel.shard_optimizer`, each also updates only its own part of every parameter, and keeps
only that part's running averages (ZeRO stage 1, Rajbhandari et al. 2020).
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from lm.config import Config
from lm.data.batches import Batch
from lm.model.parameters import Parameters
from lm.model.stacking import is_stacked
from lm.training.layout import Layout
from lm.training.optimizer import map_state
from lm.training.parallel import (
    NO_WISHES,
    Parallel,
    TokenBytes,
    Wishes,
    abstract_batch,
    parameter_of,
)
from lm.training.sharing import UNSHARED, MatrixFunction, Sharing, Stack, Tree, deal_out, in_stacks
from lm.training.step import Step, StepMetrics, TrainState

AXIS = "devices"
Leaves = tuple[Any, ...]


class AcrossDevices(Sharing):
    def __init__(self, splits: Mapping[str, int]):
        self.splits = splits  # by parameter, the axis along which it is cut, if it is

    def total(self, share: Tree) -> Tree:
        return jax.lax.psum(share, AXIS)  # type: ignore[no-any-return]

    def part(self, name: str, whole: Array) -> Array:
        if (axis := self.splits.get(name)) is None:
            return whole
        size = whole.shape[axis] // jax.lax.axis_size(AXIS)
        return jax.lax.dynamic_slice_in_dim(whole, jax.lax.axis_index(AXIS) * size, size, axis)

    def whole(self, name: str, part: Array) -> Array:
        axis = self.splits.get(name)
        return part if axis is None else _join(part, axis)

    def total_part(self, name: str, share: Array) -> Array:
        if (axis := self.splits.get(name)) is None:
            return self.total(share)
        return jnp.asarray(jax.lax.psum_scatter(share, AXIS, scatter_dimension=axis, tiled=True))

    def norm(self, parts: Parameters) -> Float[Array, ""]:
        cut = [leaf for name, leaf in parts.items() if name in self.splits]
        uncut = [leaf for name, leaf in parts.items() if name not in self.splits]
        squares = partial(optax.tree.norm, squared=True)
        return jnp.sqrt(self.total(squares(cut)) + squares(uncut))

    def map_matrices(self, function: MatrixFunction, parts: Parameters) -> Parameters:
        def cut_of(name: str) -> int | None:
            axis = self.splits.get(name)
            return None if axis is None else axis - is_stacked(name)

        def deal(stack: Stack, cut: int | None) -> Stack:
            # Cut between layers, a device already has whole matrices of its own.
            return function(stack) if cut == -1 else deal_out(function, stack, {AXIS: cut})

        return in_stacks(deal, parts, cut_of)


def _leaves(state: TrainState) -> Leaves:
    """Across hosts, pmap hashes its axes, so they and the state must be tuples."""
    return tuple(jax.tree.leaves(state))


def _join(part: Array, axis: int) -> Array:
    return jnp.asarray(jax.lax.all_gather(part, AXIS, axis=axis, tiled=True))


class Pmap(Parallel):
    def __init__(self, config: Config, layout: Layout, token_bytes: TokenBytes):
        super().__init__(config, layout, layout.devices)
        count, splits = len(layout.devices), {}
        for name, leaf in self.outline.parameters.items():
            axes = [axis for axis, size in enumerate(leaf.shape) if size % count == 0]
            if axes and count > 1 and config.parallel.shard_optimizer:
                splits[name] = axes[0]
        self._splits = splits
        # Even a sum over one device would copy every gradient.
        sharing = AcrossDevices(splits) if count > 1 else UNSHARED
        self.step = Step(config, layout, token_bytes, sharing)

        def train(leaves: Leaves, batch: Batch, step: Array, wishes: Array) -> tuple[Any, ...]:
            state, metrics = self.step.train(self._state(leaves), batch, step)
            return _leaves(state), metrics, jax.lax.pmax(wishes, AXIS)

        # What all devices hold alike has no device axis: they all sum the same gradients.
        is_cut = map_state(lambda name, _: self._axis(name) is not None, self.outline.optimizer)
        uncut: Any = dict.fromkeys(self.outline.parameters, False)
        state = tuple(0 if cut else None for cut in _leaves(TrainState(uncut, is_cut)))
        self._state = partial(jax.tree.unflatten, jax.tree.structure(self.outline))
        pmap = partial(jax.pmap, axis_name=AXIS, devices=layout.devices)
        self.compiled = pmap(
            train, in_axes=(state, 0, None, 0), out_axes=(state, None, None), donate_argnums=0
        )
        self.evaluate = pmap(self.step.evaluate, in_axes=(None, 0), out_axes=None)
        self._to_devices = pmap(
            lambda placed, _: placed, in_axes=(state, 0), out_axes=state, donate_argnums=0
        )
        self._joined = pmap(_join, static_broadcasted_argnums=1, out_axes=None)

    def train(
        self, state: TrainState, batch: Batch, step: int, wishes: Wishes
    ) -> tuple[TrainState, StepMetrics, Array]:
        leaves, metrics, agreed = self.compiled(*self._arguments(state, batch, step, wishes))
        return self._state(leaves), metrics, agreed

    def _arguments(self, state: TrainState, batch: Batch, step: int, wishes: Wishes) -> Leaves:
        return _leaves(state), batch, np.int32(step), np.tile(wishes, (len(self.local), 1))

    def _abstract_arguments(self) -> Leaves:
        layout, count = self.layout, len(self.layout.devices)

        def parts(name: str, whole: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            if (axis := self._axis(name)) is None:
                return whole
            shape = list(whole.shape)
            shape[axis] //= count
            return jax.ShapeDtypeStruct((count, *shape), whole.dtype)

        state = TrainState(self.outline.parameters, map_state(parts, self.outline.optimizer))
        rows = (count, layout.microbatches, layout.rows)
        batch = abstract_batch(rows, self.config.sequence_length)
        return _leaves(state), batch, np.int32(1), np.tile(NO_WISHES, (count, 1))

    def _axis(self, name: str) -> int | None:
        """Along which an entry of the optimizer's state is cut."""
        return self._splits.get(parameter_of(name))

    def _place(self, state: TrainState) -> TrainState:
        if self.layout.hosts == len(self.layout.devices) == 1:  # An array can be donated.
            state = jax.tree.map(lambda x: jax.device_put(x, may_alias=False), state)

        def local_parts(name: str, whole: np.ndarray) -> np.ndarray:
            if (axis := self._axis(name)) is None:
                return whole
            parts = np.split(whole, len(self.layout.devices), axis)
            return np.stack([parts[n] for n in self.local])

        state = TrainState(state.parameters, map_state(local_parts, state.optimizer))
        placed: TrainState = self._state(
            self._to_devices(_leaves(state), np.zeros(len(self.local)))
        )
        return placed

    def _gather(self, name: str, leaf: Array) -> Array:
        if name in self.outline.parameters or (axis := self._axis(name)) is None:
            return leaf
        return self._joined(leaf, axis)  # type: ignore[no-any-return]
