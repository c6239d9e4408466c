"""Rotary positions in config.json, in both directions."""

import json

from lm.config.model import ROPE_SETTINGS, ModelConfig
from lm.errors import UserError
from lm.exchange.hf.keys import ConfigJson, Keys, Settings
from lm.model.positions import yarn_attention_factor

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# Our settings for the kinds of scaling, and their keys.
_SCALING_KEYS = {
    "rope_factor": "factor",
    "rope_original_context": _ORIGINAL_CONTEXT,
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_beta_slow": "beta_slow",
    "rope_beta_fast": "beta_fast",
    "rope_truncate": "truncate",
    "rope_attention_factor": "attention_factor",
}
_PLAIN_KEYS = {"rope_theta": "rope_theta", "rotary_fraction": "partial_rotary_factor"}
_KNOWN_KEYS = {"rope_type", "type", "mscale", "mscale_all_dim"}
_KNOWN_KEYS |= {*_PLAIN_KEYS.values(), *_SCALING_KEYS.values()}
# The kinds of scaling that lm has, and the keys without a default in each.
_NEEDED_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}
SCALING_SETTINGS = frozenset({"rope_scaling", *_SCALING_KEYS})


def take_rope(theirs: ConfigJson, context: object) -> Settings:
    """`rope_scaling` is the older spelling of `rope_parameters`, and wins if both are there."""
    newer = theirs.take("rope_parameters")
    older = theirs.take("rope_scaling")
    key = "rope_scaling" if older else "rope_parameters"
    rope = older or newer or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise theirs.lacking(key, rope)
    for name, value in rope.items():
        if name not in _KNOWN_KEYS:
            theirs.keys[f"{key}.{name}"] = value

    ours = {setting: rope[name] for setting, name in _PLAIN_KEYS.items() if name in rope}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling == "dynamic":  # It begins only beyond the context, where other programs may go.
        theirs.keys[key] = rope
    if scaling in ("default", "dynamic"):
        return ours
    if str(scaling) not in _NEEDED_KEYS:
        raise theirs.lacking(key, rope)
    return ours | _scaling_settings(theirs, key, rope, str(scaling), context)


def _scaling_settings(
    theirs: ConfigJson, key: str, rope: Keys, scaling: str, context: object
) -> Settings:
    given = {name: value for name, value in rope.items() if value is not None}
    given[_ORIGINAL_CONTEXT] = theirs.get(_ORIGINAL_CONTEXT, given.get(_ORIGINAL_CONTEXT, context))
    if scaling == "yarn":
        try:
            given = _with_yarn_defaults(given, context / given[_ORIGINAL_CONTEXT])
        except (TypeError, ArithmeticError):
            raise UserError(
                f"In {theirs.path}, {key} is {json.dumps(rope):.200}: bad numbers."
            ) from None
    for name in _NEEDED_KEYS[scaling]:
        if name not in given:
            raise UserError(
                f"In {theirs.path}, {key} has no {name}, which {scaling} scaling needs."
            )
    ours: Settings = {"rope_scaling": scaling}
    for setting in ROPE_SETTINGS[scaling]:
        if _SCALING_KEYS[setting] in given:
            ours[setting] = given[_SCALING_KEYS[setting]]
    return ours


def _with_yarn_defaults(given: Keys, stretch: float) -> Keys:
    given = {"factor": stretch} | given
    if given.get("mscale") and given.get("mscale_all_dim"):  # DeepSeek gives the factor this way.
        above = yarn_attention_factor(given["factor"], given["mscale"])
        below = yarn_attention_factor(given["factor"], given["mscale_all_dim"])
        given.setdefault("attention_factor", above / below)
    return given


def scaling_keys(config: ModelConfig) -> Keys:
    """They go under `rope_scaling`, which Transformers reads in versions 4 and 5."""
    if config.rope_scaling == "none":
        return {}
    rope: Keys = {"rope_type": config.rope_scaling}
    for setting in ROPE_SETTINGS[config.rope_scaling]:
        if getattr(config, setting) is not None:
            rope[_SCALING_KEYS[setting]] = getattr(config, setting)
    return {"rope_scaling": rope}
