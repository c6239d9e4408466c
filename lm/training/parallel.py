"""What the loop asks of the devices. `pmap.py` and `mesh.py` are the two ways to do it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from lm.config import Config
from lm.data.batches import Batch
from lm.model.initialisation import initial_parameters
from lm.model.parameters import Parameters, parameter_shapes
from lm.storage.checkpoints import Arrays
from lm.training.layout import Layout
from lm.training.optimizer import build_optimizer, map_state, named_state
from lm.training.step import StepMetrics, TrainState

# What a host asks of all hosts: a signal's number to stop, and 1 to save. The step returns each
# one's maximum, so hosts agree with no round trip of their own.
Wishes = Int[np.ndarray, " 2"]


class Parallel(ABC):
    evaluate: Callable[[Parameters, Batch], tuple[Array, Array, Array]]

    def __init__(self, config: Config, layout: Layout):
        self.config, self.layout = config, layout
        here = [n for n, d in enumerate(layout.devices) if d.process_index == jax.process_index()]
        self.local = range(here[0], here[-1] + 1)  # this host's places among the devices
        self._shares = range(here[0] // layout.tensor, here[-1] // layout.tensor + 1)
        each = layout.microbatches * layout.rows
        # The rows of each batch that this host reads.
        self.rows = range(config.train.batch_size)[self._shares.start * each :][
            : len(self._shares) * each
        ]
        shapes = parameter_shapes(config.model).items()
        parameters: Any = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes}
        optimizer = jax.eval_shape(build_optimizer(config.optimizer).init, parameters)
        self.outline = TrainState(parameters, optimizer)

    @abstractmethod
    def train(
        self, state: TrainState, batch: Batch, step: int, wishes: Wishes
    ) -> tuple[TrainState, StepMetrics, Array]:
        """Donates `state`, and returns before the devices have finished."""

    @abstractmethod
    def _place(self, state: TrainState) -> TrainState:
        """From whole arrays to the devices."""

    @abstractmethod
    def _gather(self, name: str, leaf: Array) -> Array:
        """An array that this host can read whole."""

    def start(self, parameters: Arrays | None = None, saved: Arrays | None = None) -> TrainState:
        """By default, parameters come from the seed, and the optimizer is fresh."""

        def restore(name: str, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            return saved[name] if saved else np.zeros(leaf.shape, leaf.dtype)

        start: Any = dict(
            parameters or initial_parameters(self.config.model, self.config.train.seed)
        )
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
                    copies[group][name] = np.array(whole, copy=copy or None)
        return copies

    def split(self, batch: Batch) -> Batch:
        """Shapes this host's rows as [shares, microbatches, rows], padded with unscored rows."""
        shape = (len(self._shares), self.layout.microbatches, self.layout.rows)

        def arrange(array: np.ndarray) -> np.ndarray:
            padded = np.zeros((np.prod(shape), *array.shape[1:]), array.dtype)
            padded[: len(array)] = array
            return padded.reshape(*shape, *array.shape[1:])

        return Batch(*map(arrange, batch))


def parameter_of(name: str) -> str:
    """The parameter whose shape an entry of the optimizer's state has."""
    return name.removeprefix("mu.").removeprefix("nu.")
