"""The same step on a mesh, for a model that must be split. The compiler adds the communication."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from lm.config import Config
from lm.data.batches import Batch
from lm.errors import log
from lm.model.attention import Attend
from lm.model.layers import NO_DROPOUT
from lm.model.parameters import Parameters
from lm.model.similarity import scaled_dot
from lm.model.stacking import is_stacked
from lm.training.layout import Layout
from lm.training.loss import Loss
from lm.training.optimizer import map_state
from lm.training.parallel import (
    NO_WISHES,
    Parallel,
    TokenBytes,
    Wishes,
    abstract_batch,
    parameter_of,
)
from lm.training.sharing import MatrixFunction, Sharing, Stack, SummedLoss, deal_out, in_stacks
from lm.training.step import Step, StepMetrics, TrainState

Result = TypeVar("Result")

AXES = ("replica", "fsdp", "tensor")
ROWS = ("replica", "fsdp")

# "fsdp" cuts the residual stream's side of each matrix. "tensor" cuts the heads and the hidden
# units, so each sublayer needs one sum at its end (Shoeybi et al. 2019). The rest is held whole.
_WIDENING = ("query", "key", "value", "gate", "up")
SPECS = {
    **{f"{layer}.kernel": P("fsdp", "tensor") for layer in _WIDENING},
    **{f"{layer}.bias": P("tensor") for layer in _WIDENING},
    **{f"{layer}.kernel": P("tensor", "fsdp") for layer in ("output", "down")},
}


def spec_of(name: str) -> P:
    """Of a block's parameter, or of its entry in the optimizer's state."""
    return SPECS.get(".".join(name.split(".")[-2:]), P())


def arrange(layout: Layout) -> Mesh:
    """Gives the axes that talk most the shortest links, which on a TPU's torus is no reshape."""
    shape = (layout.shares // layout.fsdp, layout.fsdp, layout.tensor)
    try:
        devices = mesh_utils.create_device_mesh(
            shape, list(layout.devices), allow_split_physical_axes=True
        )
    except (AssertionError, RuntimeError, ValueError):  # part of a slice, or several slices
        log.info("Note: these devices form no one torus, so the mesh takes them host by host.")
        devices = np.reshape(layout.devices, shape)
    return Mesh(devices, AXES)


class OnMesh(Sharing):
    def __init__(self, mesh: Mesh):
        self._mesh = mesh

    def map_matrices(self, function: MatrixFunction, parts: Parameters) -> Parameters:
        def deal(stack: Stack, spec: P) -> Stack:
            cuts = {"replica": None} | {axis: cut for cut, axis in enumerate(spec)}
            stacked = P(None, *spec)
            return self._locally(partial(deal_out, function, cuts=cuts), stacked, stacked)(stack)

        return in_stacks(deal, parts, spec_of)

    def by_rows(self, x: Float[Array, "tokens _"]) -> Array:
        return self._hold(x, P(ROWS))

    def table(self, table: Float[Array, "rows width"]) -> Array:
        return self._hold(table, P())

    def over_tokens(self, loss: SummedLoss) -> SummedLoss:
        def everywhere(x: Array, table: Array, targets: Array, scored: Array) -> Loss:
            divides = x.shape[1] % self._mesh.shape["tensor"] == 0
            axes, spec = (AXES, P(ROWS, "tensor")) if divides else (ROWS, P(ROWS))
            each = self._locally(
                lambda *local: jax.tree.map(jnp.atleast_1d, loss(*local)),
                (spec, P(), spec, spec),
                P(axes),
            )
            return Loss(*map(jnp.sum, each(x, table, targets, scored)))

        return everywhere

    def on_each_device(self, kernel: Attend) -> Attend:
        spec = P(ROWS, "tensor")

        def attend(queries: Array, keys: Array, values: Array, mask: Array, *_: object) -> Array:
            local = self._locally(
                lambda q, k, v: kernel(q, k, v, mask, NO_DROPOUT, scaled_dot), spec, spec
            )
            return local(queries, keys, values)

        return attend

    def _locally(
        self, function: Callable[..., Result], inputs: Any, outputs: P
    ) -> Callable[..., Result]:
        """`function` as each device runs it on its own parts."""
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def _hold(self, x: Array, spec: P) -> Array:
        held: Array = jax.lax.with_sharding_constraint(x, NamedSharding(self._mesh, spec))
        return held


class Meshed(Parallel):
    def __init__(self, config: Config, layout: Layout, token_bytes: TokenBytes):
        mesh = arrange(layout)
        super().__init__(config, layout, list(mesh.devices.flat))
        self._on = partial(NamedSharding, mesh)
        self.step = Step(config, layout, token_bytes, OnMesh(mesh))
        parameters: Any = {name: self._sharding(name) for name in self.outline.parameters}
        optimizer = map_state(lambda name, _: self._sharding(name), self.outline.optimizer)
        self._shardings = TrainState(parameters, optimizer)

        def train(state: TrainState, batch: Batch, step: Array, wishes: Array) -> tuple[Any, ...]:
            return *self.step.train(state, batch, step), wishes.max(axis=0)

        whole = self._on(P())
        self.compiled = jax.jit(
            train,
            in_shardings=(self._shardings, self._on(P(None, ROWS)), whole, self._on(P(AXES))),
            out_shardings=(self._shardings, whole, whole),
            donate_argnums=0,
        )
        self.evaluate = jax.jit(self.step.evaluate, out_shardings=whole)

    def train(
        self, state: TrainState, batch: Batch, step: int, wishes: Wishes
    ) -> tuple[TrainState, StepMetrics, Array]:
        return self.compiled(*self._arguments(state, batch, step, wishes))  # type: ignore[no-any-return]

    def _arguments(
        self, state: TrainState, batch: Batch, step: int, wishes: Wishes
    ) -> tuple[Any, ...]:
        each = np.tile(wishes, (len(self.local), 1))
        everyones = jax.make_array_from_process_local_data(self._on(P(AXES)), each)
        return state, batch, np.int32(step), everyones

    def _abstract_arguments(self) -> tuple[Any, ...]:
        layout = self.layout
        rows = (layout.microbatches, layout.shares * layout.rows)
        batch = abstract_batch(rows, self.config.sequence_length)
        wishes = np.tile(NO_WISHES, (len(layout.devices), 1))
        everyones = jax.ShapeDtypeStruct(wishes.shape, wishes.dtype)
        return self.outline, batch, np.int32(1), everyones

    def split(self, batch: Batch) -> Batch:
        def join_shares(local: np.ndarray) -> Any:
            _, microbatches, rows, *time = local.shape
            return jax.make_array_from_process_local_data(
                self._on(P(None, ROWS)),
                local.swapaxes(0, 1).reshape(microbatches, -1, *time),
                (microbatches, self.layout.shares * rows, *time),
            )

        return Batch(*map(join_shares, super().split(batch)))

    def _sharding(self, name: str) -> NamedSharding:
        if name.endswith(".embedding"):  # A vocabulary seldom divides, so tables are cut by width.
            width, fsdp = self.outline.parameters[parameter_of(name)].shape[1], self.layout.fsdp
            if width % (fsdp * self.layout.tensor) == 0:
                return self._on(P(None, ("fsdp", "tensor")))
            return self._on(P(None, "fsdp" if width % fsdp == 0 else None))
        return self._on(P(None, *spec_of(name)) if is_stacked(name) else spec_of(name))

    def _place(self, state: TrainState) -> TrainState:
        def place(whole: Any, sharding: NamedSharding) -> Array:
            return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

        return jax.tree.map(place, state, self._shardings)  # type: ignore[no-any-return]

    def _gather(self, name: str, leaf: Array) -> Array:
        return leaf if leaf.is_fully_addressable else jax.device_put(leaf, self._on(P()))
