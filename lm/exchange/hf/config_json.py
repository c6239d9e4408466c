"""Reading config.json. The model's family takes its keys, and each other is harmless or refused.

Transformers' own classes read only the keys that are known here or to the family. Any other is a
note, unless it names code, other files, or a part of the computation: the code that trained the
model may have read that.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lm.config.model import ModelConfig
from lm.errors import UserError, explain
from lm.exchange.hf.families import BY_TYPE
from lm.exchange.hf.families.base import HfFamily
from lm.exchange.hf.keys import ConfigJson, Keys
from lm.files import read_json

_LACKING = ("quantization_config", "per_layer_config", "pruned_heads", "kv_sharing_modes")
_OTHER_CODE_OR_FILES = {
    "auto_map": "its own code, which lm never runs",
    "transformers_weights": "other weights than model.safetensors",
    "configuration_files": "other settings than these",
}
# The words by which a key is known to describe what a model computes.
_COMPUTATION = re.compile(
    r"rope|rotary|alibi|position|logit|softcap|scal(e|ing)|multiplier|temperature_|clip|clamp|norm"
    r"|attention|attn|qk|window|bias|residual|activation|(^|_)(act|mup|moe|pos|emb)(_|$)|expert"
    r"|embedding|layer|head_|parallel_block|quantiz|compression|fusion"
)
_HARMLESS = re.compile(
    "|".join(
        [
            r".*(dropout|pdrop|layerdrop).*",  # for training
            r"_.*|output_.*|.*attn_implementation.*|experts_implementation",  # how it is called
            r"(summary|pooler|sbert)_.*",  # for other tasks' heads
            r"renormalize_logits|sequence_bias|guidance_scale|dola_layers",  # for generation
            r"(attention|mlp)_bias|embedding_size",  # The tensors decide.
            # `read_config` has judged these.
            r"(use_)?sliding_window|max_window_layers|layer_types|attention_chunk_size",
            r"rope_scaling\.finetuned|original_max_position_embeddings|add_cross_attention",
            # Marian's converter writes these, which describe every such model.
            r"static_position_embeddings|extra_pos_embeddings",
        ]
    )
)
# An export writes its own, since they describe the files, or its ids and layout may differ.
_NOT_PASSED_ON = re.compile(
    r"_.*|model_type|(torch_)?dtype|transformers(_version|\.js_config)|(bos|eos|pad)_token_id"
    r"|decoder_vocab_size|rope_(scaling|parameters)\..*|(attention|mlp)_bias"
    r"|(use_)?sliding_window|max_window_layers"  # Idle in a Qwen2, they would not be in a Llama.
)


def read_family(folder: Path) -> HfFamily:
    path = folder / "config.json"
    return _family_named_in(read_json(path), path)


def read_config(folder: Path) -> ModelConfig:
    return read_config_and_rest(folder)[0]


def read_config_and_rest(folder: Path) -> tuple[ModelConfig, Keys]:
    """With the keys that no setting of ours stands for. What would change a logit is refused."""
    path = folder / "config.json"
    theirs = ConfigJson(path, read_json(path))
    family = _family_named_in(theirs.keys, path)
    try:
        config = ModelConfig(**family.take_settings(theirs))
    except ValidationError as error:
        raise UserError(f"{path} describes no model that lm can build: {explain(error)}.") from None

    for key, implemented in {**family.only, "is_causal": (config.is_causal,)}.items():
        if key in theirs.keys and theirs.get(key) not in implemented:
            raise theirs.lacking(key, theirs.get(key))
    for key in _LACKING:
        if theirs.get(key):
            raise theirs.lacking(key, theirs.get(key))
    family.check_window(theirs, config)
    return config, theirs.keys


def _family_named_in(keys: object, path: Path) -> HfFamily:
    named = keys.get("model_type") if isinstance(keys, dict) else None
    if str(named) not in BY_TYPE:
        raise UserError(
            f"{path} has model_type {named!r}; lm imports {', '.join(sorted(BY_TYPE))}."
        )
    return BY_TYPE[str(named)]


def check_spare_keys(keys: Mapping[str, Any], config: ModelConfig, path: Path) -> None:
    family = BY_TYPE[keys["model_type"]]
    judged = set(family.only)
    if config.positions == "rotary":
        judged |= {"rope_scaling", "rope_parameters"}  # Only dynamic scaling is left here.
    for key, value in keys.items():
        given = f"{path} sets {key:.60} to {json.dumps(value):.200}"
        if setting := family.second_names.get(key):
            if value != getattr(config, setting):
                usual_key, _ = family.sizes[setting]
                raise UserError(f"{given}, against {usual_key}.")
        elif key in judged or _is_off(key, value) or _HARMLESS.fullmatch(key):
            continue
        elif key in _OTHER_CODE_OR_FILES or _COMPUTATION.search(key.lower()):
            what = _OTHER_CODE_OR_FILES.get(key, "something that lm does not implement")
            raise UserError(
                f"{given}, and so asks for {what}. If the model is a stock "
                f"{family.class_name} all the same, remove the key from a copy of its folder."
            )


def passed_on(keys: Mapping[str, Any]) -> Keys:
    """The spare keys that an export keeps, for the programs that read them."""
    return {key: value for key, value in keys.items() if not _NOT_PASSED_ON.fullmatch(key)}


def _is_off(key: str, value: object) -> bool:
    is_factor = key.endswith(("factor", "scale", "scaling", "multiplier", "pct"))
    return not value or (is_factor and value == 1 and value is not True)
