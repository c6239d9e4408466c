"""Which objective a command implies, and the settings that follow from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.config.kinds import pretrained_kind
from lm.config.model import ModelConfig
from lm.config.presets import DIAL, read_config
from lm.config.schema import Config
from lm.config.toml import dotted
from lm.config.training import DEFAULT_OBJECTIVE
from lm.objectives import OBJECTIVES, objective_of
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


def is_pretraining(config: Config) -> bool:
    """Whether a new model learns to continue text."""
    return config.train.objective == DEFAULT_OBJECTIVE and config.train.init is None


def pretrains_on_documents(config: Config) -> bool:
    """And not on prompts with their answers."""
    return is_pretraining(config) and not objective_of(config).example_format.is_packed


def default_preset(asked: Mapping[str, Any]) -> str:
    """For a command that names none: the one for the objective that its settings imply."""
    if asked.get("data.label"):
        return "classify"
    if not asked.get("train.init"):
        has_a_size = any(key.startswith("dial.") and key != "dial.fastest" for key in asked)
        return DIAL if has_a_size else "tiny"
    if own := OBJECTIVES[asked.get("train.objective", DEFAULT_OBJECTIVE)].tuning_preset:
        return own
    names_examples = any(asked.get(f"data.{key}") for key in ("prompt", "pairs", "answers_only"))
    return "instruct" if names_examples else "finetune"
