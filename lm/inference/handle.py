"""A model as the commands take it: all that is known of it, and a way to start its engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import get_args

from lm.config.base import Precision, SamplingPrecision
from lm.config.model import ModelConfig
from lm.data.template import Template
from lm.errors import UserError
from lm.exchange.models import StoredModel
from lm.inference.engine import Engine
from lm.model.parameters import assemble
from lm.runs.folder import RunFolder
from lm.runtime.devices import Device, compute_dtype
from lm.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class ModelHandle:
    """Its weights may be in memory or still on disk, so all checks come before `start_engine`."""

    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    template: Template | None  # of a model that was trained on examples
    run: RunFolder | None
    # The engine is for measuring, so `auto` means float32: bfloat16 can flip a verdict. A model
    # that is already loaded keeps its own precision and devices.
    start_engine: Callable[[Precision, Sequence[Device]], Engine]

    @property
    def full_name(self) -> str:
        """A checkpoint's name is only its step, so this adds its run's."""
        if self.run and self.name.isdecimal() and self.name != self.run.path.name:
            return checkpoint_name(self.run.path.name, self.name)
        return self.name


def checkpoint_name(run: str, step: int | str) -> str:
    return f"{run}@{step}"


def stored_handle(stored: StoredModel) -> ModelHandle:
    start = partial(_start_for_measuring, stored)
    return ModelHandle(
        stored.name, stored.config, stored.tokenizer, stored.template, stored.run, start
    )


def read_engine(
    stored: StoredModel, precision: SamplingPrecision, devices: Sequence[Device]
) -> Engine:
    """Under int8, the activations and the cache have the type that `auto` gives them."""
    if precision not in get_args(SamplingPrecision):
        raise UserError(f"The precision must be auto, float32, bfloat16 or int8, not {precision}.")
    of_activations = stored.config.safe_precision("auto" if precision == "int8" else precision)
    dtype = compute_dtype(of_activations, devices[0])
    decoder = assemble(stored.config, stored.read_parameters(), dtype)
    return Engine(decoder, stored.tokenizer, devices, int8=precision == "int8")


def _start_for_measuring(
    stored: StoredModel, precision: Precision, devices: Sequence[Device]
) -> Engine:
    if precision not in get_args(Precision):
        raise UserError(
            f"To measure a model, the precision must be auto, float32 or bfloat16, not {precision}."
        )
    return read_engine(stored, "float32" if precision == "auto" else precision, devices)
