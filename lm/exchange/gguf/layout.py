"""A decoder as one of llama.cpp's architectures: its settings, and its tensors' names and order."""

import math
from collections.abc import Iterator

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from jaxtyping import Float

from lm.config.kinds import kind_of
from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.exchange.gguf.architecture import GgufArchitecture, needs_frequency_table
from lm.exchange.hf.families import exportable_as, nearest_family
from lm.exchange.hf.rope import SCALING_SETTINGS
from lm.exchange.settings import listed, unmet_settings
from lm.model.positions import rotary_frequencies, yarn_attention_factor
from lm.runs.checkpoints import Arrays

Tensor = Float[np.ndarray, "*shape"]

_TABLES = {"token_embd": "tokens", "output": "head"}
_NORMS = {
    "attn_norm": "attention_norm",
    "attn_q_norm": "attention.query_norm",
    "attn_k_norm": "attention.key_norm",
    "ffn_norm": "feed_forward_norm",
}
_QKV = {"attn_q": "attention.query", "attn_k": "attention.key", "attn_v": "attention.value"}
_PROJECTIONS = {
    **_QKV,
    "attn_output": "attention.output",
    **{f"ffn_{name}": f"feed_forward.{name}" for name in ("gate", "up", "down")},
}


# The settings that this module writes for any architecture. A family may carry more than these.
_CARRIED = SCALING_SETTINGS | {
    *("layers", "width", "heads", "kv_heads", "head_size", "hidden", "context", "vocab_size"),
    *("norm_eps", "rope_theta", "rotary_fraction", "bias", "qkv_bias", "mlp_bias"),
    *("tied_head", "embedding_norm", "start_id"),
}


def architecture_for(config: ModelConfig) -> GgufArchitecture:
    """llama.cpp's counterpart of a model. One that it cannot run is refused."""
    if kind_of(config).use != "continue text":
        raise UserError("lm writes GGUF only for models that continue text. Export to a folder.")
    family = nearest_family(config)
    architecture = family.gguf_architecture(config)
    exportable_as(config)
    carried = {*_CARRIED, *architecture.switches}
    if unmet := unmet_settings(config, carried, {**family.fixed, **architecture.fixed}):
        raise UserError(
            f"llama.cpp's {architecture.name} has: {listed(unmet)}. Export to a folder instead."
        )
    if needs_frequency_table(config) and not architecture.reads_frequency_table:
        raise UserError(
            f"llama.cpp's {architecture.name} cannot run this model.rope_scaling="
            f"{config.rope_scaling}, only linear, and yarn with the default betas and truncation. "
            "Export to a folder instead."
        )
    return architecture


def add_settings(
    writer: GGUFWriter, architecture: GgufArchitecture, config: ModelConfig, hidden: int
) -> None:
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    if config.norm == "layer":
        writer.add_layer_norm_eps(config.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(config.norm_eps)
    for setting, key in architecture.switches.items():
        writer.add_bool(f"{architecture.name}.{key}", getattr(config, setting))
    if config.positions == "rotary":
        _add_rotary_settings(writer, config)


def _add_rotary_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    frequencies, attention_factor = rotary_frequencies(config)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_rope_dimension_count(2 * len(frequencies))
    writer.add_rope_freq_base(config.rope_theta)
    if config.rope_scaling != "none" and not needs_frequency_table(config):
        writer.add_rope_scaling_type(RopeScalingType(config.rope_scaling))
        writer.add_rope_scaling_factor(config.rope_factor)
        if config.rope_original_context:  # YaRN, to which llama.cpp gives the paper's own factor
            writer.add_rope_scaling_orig_ctx_len(config.rope_original_context)
            attention_factor /= yarn_attention_factor(config.rope_factor)
    if not math.isclose(attention_factor, 1):
        writer.add_rope_scaling_attn_factors(attention_factor)


def tensors(
    architecture: GgufArchitecture,
    config: ModelConfig,
    parameters: Arrays,
    vocab_size: int,
    hidden: int,
) -> Iterator[tuple[str, Tensor]]:
    """Under llama.cpp's names, with matrices as [out, in], and `hidden` units in each MLP."""
    for theirs, ours in _TABLES.items():
        if f"{ours}.embedding" in parameters:  # With no head, llama.cpp ties it.
            # llama.cpp would sample padding ids, so they go.
            yield f"{theirs}.weight", parameters[f"{ours}.embedding"][:vocab_size]
    if config.positions == "learned":
        yield "position_embd.weight", parameters["positions.embedding"]
    if needs_frequency_table(config):  # It holds what each pair's frequency is divided by.
        plain, _ = rotary_frequencies(config.model_copy(update={"rope_scaling": "none"}))
        scaled, _ = rotary_frequencies(config)
        yield "rope_freqs.weight", plain / scaled

    yield from _module(parameters, "output_norm", "final_norm", architecture.needs_biases).items()
    for n in range(config.layers):
        block: dict[str, Tensor] = {}
        for theirs, ours in (_NORMS | _PROJECTIONS).items():
            block |= _module(parameters, theirs, f"blocks.{n}.{ours}", architecture.needs_biases)
        if architecture.fuses_qkv:
            for role in ("weight", "bias"):
                parts = [block.pop(f"{module}.{role}") for module in _QKV]
                block[f"attn_qkv.{role}"] = np.concatenate(parts)
        for name, tensor in block.items():
            if architecture.interleaves_rotary_pairs and name.startswith(("attn_q.", "attn_k.")):
                tensor = _interleave_pairs(tensor, config.head_width)
            elif name.startswith(("ffn_gate.", "ffn_up.")):
                tensor = _pad(tensor, 0, hidden)
            elif name == "ffn_down.weight":
                tensor = _pad(tensor, 1, hidden)
            yield f"blk.{n}.{name}", tensor


def _module(parameters: Arrays, theirs: str, ours: str, needs_bias: bool) -> dict[str, Tensor]:
    """A norm's or a projection's tensors, or none if the model lacks it."""
    weight = parameters.get(f"{ours}.kernel", parameters.get(f"{ours}.scale"))
    if weight is None:
        return {}
    named = {f"{theirs}.weight": weight.T}
    if f"{ours}.bias" in parameters:
        named[f"{theirs}.bias"] = parameters[f"{ours}.bias"]
    elif needs_bias:
        named[f"{theirs}.bias"] = np.zeros(weight.shape[-1])
    return named


def _interleave_pairs(x: Float[np.ndarray, "out *in"], head_size: int) -> Tensor:
    """For an architecture that rotates the pairs (2i, 2i + 1). We rotate (i, i + head_size / 2)."""
    return x.reshape(-1, 2, head_size // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)


def _pad(x: Tensor, axis: int, size: int) -> Tensor:
    """A hidden unit whose weights are all zero adds nothing."""
    if x.shape[axis] == size:
        return x
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, size - x.shape[axis])
    return np.pad(x, padding)
