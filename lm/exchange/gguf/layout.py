"""A decoder as one of llama.cpp's architectures: its settings, and its tensors' names and order."""

import math
from collections.abc import Iterator

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from jaxtyping import Float

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.exchange.hf.export import exportable_as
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


def architecture_name(config: ModelConfig) -> str:
    """llama.cpp's name for this layout. One that it cannot run is refused."""
    if config.encoder_layers:
        raise UserError("llama.cpp runs no Marian model. Export an encoder-decoder to a folder.")
    if config.labels or not config.is_causal:
        raise UserError("lm writes GGUF only for models that continue text. Export to a folder.")
    name = exportable_as(config).model_type
    has_own_head_size = config.heads * config.head_width != config.width
    if name == "qwen2" and (has_own_head_size or _needs_frequency_table(config)):
        return "llama"  # which can have Qwen2's biases too
    if name == "qwen3" and (config.bias or config.has_qkv_bias):
        raise UserError(
            "llama.cpp has no layout with both model.qk_norm and biases. "
            "Export to a folder instead."
        )
    if name == "qwen3" and _needs_frequency_table(config):
        raise UserError(
            f"llama.cpp cannot run this model.rope_scaling={config.rope_scaling} with "
            "model.qk_norm, only linear, and yarn with the default betas and truncation. "
            "Export to a folder instead."
        )
    return name


def _needs_frequency_table(config: ModelConfig) -> bool:
    """llama.cpp computes linear scaling and the usual YaRN. Only its Llama reads any other."""
    ramp = (config.rope_beta_slow, config.rope_beta_fast, config.rope_truncate)
    is_usual_yarn = ramp == (1, 32, True) and config.rope_factor >= 1
    return config.rope_scaling == "llama3" or (config.rope_scaling == "yarn" and not is_usual_yarn)


def add_settings(writer: GGUFWriter, config: ModelConfig, hidden: int) -> None:
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    if writer.arch == "gpt2":
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope_theta)

    _, attention_factor = rotary_frequencies(config)
    if config.rope_scaling != "none" and not _needs_frequency_table(config):
        writer.add_rope_scaling_type(RopeScalingType(config.rope_scaling))
        writer.add_rope_scaling_factor(config.rope_factor)
        if config.rope_original_context:  # YaRN, to which llama.cpp gives the paper's own factor
            writer.add_rope_scaling_orig_ctx_len(config.rope_original_context)
            attention_factor /= yarn_attention_factor(config.rope_factor)
    if not math.isclose(attention_factor, 1):
        writer.add_rope_scaling_attn_factors(attention_factor)


def tensors(
    architecture: str, config: ModelConfig, parameters: Arrays, vocab_size: int, hidden: int
) -> Iterator[tuple[str, Tensor]]:
    """Under llama.cpp's names, with matrices as [out, in], and `hidden` units in each MLP."""
    for theirs, ours in _TABLES.items():
        if f"{ours}.embedding" in parameters:  # With no head, llama.cpp ties it.
            # llama.cpp would sample padding ids, so they go.
            yield f"{theirs}.weight", parameters[f"{ours}.embedding"][:vocab_size]
    if architecture == "gpt2":
        yield "position_embd.weight", parameters["positions.embedding"]
    if _needs_frequency_table(config):  # It holds what each pair's frequency is divided by.
        plain, _ = rotary_frequencies(config.model_copy(update={"rope_scaling": "none"}))
        yield "rope_freqs.weight", plain / rotary_frequencies(config)[0]

    has_biases = architecture == "gpt2"
    yield from _module(parameters, "output_norm", "final_norm", has_biases).items()
    for n in range(config.layers):
        block: dict[str, Tensor] = {}
        for theirs, ours in (_NORMS | _PROJECTIONS).items():
            block |= _module(parameters, theirs, f"blocks.{n}.{ours}", has_biases)
        for kind in ("weight", "bias") if architecture == "gpt2" else ():
            block[f"attn_qkv.{kind}"] = np.concatenate([block.pop(f"{x}.{kind}") for x in _QKV])
        for name, tensor in block.items():
            if architecture == "llama" and name.startswith(("attn_q.", "attn_k.")):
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
    bias = parameters.get(f"{ours}.bias", np.zeros(weight.shape[-1]) if needs_bias else None)
    return {f"{theirs}.weight": weight.T} | ({} if bias is None else {f"{theirs}.bias": bias})


def _interleave_pairs(x: Float[np.ndarray, "out *in"], head_size: int) -> Tensor:
    """llama.cpp's Llama rotates the pairs (2i, 2i + 1), and we rotate (i, i + head_size / 2)."""
    return x.reshape(-1, 2, head_size // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)


def _pad(x: Tensor, axis: int, size: int) -> Tensor:
    """A hidden unit whose weights are all zero adds nothing."""
    if x.shape[axis] == size:
        return x
    return np.pad(x, [(0, size - x.shape[axis] if n == axis else 0) for n in range(x.ndim)])
