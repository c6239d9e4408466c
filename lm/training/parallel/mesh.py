"""The same step on a mesh, for a model that must be split. The compiler adds the communication."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from lm.data.batches import Batch
from lm.errors import log
from lm.model.attention import Attend
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.model.parameters import Parameters
from lm.model.similarity import Similarity
from lm.model.stacking import is_stacked
from lm.objectives.base import Objective
from lm.objectives.cross_entropy import Loss
from lm.optimizers.base import MatrixFunction, Stack
from lm.planning.layout import Layout
from lm.training.parallel import collectives
from lm.training.parallel.base import EvalFunction, Parallel, StepContext, leaves_of
from lm.training.parallel.collectives import Collectives, SummedLoss
from lm.training.state import TrainState, map_state

AXES = ("replica", "fsdp", "tensor")
ROWS = ("replica", "fsdp")

# "fsdp" shards the residual stream's side of each matrix. "tensor" shards the heads and the hidden
# units, so each sublayer ends in one all-reduce (Shoeybi et al. 2019). The rest is replicated.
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
    shape = (layout.data_parallel_size // layout.fsdp, layout.fsdp, layout.tensor)
    try:
        devices = mesh_utils.create_device_mesh(
            shape, list(layout.devices), allow_split_physical_axes=True
        )
    except (AssertionError, RuntimeError, ValueError):  # part of a slice, or several slices
        log.info("Note: these devices form no one torus, so the mesh takes them host by host.")
        devices = np.reshape(layout.devices, shape)
    return Mesh(devices, AXES)


class MeshHints(Collectives):
    def __init__(self, mesh: Mesh):
        self._on = partial(NamedSharding, mesh)
        self._shard_map = partial(jax.shard_map, mesh=mesh, check_vma=False)
        self._tensor = mesh.shape["tensor"]

    def map_matrices(self, function: MatrixFunction, shards: Parameters) -> Parameters:
        def apply(stack: Stack, spec: P) -> Any:
            sharded = {"replica": None} | {name: axis for axis, name in enumerate(spec)}
            local = partial(collectives.map_whole_matrices, function, sharded=sharded)
            return self._shard_map(local, in_specs=P(None, *spec), out_specs=P(None, *spec))(stack)

        return collectives.map_stacks(apply, shards, spec_of)

    def shard_rows(self, x: Float[Array, "tokens _"]) -> Any:
        return jax.lax.with_sharding_constraint(x, self._on(P(ROWS)))

    def replicate(self, embedding: Float[Array, "rows width"]) -> Any:
        return jax.lax.with_sharding_constraint(embedding, self._on(P()))

    def shard_loss(self, loss: SummedLoss) -> SummedLoss:
        def everywhere(x: Array, embedding: Array, targets: Array, loss_mask: Array) -> Loss:
            divides = x.shape[1] % self._tensor == 0
            axes, spec = (AXES, P(ROWS, "tensor")) if divides else (ROWS, P(ROWS))
            each = self._shard_map(
                lambda *local: jax.tree.map(jnp.atleast_1d, loss(*local)),
                in_specs=(spec, P(), spec, spec),
                out_specs=P(axes),
            )
            return Loss(*map(jnp.sum, each(x, embedding, targets, loss_mask)))

        return everywhere

    def shard_attention(self, kernel: Attend) -> Attend:
        def attend(
            q: Array, k: Array, v: Array, mask: Mask, dropout: Dropout, similarity: Similarity
        ) -> Any:
            heads = P(ROWS, "tensor")
            rows = jax.tree.map(lambda x: P(ROWS) if len(x) > 1 else P(), (mask, dropout))
            return self._shard_map(
                lambda *local: kernel(*local, similarity),  # type: ignore[call-arg]
                in_specs=(heads, heads, heads, *rows),
                out_specs=heads,
            )(q, k, v, mask, dropout)

        return attend


class Meshed(Parallel):
    def __init__(self, objective: Objective, layout: Layout, abstract_state: TrainState):
        super().__init__(objective, layout, abstract_state)
        mesh = arrange(layout)
        self.devices, self._on = list(mesh.devices.flat), partial(NamedSharding, mesh)
        self.context = StepContext(self.config, layout, objective, MeshHints(mesh))
        parameters, optimizer, frozen = abstract_state
        self.shardings = TrainState(
            collectives.map_named(self._sharding, parameters),
            map_state(self._sharding, optimizer),
            collectives.map_named(self._sharding, frozen),
        )

    def for_training(self, step: Callable[..., Any]) -> Any:
        state, replicated = leaves_of(self.shardings), self._on(P())
        return jax.jit(
            step,
            in_shardings=(state, self._on(P(None, ROWS)), replicated, self._on(P(AXES))),
            out_shardings=(state, replicated, replicated),
            donate_argnums=0,
        )

    def for_evaluation(self, step: EvalFunction) -> Callable[..., tuple[Array, ...]]:
        return jax.jit(partial(step, self.context), out_shardings=self._on(P()))

    def abstract_arguments(self) -> tuple[TrainState, tuple[int, ...]]:
        rows = self.layout.data_parallel_size * self.layout.microbatch_size
        return self.abstract_state, (self.layout.microbatches, rows)

    def place_flags(self, flags: Sequence[int]) -> Any:
        return jax.make_array_from_process_local_data(self._on(P(AXES)), super().place_flags(flags))

    def split(self, batch: Batch) -> Batch:
        rows = self.abstract_arguments()[1]

        def join_shards(local: np.ndarray) -> Any:
            joined = local.swapaxes(0, 1).reshape(rows[0], -1, *local.shape[3:])
            shape = (*rows, *local.shape[3:])
            return jax.make_array_from_process_local_data(self._on(P(None, ROWS)), joined, shape)

        return jax.tree.map(join_shards, super().split(batch))  # type: ignore[no-any-return]

    def _sharding(self, name: str, leaf: Array) -> Any:
        if name.endswith(".embedding"):  # A vocabulary seldom divides, so its width is sharded.
            width, fsdp = leaf.shape[1], self.layout.fsdp
            if width % (fsdp * self.layout.tensor) == 0:
                return self._on(P(None, ("fsdp", "tensor")))
            return self._on(P(None, "fsdp" if width % fsdp == 0 else None))
        return self._on(P(None, *spec_of(name)) if is_stacked(name) else spec_of(name))
