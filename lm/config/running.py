"""The settings of how a run is carried out: `checkpoint`, `parallel` and `log`."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from lm.config.base import (
    Section,
    Words,
)
from lm.config.rules import (
    Adjustable,
    Paths,
    PerLaunch,
    Remembered,
)


class CheckpointConfig(Section):
    every: Adjustable[PositiveInt] = 250
    """The number of steps between saves. The last step is always saved."""
    minutes: Adjustable[NonNegativeFloat] = 15
    """The run also saves once this many minutes have passed since the last save. 0 turns that
    off."""
    keep: Remembered[PositiveInt | Literal["all"]] = 2
    """How many of the newest checkpoints are kept."""
    keep_best: Remembered[bool] = True
    """Whether the step with the lowest validation loss is also saved and kept."""


class ParallelConfig(Section):
    mode: PerLaunch[Literal["pmap", "mesh"]] = "pmap"
    """How the work is divided among devices. Under `pmap`, each holds the whole model. A `mesh` can
    divide the model itself."""
    shard_optimizer: PerLaunch[bool] = False
    """Under `pmap`, whether the optimizer's state is divided among the devices. A mesh always
    divides it."""
    fsdp: PerLaunch[PositiveInt | None] = None
    """On a mesh, the number of devices among which the parameters are divided. If unset, it is as
    many as divide the model's width."""
    tensor: PerLaunch[PositiveInt] = 1
    """On a mesh, the number of devices that split the work of each layer."""
    heartbeat_seconds: PerLaunch[Annotated[int, Field(ge=5)]] = 60
    """How long a host may be silent before the others give up on it."""

    @pydantic.model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode == "pmap" and max(self.fsdp or 1, self.tensor) > 1:
            raise ValueError("parallel.fsdp and parallel.tensor need parallel.mode=mesh")
        return self


class LogConfig(Section):
    tensorboard: PerLaunch[bool] = False
    """Whether the run writes TensorBoard's event files."""
    wandb: PerLaunch[str | None] = None
    """The Weights & Biases project to log to."""
    profile: PerLaunch[bool] = False
    """Whether the run records a profiler trace. Its flag is `--profile`."""
    layers: PerLaunch[bool] = False
    """Whether each step logs the size of every layer's activations, gradient and update, so that
    `lm report` can trace a spike to its layer."""
    sample_every: PerLaunch[NonNegativeInt] = 0
    """The number of steps between samples during the run. With 0, there are none."""
    tasks: PerLaunch[Paths[Words]] = ()
    """The zero-shot tasks to score during the run, each by its name or its file, or `core`."""
    tasks_every: PerLaunch[PositiveInt] = 1000
    """The number of steps between scorings of those tasks. A shorter run is scored at its end."""
    tasks_limit: PerLaunch[PositiveInt | None] = 200
    """The most rows that are scored of each task. If unset, all are."""
    data_dir: PerLaunch[Paths[str | None]] = None
    """The folder that holds those tasks' data, or `demo` for the built-in examples. If unset, the
    data is downloaded."""
