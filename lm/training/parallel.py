"""What the loop asks of the devices. `pmap.py` and `mesh.py` are the two ways to do it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from lm.config import Config
from lm.data.batches import Batch
from lm.devices import Device
from lm.model.initialisation import initial_parameters
from lm.model.parameters import Parameters, parameter_shapes
from lm.model.stacking import stack_layers, unstack_layers
from lm.storage.checkpoints import Arrays
from lm.training.layout import Layout
from lm.training.optimizer import build_optimizer, map_state, named_state
from lm.training.step import StepMetrics, TrainState

# What a host asks of all hosts: a signal's number to stop, and 1 to save. The step returns each
# one's maximum, so hosts agree with no round trip of their own.
Wishes = Int[np.ndarray, " 2"]
NO_WISHES = np.zeros(2, np.int32)
TokenBytes = Int[np.ndarray, " ids"]  # the length of each id's text


class Parallel(ABC):
    compiled: Any  # the step, under pmap or jit
    evaluate: Callable[[Parameters, Batch], tuple[Array, Array, Array]]

    def __init__(self, config: Config, layout: Layout, devices: Sequence[Device]):
        """`devices` are the layout's, in the order in which they take the batch's shares."""
        self.config, self.layout = config, layout
        # This host's places among the devices, its shares, and the rows of a batch that it reads.
        self.local = [n for n, d in enumerate(devices) if d.process_index == jax.process_index()]
        self._shares = sorted({place // layout.tensor for place in self.local})
        each, batch = layout.microbatches * layout.rows, range(config.train.batch_size)
        self.rows = [row for share in self._shares for row in batch[share * each :][:each]]
        shapes = parameter_shapes(config.model).items()
        parameters: Any = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes}
        if layout.scan:
            parameters = stack_layers(
                parameters, lambda of: of[0].update(shape=(len(of), *of[0].shape))
            )
        optimizer = jax.eval_shape(build_optimizer(config.optimizer).init, parameters)
        self.outline = TrainState(parameters, optimizer)

    @abstractmethod
    def train(
        self, state: TrainState, batch: Batch, step: int, wishes: Wishes
    ) -> tuple[TrainState, StepMetrics, Array]:
        """Donates `state`, and returns before the devices have finished."""

    @abstractmethod
    def _arguments(
        self, state: TrainState, batch: Batch, step: int, wishes: Wishes
    ) -> tuple[Any, ...]:
        """Of `compiled`."""

    @abstractmethod
    def _abstract_arguments(self) -> tuple[Any, ...]:
        """Their shapes and types, for all hosts together."""

    @abstractmethod
    def _place(self, state: TrainState) -> TrainState:
        """From whole arrays to the devices."""

    @abstractmethod
    def _gather(self, name: str, leaf: Array) -> Array:
        """An array that this host can read whole."""

    def lower(self, state: TrainState | None = None) -> jax.stages.Lowered:
        """The step that `train` runs. With no `state`, the devices need not be attached.

        With one, `train` will find what is compiled from this, and need not compile again.
        """
        if state is None:
            arguments = self._abstract_arguments()
        else:
            ids = np.zeros((len(self.rows), self.config.sequence_length), np.int32)
            batch = self.split(Batch(ids, ids, ids == 0, ids[:, 0]))
            arguments = self._arguments(state, batch, 1, NO_WISHES)
        return self.compiled.lower(*arguments)  # type: ignore[no-any-return]

    def start(self, parameters: Arrays | None = None, saved: Arrays | None = None) -> TrainState:
        """By default, parameters come from the seed, and the optimizer is fresh."""

        def restore(name: str, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            return saved[name] if saved else np.zeros(leaf.shape, leaf.dtype)

        start: Any = dict(
            parameters or initial_parameters(self.config.model, self.config.train.seed)
        )
        if self.layout.scan:
            start, saved = stack_layers(start), stack_layers(saved or {})
        return self._place(TrainState(start, map_state(restore, self.outline.optimizer)))

    def fetch(
        self, state: TrainState, *, optimizer: bool = True, copy: bool = True
    ) -> dict[str, Arrays]:
        """Whole arrays, for the first host. All hosts must call it; the others get nothing.

        Without `copy` they may be views, so no further step may take `state`.
        """
        groups = {"parameters": state.parameters}
        groups |= {"optimizer": named_state(state.optimizer)} if optimizer else {}
        copies: dict[str, Any] = {group: {} for group in groups}
        for group, arrays in groups.items():
            for name in sorted(arrays):  # One at a time, so that no device holds them all.
                whole = self._gather(name, arrays[name]).block_until_ready()
                if jax.process_index() == 0:
                    copies[group] |= unstack_layers(name, np.array(whole, copy=copy or None))
        return copies

    def split(self, batch: Batch) -> Batch:
        """Shapes this host's rows as [shares, microbatches, rows], padded with unscored rows."""
        shape = (len(self._shares), self.layout.microbatches, self.layout.rows)

        def arrange(array: np.ndarray) -> np.ndarray:
            padded = np.zeros((np.prod(shape), *array.shape[1:]), array.dtype)
            padded[: len(array)] = array
            return padded.reshape(*shape, *array.shape[1:])

        return Batch(*map(arrange, batch))


def abstract_batch(rows: tuple[int, ...], length: int) -> Batch:
    ids: Any = jax.ShapeDtypeStruct((*rows, length), np.int32)
    return Batch(ids, ids, ids.update(dtype=bool), ids.update(shape=rows))


def parameter_of(name: str) -> str:
    """The parameter whose shape an entry of the optimizer's state has."""
    return name.removeprefix("mu.").removeprefix("nu.")
