"""Data parallelism with `jax.pmap`: every device holds the whole state and some of the rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lm.config import Config
from lm.data.batches import Batch
from lm.devices import Device
from lm.training.step import Step, TrainState

AXIS = "devices"


class DataParallel:
    def __init__(self, config: Config, dtype: jnp.dtype, devices: Sequence[Device]):
        self.devices, self.dtype = devices, dtype
        rows_a_device = -(-config.train.batch_size // len(devices))
        self.microbatches = min(config.train.microbatches, rows_a_device)
        self.rows = -(-rows_a_device // self.microbatches)

        # The state has no device axis. That is sound because each device sums the same gradients.
        step = Step(config, dtype, AXIS)
        self.train = jax.pmap(
            step.train,
            AXIS,
            in_axes=(None, 0, None),
            out_axes=None,
            donate_argnums=0,
            devices=devices,
        )
        self.evaluate = jax.pmap(
            step.evaluate, AXIS, in_axes=(None, 0), out_axes=None, devices=devices
        )

    def replicate(self, state: TrainState) -> TrainState:
        everywhere = NamedSharding(Mesh(np.array(self.devices), (AXIS,)), PartitionSpec())
        placed: TrainState = jax.device_put(state, everywhere)
        return placed

    def split(self, batch: Batch) -> Batch:
        """Shapes rows as [devices, microbatches, rows], padded with rows that are not scored."""
        shape = (len(self.devices), self.microbatches, self.rows)

        def arrange(array: np.ndarray) -> np.ndarray:
            padded = np.zeros((np.prod(shape), *array.shape[1:]), array.dtype)
            padded[: len(array)] = array
            return padded.reshape(*shape, *array.shape[1:])

        return Batch(*map(arrange, batch))
