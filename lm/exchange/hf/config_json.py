"""Hugging Face's config.json as our settings.

What would change a logit and our decoder lacks is refused. `spare_keys.py` judges the other keys.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lm.config.model import ROPE_SETTINGS, ModelConfig
from lm.errors import UserError, explain
from lm.exchange.hf import bidirectional, marian
from lm.exchange.hf.architecture import Architecture
from lm.exchange.hf.common_keys import read_labels
from lm.exchange.hf.families import (
    BY_TYPE,
    GPT2,
    LLAMA,
    MARIAN,
    MISTRAL,
    QWEN2,
    QWEN3,
)
from lm.files import read_json
from lm.model.positions import yarn_attention_factor

_LACKING = ("quantization_config", "per_layer_config", "pruned_heads", "kv_sharing_modes")
_ROPE_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "mscale_all_dim",
    "mscale",
}
_ROPE_NAMES = {"rope_original_context": "original_max_position_embeddings"}
# GPT-2's config can ask for these settings of ours too: their key and value, and our setting.
_GPT2_VARIANTS = [
    ("activation_function", "relu", {"activation": "relu"}),
    ("scale_attn_weights", False, {"similarity": "dot"}),
]


def read_config(folder: Path) -> ModelConfig:
    return read_config_and_rest(folder)[0]


def read_config_and_rest(folder: Path) -> tuple[ModelConfig, dict[str, Any]]:
    """With the keys that no setting of ours stands for."""
    path = folder / "config.json"
    theirs = read_json(path)
    kind = theirs.get("model_type") if isinstance(theirs, dict) else None
    if str(kind) not in BY_TYPE:
        raise UserError(f"{path} has model_type {kind!r}; lm imports {', '.join(BY_TYPE)}.")
    architecture = BY_TYPE[str(kind)]
    try:
        config = ModelConfig(**_take_settings(theirs, architecture, path))
    except ValidationError as error:
        raise UserError(f"{path} describes no model that lm can build: {explain(error)}.") from None

    for key, implemented in {**architecture.only, "is_causal": (config.is_causal,)}.items():
        if key in theirs and theirs[key] not in implemented:
            raise _lacking(path, key, theirs[key])
    for key in _LACKING:
        if theirs.get(key):
            raise _lacking(path, key, theirs[key])
    _check_window(theirs, architecture, config, path)
    return config, theirs


def rope_scaling_record(config: ModelConfig) -> dict[str, Any]:
    """The value of `rope_scaling`, which Transformers reads in versions 4 and 5."""
    values = {_their_name(key): getattr(config, key) for key in ROPE_SETTINGS[config.rope_scaling]}
    return {"rope_type": config.rope_scaling} | {k: v for k, v in values.items() if v is not None}


def _lacking(path: Path, key: str, value: object, what: str = "") -> UserError:
    return UserError(
        f"{path} sets {key} to {json.dumps(value):.200}{what}, which lm does not implement."
    )


def _their_name(rope_key: str) -> str:
    return _ROPE_NAMES.get(rope_key, rope_key.removeprefix("rope_"))


def _take_settings(
    theirs: dict[str, Any], architecture: Architecture, path: Path
) -> dict[str, Any]:
    """It removes from `theirs` each key that it reads."""
    ours = {key: theirs.pop(name, default) for key, (name, default) in architecture.sizes.items()}
    ours |= {**architecture.layout, **architecture.biases}
    if architecture is MARIAN:
        return ours | marian.take_settings(theirs, ours, path)
    if family := ours.get("family"):
        return ours | bidirectional.take_settings(theirs, family, path)
    if theirs.get("lm_classifier"):
        ours["labels"] = read_labels(theirs, path)
    if architecture is GPT2:
        for key in ("width", "context", "heads", "layers"):  # Llama's names for these come first.
            ours[key] = theirs.pop(LLAMA.sizes[key][0], ours[key])
        for name, value, setting in _GPT2_VARIANTS:
            if theirs.get(name) == value:
                ours |= setting
                del theirs[name]
        return ours
    ours["bias"] = ours["bias"] or False
    if (mlp_bias := ours.pop("mlp_bias", None) or False) != ours["bias"]:
        ours["mlp_bias"] = mlp_bias
    return ours | _take_rope(theirs, ours["context"], path)


def _take_rope(theirs: dict[str, Any], context: object, path: Path) -> dict[str, Any]:
    """`rope_scaling` is the older spelling of `rope_parameters`, and wins if both are there."""
    spellings = {key: theirs.pop(key, None) for key in ("rope_parameters", "rope_scaling")}
    key = "rope_scaling" if spellings["rope_scaling"] else "rope_parameters"
    rope = spellings[key] or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise _lacking(path, key, rope)
    ours = {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
    share = rope.get("partial_rotary_factor", theirs.pop("partial_rotary_factor", None))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if share not in (None, 1):
        if kind != "default":
            raise _lacking(path, "partial_rotary_factor", share)
        theirs["partial_rotary_factor"] = share  # Unscaled, these classes pass it over.
    known = _ROPE_KEYS | {_their_name(name) for names in ROPE_SETTINGS.values() for name in names}
    theirs |= {f"{key}.{name}": value for name, value in rope.items() if name not in known}
    if kind == "dynamic":  # It begins only beyond the context, where other programs may go.
        theirs[key] = rope
    if kind in ("default", "dynamic"):
        return ours
    if kind not in ("linear", "llama3", "yarn"):
        raise _lacking(path, key, rope)

    original = _their_name("rope_original_context")
    given = {name: value for name, value in rope.items() if value is not None}
    given[original] = theirs.get(original, given.get(original, context))
    if kind == "yarn":
        try:
            given = _with_yarn_defaults(given, context / given[original])
        except (TypeError, ArithmeticError):
            raise UserError(f"In {path}, {key} is {json.dumps(rope):.200}: bad numbers.") from None
    for name in ("factor", *(("low_freq_factor", "high_freq_factor") if kind == "llama3" else ())):
        if name not in given:
            raise UserError(f"In {path}, {key} has no {name}, which {kind} scaling needs.")
    names = {setting: _their_name(setting) for setting in ROPE_SETTINGS[kind]}
    return ours | {"rope_scaling": kind} | {k: given[n] for k, n in names.items() if n in given}


def _with_yarn_defaults(given: dict[str, Any], stretch: float) -> dict[str, Any]:
    given = {"factor": stretch} | given
    slopes = [given.get("mscale"), given.get("mscale_all_dim")]  # DeepSeek's way to give it
    if all(slopes):
        above, below = (yarn_attention_factor(given["factor"], slope or 0) for slope in slopes)
        given.setdefault("attention_factor", above / below)
    return given


def _check_window(
    theirs: dict[str, Any], architecture: Architecture, config: ModelConfig, path: Path
) -> None:
    """A window that no layer uses, or that spans the whole context, hides no token."""
    is_qwen = architecture in (QWEN2, QWEN3)
    window = theirs.get("sliding_window", 4096 if is_qwen or architecture is MISTRAL else None)
    kinds = theirs.get("layer_types")
    if is_qwen and not theirs.get("use_sliding_window"):
        window = None
    if is_qwen and not kinds and _covers(theirs.get("max_window_layers", 28), config.layers):
        window = None
    if kinds:
        known = ["full_attention", *(["sliding_attention"] if window else [])]
        if not isinstance(kinds, list) or any(kind not in known for kind in kinds):
            raise _lacking(path, "layer_types", kinds)
        if "sliding_attention" not in kinds and architecture is not MISTRAL:
            return
    chunk = theirs.get("attention_chunk_size")
    for key, size in (("sliding_window", window), ("attention_chunk_size", chunk)):
        if size and not _covers(size, config.context):
            switch = ", with use_sliding_window" if is_qwen and key == "sliding_window" else ""
            what = f"{switch}: attention to only a part of its {config.context:,} tokens of context"
            raise _lacking(path, key, size, what)


def _covers(value: object, needed: int) -> bool:
    return isinstance(value, int) and value >= needed
