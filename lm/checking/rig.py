"""What the checks run on: the devices, any changed settings, and a small model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lm.config.base import SamplingPrecision
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.model.parameters import draw_parameters, role_of
from lm.model.roles import Values
from lm.objectives.settings import load_config
from lm.planning.layout import Layout, choose_layout
from lm.runtime.devices import Device, memory_bytes
from lm.training.parallel.base import ParallelStep

GPT2_IDS = 50_257
ROWS = 2  # in a micro-batch
# `fast-124m`, cut down to compile in seconds. Its sizes still suit the fused kernels.
SMALL_MODEL = {
    "model.layers": 2,
    "model.width": 256,
    "model.heads": 2,
    "model.hidden": 512,
    "model.context": 256,
    "model.vocab_size": 257,
    "train.batch_size": ROWS,
}
PLAIN = {"train.precision": "float32", "train.attention": "plain"}
PLAIN |= {"train.scan": "false", "train.remat": "false", "parallel.mode": "pmap"}


@dataclass(frozen=True)
class Rig:
    devices: Sequence[Device]
    settings: Mapping[str, Any] = field(default_factory=dict)  # They overrule each check's own.
    sampling_precision: SamplingPrecision | None = None  # So does this.
    # Several checks run the same step, which is compiled once.
    steps: dict[tuple[str, int], ParallelStep] = field(default_factory=dict)

    def config(self, own: Mapping[str, Any] = {}) -> Config:
        """The small model's, with a check's own changes."""
        return load_config("fast-124m", {**SMALL_MODEL, **own, **self.settings})

    def layout(self, config: Config, devices: int = 1) -> Layout:
        """The one that training would choose on the first few devices."""
        chosen = self.devices[:devices]
        return choose_layout(config, chosen, memory_bytes(chosen))


def random_weights(model: ModelConfig) -> dict[str, Values]:
    """Every layer adds about as much as it reads. The initial zeros would hide its faults."""
    random = np.random.default_rng(0)
    weights = {}
    for name, initial in draw_parameters(model, seed=1):
        noise = random.standard_normal(initial.shape, np.float32)
        if initial.ndim == 1:
            weights[name] = initial + noise / 4
        else:
            terms = initial.shape[-2 if role_of(model, name).is_matrix else -1]
            weights[name] = noise * terms**-0.5
    return weights
