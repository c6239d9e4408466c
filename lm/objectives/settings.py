"""A preset's settings, with those that follow from its objective."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.config.kinds import pretrained_kind
from lm.config.model import ModelConfig
from lm.config.presets import read_config
from lm.config.schema import DEFAULT_OBJECTIVE, Config
from lm.config.toml import dotted
from lm.objectives import objective_of
from lm.objectives.base import Objective


def load_config(preset: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    config = read_config(preset, overrides)
    objective = objective_of(config)
    if config.train.init:  # That model brings its own shape.
        return config
    return config.changed(objective.new_model(dotted(overrides or {})))


def objective_after(config: Config, start: ModelConfig) -> Objective:
    """For --init. Unless the settings name another, a model goes on under its own objective."""
    if config.train.objective == DEFAULT_OBJECTIVE:
        config = config.changed({"train.objective": pretrained_kind(start).objective})
    return objective_of(config)
