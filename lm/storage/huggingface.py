"""Importing GPT-2-family models from Hugging Face's format, without torch."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from lm.config import ModelConfig, explain
from lm.errors import UserError
from lm.files import read_json
from lm.model.parameters import parameter_shapes

Weights = dict[str, Float[np.ndarray, "..."]]

# Settings that change what GPT-2 computes, with the values that our decoder implements.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "quantization_config": (None,),
}
_BLOCK_PARTS = {
    "ln_1": ["attention_norm"],
    "attn.c_attn": ["attention.query", "attention.key", "attention.value"],
    "attn.c_proj": ["attention.output"],
    "ln_2": ["feed_forward_norm"],
    "mlp.c_fc": ["feed_forward.up"],
    "mlp.c_proj": ["feed_forward.down"],
}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    theirs = read_json(path)
    kind = theirs.get("model_type") if isinstance(theirs, dict) else None
    if kind != "gpt2":
        raise UserError(f"{path} has model_type {kind!r}; lm imports only 'gpt2' models.")
    for key, supported in _SUPPORTED.items():
        if theirs.get(key, supported[0]) not in supported:
            raise UserError(f"{path} sets {key} to {theirs[key]!r}, which lm does not implement.")
    try:
        return ModelConfig(
            layers=theirs.get("n_layer", 12),
            width=theirs.get("n_embd", 768),
            heads=theirs.get("n_head", 12),
            hidden=theirs.get("n_inner"),
            context=theirs.get("n_positions", 1024),
            vocab_size=theirs.get("vocab_size", 50257),
            norm_eps=theirs.get("layer_norm_epsilon", 1e-5),
            tied_head=theirs.get("tie_word_embeddings", True),
        )
    except ValidationError as error:
        raise UserError(f"{path} describes no model that lm can build: {explain(error)}.") from None


def read_weights(folder: Path, config: ModelConfig) -> Weights:
    """Float32 parameters under our names, each checked against the shape that `config` implies."""
    names = _our_names(config)
    weights: Weights = {}
    for name, tensor in _tensors(folder):
        ours = names.get(name.removeprefix("transformer."))
        if ours is None:
            raise UserError(f"{folder} has the tensor {name}, which its config does not explain.")
        if ours:
            parts = np.array_split(tensor, len(ours), axis=-1)
            weights.update(zip(ours, (np.ascontiguousarray(p, "f4") for p in parts), strict=True))
    for name, shape in parameter_shapes(config).items():
        found = weights[name].shape if name in weights else "missing"
        if found != shape:
            raise UserError(f"In {folder}, {name} is {found}; its config needs {shape}.")
    return weights


def _our_names(config: ModelConfig) -> dict[str, list[str]]:
    """For each of their tensors, the parameters that it holds side by side."""
    names = {
        "wte.weight": ["tokens.embedding"],
        "wpe.weight": ["positions.embedding"],
        "ln_f.weight": ["final_norm.scale"],
        "ln_f.bias": ["final_norm.bias"],
        "lm_head.weight": [] if config.tied_head else ["head.embedding"],
    }
    for n in range(config.layers):
        names[f"h.{n}.attn.bias"] = names[f"h.{n}.attn.masked_bias"] = []  # stored masks
        for theirs, parts in _BLOCK_PARTS.items():
            weight = "scale" if theirs.startswith("ln") else "kernel"
            names[f"h.{n}.{theirs}.weight"] = [f"blocks.{n}.{part}.{weight}" for part in parts]
            names[f"h.{n}.{theirs}.bias"] = [f"blocks.{n}.{part}.bias" for part in parts]
    return names


def _tensors(folder: Path) -> Iterator[tuple[str, Float[np.ndarray, "..."]]]:
    index = folder / "model.safetensors.index.json"
    files = (
        set(read_json(index)["weight_map"].values()) if index.exists() else {"model.safetensors"}
    )
    for path in sorted(folder / name for name in files):
        if not path.exists():
            raise UserError(f"{path} is missing. lm reads safetensors only, and never unpickles.")
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    yield name, file.get_tensor(name)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Download it again.") from None
