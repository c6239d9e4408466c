"""Running a step on many devices. `pmap.py` and `mesh.py` are the two ways to do it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from lm.config.schema import Config
from lm.data.batches import Batch
from lm.model.parameters import Parameters, draw_parameters
from lm.model.stacking import unstack_layers
from lm.objectives.base import Objective
from lm.planning.layout import Layout
from lm.runs.checkpoints import Arrays
from lm.runs.checkpoints.save import Groups
from lm.runs.placement import Placement
from lm.runtime.devices import Device
from lm.training.parallel.collectives import ONE_DEVICE, Collectives
from lm.training.schedule import rate_scale
from lm.training.state import REFERENCE, TrainState, is_of_the_base, map_state, named_state


class StepContext(NamedTuple):
    """What a step knows when it is traced."""

    config: Config
    layout: Layout
    objective: Objective
    collectives: Collectives = ONE_DEVICE


StepFunction = Callable[[StepContext, TrainState, Batch, Array, Array], tuple[TrainState, Any]]
EvalFunction = Callable[[StepContext, Parameters, Batch], tuple[Array, ...]]


class Parallel(ABC):
    """Making one touches no device, so the layout's may be abstract ones."""

    devices: Sequence[Device]  # the layout's, in the order in which they take the batch's shards
    context: StepContext
    shardings: TrainState  # of each array, seen as one over all hosts

    def __init__(self, objective: Objective, layout: Layout, abstract_state: TrainState):
        self.config = objective.config
        self.layout = layout
        self.abstract_state = abstract_state
        # Each function is transformed once, and so compiled once.
        self.step = cache(partial(ParallelStep, parallel=self))
        self.evaluation = cache(self.for_evaluation)

    @abstractmethod
    def for_training(self, step: Callable[..., Any]) -> Any:
        """Transforms a function of the state's leaves, the batch, (step, scale) and the flags."""

    @abstractmethod
    def for_evaluation(
        self, step: EvalFunction
    ) -> Callable[[Parameters, Batch], tuple[Array, ...]]:
        """Transforms a function whose results are the same on all devices."""

    @abstractmethod
    def abstract_arguments(self) -> tuple[TrainState, tuple[int, ...]]:
        """The state's shapes on all hosts together, and the axes that a batch's rows become."""

    def _from_global(self, state: TrainState) -> TrainState:
        """From arrays with `shardings` to what the step takes."""
        return state

    def _to_global(self, state: TrainState) -> TrainState:
        return state

    @cached_property
    def local(self) -> list[int]:
        """This host's places among the devices."""
        host = jax.process_index()
        return [n for n, device in enumerate(self.devices) if device.process_index == host]

    @cached_property
    def rows(self) -> list[int]:
        """The rows of a batch that this host reads."""
        each = self.layout.microbatches * self.layout.microbatch_size
        batch = range(self.config.batch_rows)
        return [row for shard in self._shards for row in batch[shard * each :][:each]]

    @cached_property
    def _shards(self) -> list[int]:
        return sorted({place // self.layout.tensor for place in self.local})

    def split(self, batch: Batch) -> Batch:
        """Shapes this host's rows as [shards, microbatches, rows], padded with rows of zeros."""
        shape = (len(self._shards), self.layout.microbatches, self.layout.microbatch_size)

        def arrange(array: np.ndarray) -> np.ndarray:
            padded = np.zeros((np.prod(shape), *array.shape[1:]), array.dtype)
            padded[: len(array)] = array
            return padded.reshape(*shape, *array.shape[1:])

        return jax.tree.map(arrange, batch)  # type: ignore[no-any-return]

    def place_flags(self, flags: Sequence[int]) -> Any:
        return np.tile(np.array(flags, np.int32), (len(self.local), 1))

    @cached_property
    def placement(self) -> Placement:
        placed = jax.tree.map(
            lambda x, on: x.update(sharding=on), self.abstract_state, self.shardings
        )
        return Placement({n: x for group in _groups(placed).values() for n, x in group.items()})

    @cached_property
    def saved_placement(self) -> Placement:
        """Of what a checkpoint holds."""
        return Placement(self._saved(self.placement.wanted))

    @property
    def saved_group_names(self) -> list[str]:
        return list(_groups(self.abstract_state))

    def saved_groups(self, state: TrainState) -> Groups:
        return {group: self._saved(arrays) for group, arrays in self.groups_of(state).items()}

    def _saved(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The model that LoRA adapts is not stored again."""
        frozen = self.abstract_state.frozen if self.config.lora.rank else {}
        left_out = set(filter(is_of_the_base, frozen))
        return {name: array for name, array in arrays.items() if name not in left_out}

    def start(self, parameters: Arrays | None = None, saved: Arrays | None = None) -> TrainState:
        """From whole arrays. By default, parameters come from the seed."""
        drawn = draw_parameters(self.config.model, self.config.train.seed)
        groups = {"parameters": self.placement.take(parameters.items() if parameters else drawn)}
        if saved:
            groups["optimizer"] = self.placement.take(saved.items())
        return self.state_of(groups)

    def state_of(self, groups: Groups) -> TrainState:
        """From arrays that `placement` has fitted. By default, the optimizer is fresh."""
        shapes = self.abstract_state
        averages = groups.get("optimizer") or self.placement.zeros(named_state(shapes.optimizer))
        arrays = {**groups["parameters"], **groups.get("reference", {})}
        if "reference" not in groups:  # The run is new, so these are its starting weights.
            for name in _groups(shapes).get("reference", ()):
                arrays[name] = arrays[name.removeprefix(REFERENCE)].copy()
        trained = {name: arrays[name] for name in shapes.parameters}
        frozen = {name: arrays[name] for name in shapes.frozen}
        # One count serves all groups, and an array can be donated only once.
        optimizer = map_state(
            lambda name, _: averages[name].copy() if name == "count" else averages[name],
            shapes.optimizer,
        )
        return self._from_global(TrainState(trained, optimizer, frozen))

    def groups_of(self, state: TrainState) -> Groups:
        """Each array as one over all hosts, left where it is."""
        return _groups(self._to_global(state))

    def fetch(self, state: TrainState, *, optimizer: bool = True) -> dict[str, Arrays]:
        """Whole arrays, for the first host. All hosts must call it; the others get nothing."""
        groups = self.groups_of(state)
        wanted = list(groups) if optimizer else ["parameters"]
        copies: dict[str, Any] = {group: {} for group in wanted}
        for group in copies:
            for name, array in sorted(groups[group].items()):  # So no device holds them all.
                if not array.is_fully_addressable:
                    everywhere = NamedSharding(array.sharding.mesh, P())  # type: ignore[attr-defined]
                    array = jax.device_put(array, everywhere).block_until_ready()
                if jax.process_index() == 0:
                    copies[group] |= unstack_layers(name, np.array(array))
        return copies


def _groups(state: TrainState) -> dict[str, dict[str, Any]]:
    reference = {name: x for name, x in state.frozen.items() if name.startswith(REFERENCE)}
    frozen = {name: x for name, x in state.frozen.items() if name not in reference}
    groups = {"parameters": state.parameters | frozen, "optimizer": named_state(state.optimizer)}
    return groups | {"reference": reference} if reference else groups


class ParallelStep:
    """A step function on all devices. It donates the state, and returns before they have ended."""

    def __init__(self, function: StepFunction, parallel: Parallel):
        self.function = function
        self.parallel = parallel
        self._state = partial(jax.tree.unflatten, jax.tree.structure(parallel.abstract_state))

        def step(leaves: tuple[Array, ...], batch: Batch, when: Any, flags: Array) -> Any:
            state, metrics = function(parallel.context, self._state(leaves), batch, *when)
            flags = flags.reshape(-1, flags.shape[-1]).max(axis=0)
            return leaves_of(state), metrics, parallel.context.collectives.all_max(flags)

        self.transformed = parallel.for_training(step)

    def __call__(
        self, state: TrainState, batch: Batch, step: int, flags: Sequence[int] = (0, 0)
    ) -> tuple[TrainState, Any, Int[Array, " 2"]]:
        when = np.int32(step), rate_scale(self.parallel.config, step)
        arguments = leaves_of(state), batch, when, self.parallel.place_flags(flags)
        leaves, metrics, agreed = self.transformed(*arguments)
        return self._state(leaves), metrics, agreed

    def arguments(self, state: TrainState | None = None) -> tuple[Any, ...]:
        """To lower it with: abstract ones, or with `state`, ones just like a real call's."""
        parallel, when = self.parallel, (np.int32(1), np.float32(1))
        batch = parallel.context.objective.empty_batch(0) | {"example_index": np.zeros(0, np.int32)}
        if state is not None:
            flags = parallel.place_flags((0, 0))
            return leaves_of(state), parallel.split(batch), when, flags
        state, rows = parallel.abstract_arguments()
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*rows, *x.shape[1:]), x.dtype), batch)
        flags = jax.ShapeDtypeStruct((len(parallel.devices), 2), np.int32)
        return leaves_of(state), batch, when, flags


def leaves_of(state: TrainState) -> tuple[Any, ...]:
    """Across hosts, pmap hashes its axes, so they and the state must be tuples."""
    return tuple(jax.tree.leaves(state))
