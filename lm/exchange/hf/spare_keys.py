"""The keys of config.json that no setting of ours stands for. Each is harmless, or is refused.

Transformers' own class reads only keys that are known here or in `huggingface_config.py`. Any other
is a note, unless it names code, other files, or a part of the computation: the code that trained
the model may have read that.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.exchange.hf.families import BY_TYPE, LLAMA, MARIAN, XLNET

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
# Transformers takes these for its usual keys, whose settings of ours they must then equal.
_SECOND_NAMES = {"hidden_size": "width", "num_attention_heads": "heads"}
_ALIASES = {
    MARIAN.model_type: _SECOND_NAMES | {"num_hidden_layers": "encoder_layers"},
    XLNET.model_type: _SECOND_NAMES | {"num_hidden_layers": "layers", "n_token": "vocab_size"},
}
# An export writes its own, since they describe the files, or its ids and layout may differ.
_NOT_PASSED_ON = re.compile(
    r"_.*|model_type|(torch_)?dtype|transformers(_version|\.js_config)|(bos|eos|pad)_token_id"
    r"|decoder_vocab_size|rope_(scaling|parameters)\..*"
    r"|(use_)?sliding_window|max_window_layers"  # Idle in a Qwen2, they would not be in a Llama.
)


def check_spare_keys(keys: Mapping[str, Any], config: ModelConfig, path: Path) -> None:
    architecture = BY_TYPE[keys["model_type"]]
    aliases = _ALIASES.get(architecture.model_type, {})
    judged = set(architecture.only)
    if config.positions == "rotary":
        judged |= {"rope_scaling", "rope_parameters"}  # Only dynamic scaling is left here.
    for key, value in keys.items():
        setting = f"{path} sets {key:.60} to {json.dumps(value):.200}"
        if key in aliases:
            if value != getattr(config, aliases[key]):
                raise UserError(f"{setting}, against {architecture.sizes[aliases[key]][0]}.")
        elif key in judged or _is_off(key, value) or _HARMLESS.fullmatch(key):
            continue
        elif key in _OTHER_CODE_OR_FILES or _COMPUTATION.search(key.lower()):
            what = _OTHER_CODE_OR_FILES.get(key, "something that lm does not implement")
            raise UserError(
                f"{setting}, and so asks for {what}. If the model is a stock "
                f"{architecture.class_name} all the same, remove the key from a copy of its folder."
            )


def passed_on(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Those that an export keeps, for the programs that read them."""
    biases = {LLAMA.sizes[setting][0] for setting in ("bias", "mlp_bias")}
    return {k: v for k, v in keys.items() if not _NOT_PASSED_ON.fullmatch(k) and k not in biases}


def _is_off(key: str, value: object) -> bool:
    is_factor = key.endswith(("factor", "scale", "scaling", "multiplier", "pct"))
    return not value or (is_factor and value == 1 and value is not True)
