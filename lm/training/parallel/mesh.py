"""The same step on a mesh, for a model that must be split. The compiler adds the communication."""

from collections.abc import Callable, Mapping, Sequence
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
from lm.model.roles import Role, Shape
from lm.model.similarity import Similarity
from lm.objectives.base import Objective
from lm.objectives.cross_entropy import Loss
from lm.optimizers.base import MatrixFunction, Stack
from lm.planning.layout import Layout
from lm.training.parallel import collectives
from lm.training.parallel.base import EvalFunction, Parallel, StepContext, leaves_of
from lm.training.parallel.collectives import Collectives, SummedLoss
from lm.training.state import TrainState, map_state, parameter_of, role_in_state

AXES = ("replica", "fsdp", "tensor")
ROWS = ("replica", "fsdp")


def spec_of(role: Role, shape: Shape, layout: Layout) -> P:
    """Which axes of the mesh split a parameter. What is not split is replicated."""
    if role.is_table:  # A vocabulary seldom divides, so its width is split.
        width = shape[1]
        if width % (layout.fsdp * layout.tensor) == 0:
            return P(None, ("fsdp", "tensor"))
        return P(None, "fsdp" if width % layout.fsdp == 0 else None)
    devices = {"fsdp": layout.fsdp, "tensor": layout.tensor, None: 1}
    leading = len(shape) - len(role.sharding)
    wanted = zip(role.sharding, shape[leading:], strict=True)
    dividing = [axis if size % devices[axis] == 0 else None for axis, size in wanted]
    return P(*[None] * leading, *dividing)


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
    def __init__(self, mesh: Mesh, specs: Mapping[str, P]):
        self._specs = specs  # of each parameter
        self._on = partial(NamedSharding, mesh)
        self._shard_map = partial(jax.shard_map, mesh=mesh, check_vma=False)
        self._tensor = mesh.shape["tensor"]

    def map_matrices(self, function: MatrixFunction, shards: Parameters) -> Parameters:
        def apply(stack: Stack, mesh_axes: tuple[str | None, ...]) -> Any:
            sharded = {name: axis for axis, name in enumerate(mesh_axes) if name is not None}
            local = partial(
                collectives.map_whole_matrices, function, sharded={"replica": None} | sharded
            )
            spec = P(None, *mesh_axes)
            return self._shard_map(local, in_specs=spec, out_specs=spec)(stack)

        return collectives.map_stacks(apply, shards, lambda name: tuple(self._specs[name])[-2:])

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
        self.devices = list(mesh.devices.flat)
        self._on = partial(NamedSharding, mesh)
        parameters, optimizer, frozen = abstract_state
        specs = {
            name: spec_of(role_in_state(self.config.model, name), leaf.shape, layout)
            for name, leaf in (parameters | frozen).items()
        }
        self.context = StepContext(self.config, layout, objective, MeshHints(mesh, specs))

        def of_entry(entry: str, leaf: Array) -> NamedSharding:
            """The optimizer's averages lie as their parameters do, and its count is replicated."""
            return self._on(specs[parameter_of(entry)] if leaf.shape else P())

        shardings: Any = {name: self._on(spec) for name, spec in specs.items()}
        self.shardings = TrainState(
            {name: shardings[name] for name in parameters},
            map_state(of_entry, optimizer),
            {name: shardings[name] for name in frozen},
        )

    def for_training(self, step: Callable[..., Any]) -> Any:
        state = leaves_of(self.shardings)
        replicated = self._on(P())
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
