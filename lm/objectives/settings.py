"""A preset's settings, with those that follow from its objective."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.config.presets import read_config
from lm.config.schema import Config
from lm.config.toml import dotted
from lm.objectives import objective_of


def load_config(preset: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    config = read_config(preset, overrides)
    objective = objective_of(config)
    if config.train.init:  # That model brings its own shape.
        return config
    return config.changed(objective.new_model(dotted(overrides or {})))
