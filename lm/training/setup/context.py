"""The context of a model that --init names: shorter, or with rotary positions, longer."""

from collections.abc import Collection
from typing import Any

from lm.config.model import ROPE_KEYS, ROPE_SETTINGS, ModelConfig
from lm.config.schema import Config
from lm.errors import UserError
from lm.objectives import objective_of


def context_settings(config: Config, start: ModelConfig, asked: Collection[str]) -> dict[str, Any]:
    """Those that replace the starting model's. `asked` has the keys that the user set."""
    ours, init = config.flat(), config.train.init
    given = {key: ours[key] for key in ("model.context", *ROPE_KEYS) if key in asked}
    if all(value == getattr(start, key.removeprefix("model.")) for key, value in given.items()):
        return {}  # as when a run is resumed
    if not start.can_lengthen_context:
        _check_only_shortens(given, start, init)
        return given
    if "model.rope_scaling" not in given:
        return given
    return _scaling(config.model, start, given, init) | given


def with_rows_to_suit(
    config: Config, start: ModelConfig, asked: Collection[str], length: int | None
) -> Config:
    """For a new run: only long sequences teach a long context, and they need one.

    `length` is `train.sequence_length` as it was before the model's context cut it.
    """
    if "train.sequence_length" in asked:
        is_fixed = "model.context" in asked or "model.rope_scaling" in asked
        if length and length > start.context and start.can_lengthen_context and not is_fixed:
            return config.changed({"model.context": length, "train.sequence_length": length})
    elif config.model.context > start.context:
        return objective_of(config).example_format.for_longer_context(config)
    return config


def _check_only_shortens(given: dict[str, Any], start: ModelConfig, init: str | None) -> None:
    has = f"{init} has model.positions={start.positions}"
    for key in given.keys() & ROPE_KEYS:
        if given[key] != getattr(start, key.removeprefix("model.")):
            raise UserError(f"{key} is for rotary positions, and {has}. Leave it out.")
    if (context := given.get("model.context", 0)) > start.context:
        raise UserError(
            f"model.context is {context}, but --init can lengthen a context only under rotary "
            f"positions, and {has}, for {start.context:,} tokens. Leave it out, or choose another "
            "model."
        )


def _scaling(
    ours: ModelConfig, start: ModelConfig, given: dict[str, Any], init: str | None
) -> dict[str, Any]:
    """It replaces any scaling that the model has. The factor and the context imply each other."""
    kind = ours.rope_scaling
    scaling = set(ROPE_KEYS) - {"model.rope_theta"}
    settings = {key: value for key, value in Config().flat().items() if key in scaling}
    if kind == "none":
        return settings
    unscaled = start.rope_original_context or round(start.context / start.rope_factor)
    original = given.get("model.rope_original_context") or unscaled
    if "rope_original_context" in ROPE_SETTINGS[kind]:
        settings["model.rope_original_context"] = original
    if "model.rope_factor" in given:
        return settings | {"model.context": round(original * ours.rope_factor)}
    context = given.get("model.context", start.context)
    if context <= original:
        raise UserError(
            f"model.rope_scaling={kind} serves a longer context than the {original:,} tokens that "
            f"{init} was trained with. Give a longer model.context too."
        )
    return settings | {"model.rope_factor": context / original}
