"""The same step on a mesh, for a model that must be split. The compiler adds the communication."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lm.config import Config
from lm.data.batches import Batch
from lm.model.attention import Attend
from lm.model.layers import NO_DROPOUT
from lm.model.similarity import scaled_dot
from lm.training.layout import Layout
from lm.training.optimizer import map_state
from lm.training.parallel import Parallel, Wishes, parameter_of
from lm.training.sharing import Sharing
from lm.training.step import Step, StepMetrics, TrainState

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


class OnMesh(Sharing):
    def __init__(self, mesh: Mesh):
        self._mesh = mesh

    def on_whole(self, function: Callable[[Array], Array], name: str, part: Array) -> Array:
        return self._hold(function(self._hold(part, P())), P())

    def by_rows(self, x: Float[Array, "tokens _"], *, split_columns: bool = False) -> Array:
        return self._hold(x, P(ROWS, "tensor" if split_columns else None))

    def on_each_device(self, kernel: Attend) -> Attend:
        spec = P(ROWS, "tensor")

        def attend(queries: Array, keys: Array, values: Array, mask: Array, *_: object) -> Array:
            local: Callable[..., Array] = jax.shard_map(
                lambda q, k, v: kernel(q, k, v, mask, NO_DROPOUT, scaled_dot),
                mesh=self._mesh,
                in_specs=spec,
                out_specs=spec,
                check_vma=False,
            )
            return local(queries, keys, values)

        return attend

    def _hold(self, x: Array, spec: P) -> Array:
        held: Array = jax.lax.with_sharding_constraint(x, NamedSharding(self._mesh, spec))
        return held


class Meshed(Parallel):
    def __init__(self, config: Config, layout: Layout, token_bytes: Int[np.ndarray, " ids"]):
        super().__init__(config, layout)
        mesh = Mesh(np.reshape(layout.devices, (-1, layout.fsdp, layout.tensor)), AXES)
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
        each = np.tile(wishes, (len(self.local), 1))
        everyones = jax.make_array_from_process_local_data(self._on(P(AXES)), each)
        return self.compiled(state, batch, np.int32(step), everyones)  # type: ignore[no-any-return]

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
        return self._on(SPECS.get(".".join(parameter_of(name).split(".")[-2:]), P()))

    def _place(self, state: TrainState) -> TrainState:
        def place(whole: Any, sharding: NamedSharding) -> Array:
            return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

        return jax.tree.map(place, state, self._shardings)  # type: ignore[no-any-return]

    def _gather(self, name: str, leaf: Array) -> Array:
        return leaf if leaf.is_fully_addressable else jax.device_put(leaf, self._on(P()))
