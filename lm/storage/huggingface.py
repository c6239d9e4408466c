"""Importing a model from Hugging Face's format, without torch."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from lm import hub
from lm.config import ModelConfig, explain
from lm.errors import UserError
from lm.files import read_json
from lm.model.parameters import parameter_shapes
from lm.storage.architectures import (
    ARCHITECTURES,
    GPT2,
    LLAMA,
    QWEN3,
    Architecture,
    architecture_of,
)

Weights = dict[str, Float[np.ndarray, "..."]]

# Keys that change what a model computes, in Transformers or in the code that trained it. Any other
# is a record, a generation default or a leftover, which Transformers' own classes never read.
_CHANGES_LOGITS = re.compile(
    r"architectures|auto_map|quantization_config|per_layer_config|pruned_heads|add_cross_attention"
    r"|attention_bias|attention_chunk_size|layer_types|(use_)?sliding_window|kv_sharing_modes"
    r"|rope_.*|partial_rotary_factor|.*logit_(cap|scale|softcapping)"
)
_CAUSAL = {"is_causal": (True,)}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    theirs = read_json(path)
    kind = theirs.get("model_type") if isinstance(theirs, dict) else None
    if str(kind) not in ARCHITECTURES:
        raise UserError(f"{path} has model_type {kind!r}; lm imports {', '.join(ARCHITECTURES)}.")
    architecture = ARCHITECTURES[str(kind)]
    theirs = _simplified(theirs, architecture)
    sizes = {ours: theirs.pop(key, default) for ours, (key, default) in architecture.sizes.items()}
    if architecture is LLAMA and bool(theirs.pop("mlp_bias", False)) != bool(sizes["bias"]):
        raise UserError(f"{path} sets attention_bias and mlp_bias apart; lm has both or neither.")
    for key, value in theirs.items():
        implemented = {**architecture.only, **_CAUSAL}.get(key)
        if value not in implemented if implemented else value and _CHANGES_LOGITS.fullmatch(key):
            raise UserError(
                f"{path} sets {key} to {json.dumps(value):.200}, which lm does not implement."
            )
    try:
        return ModelConfig(**sizes, **architecture.layout)
    except ValidationError as error:
        raise UserError(f"{path} describes no model that lm can build: {explain(error)}.") from None


def _simplified(theirs: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Removes the roundabout ways to ask for what we do anyway."""
    theirs = dict(theirs)
    if architecture is GPT2:  # Transformers takes Llama's names for these too, and prefers them.
        for ours in ("width", "context", "heads", "layers"):
            if (alias := LLAMA.sizes[ours][0]) in theirs:
                theirs[GPT2.sizes[ours][0]] = theirs.pop(alias)
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := theirs.get(key), dict):
            rest = {k: v for k, v in rope.items() if k != "rope_theta" and v != "default"}
            theirs |= {key: rest} | {k: v for k, v in rope.items() if k == "rope_theta"}
    if architecture is QWEN3 and not theirs.get("use_sliding_window"):
        theirs |= {"sliding_window": None, "max_window_layers": None}
    if theirs.get("layer_types") == ["full_attention"] * len(theirs.get("layer_types") or ()):
        theirs["layer_types"] = None
    bare = re.sub("LMHeadModel|ForCausalLM", "Model", architecture.class_name)
    if theirs.get("architectures") in ([architecture.class_name], [bare]):
        theirs["architectures"] = None
    if theirs.get("partial_rotary_factor") == 1:
        theirs["partial_rotary_factor"] = None
    return theirs


def read_weights(folder: Path, config: ModelConfig) -> Weights:
    """Float32 parameters under our names, each checked against the shape that `config` implies."""
    architecture, shapes = architecture_of(config), parameter_shapes(config)
    names = architecture.tensor_names(config)
    weights: Weights = {}
    for name, tensor in _tensors(folder):
        ours = names.get(name.removeprefix(architecture.prefix))
        if ours is None or not set(ours) <= {*shapes, "head.embedding"}:
            raise UserError(f"{folder} has the tensor {name}, which its config does not explain.")
        if ours:
            if tensor.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
                raise UserError(f"In {folder}, {name} is {tensor.dtype}; lm reads plain floats.")
            flip = architecture.transposed and ours[0].endswith(".kernel")
            parts = np.array_split(tensor.T if flip else tensor, len(ours), axis=-1)
            weights.update(zip(ours, (np.asarray(p, "f4") for p in parts), strict=True))
    head = weights.pop("head.embedding", None) if config.tied_head else None
    if head is not None and not np.array_equal(weights.setdefault("tokens.embedding", head), head):
        raise UserError(f"{folder} sets tie_word_embeddings, yet its lm_head is its own.")
    for name, shape in shapes.items():
        found = weights[name].shape if name in weights else "missing"
        if found != shape:
            raise UserError(f"In {folder}, {name} is {found}; its config needs {shape}.")
    return weights


def _tensors(folder: Path) -> Iterator[tuple[str, Float[np.ndarray, "..."]]]:
    whole = (folder / "model.safetensors").exists() or not (folder / hub.SHARD_INDEX).exists()
    for file_name in ["model.safetensors"] if whole else hub.shard_names(folder):
        if not (path := folder / file_name).exists():
            raise UserError(f"{path} is missing. lm reads safetensors only, and never unpickles.")
        try:
            with safe_open(path, framework="numpy") as file:  # which checks the header
                views = _float32_views(path)
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    yield name, views[name] if name in views else file.get_tensor(name)
        except (SafetensorError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged, or has an unknown type ({error}).") from None


def _float32_views(path: Path) -> Weights:
    """safetensors would copy each tensor, and the device then copies it again."""
    raw = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int(raw[:8].view("<u8")[0])
    return {
        name: raw[start:][slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for name, entry in json.loads(raw[8:start].tobytes()).items()
        if name != "__metadata__" and entry["dtype"] == "F32"
    }
