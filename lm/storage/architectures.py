"""Transformers' GPT-2, Llama and Qwen as settings of our decoder: their config keys and names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lm.config.model import ModelConfig


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    sizes: Mapping[str, tuple[str, Any]]  # our key: their key, and its default in Transformers
    layout: Mapping[str, Any]  # our settings that it always has
    biases: Mapping[str, bool]  # our settings for those that its config has no key for
    only: Mapping[str, tuple[Any, ...]]  # their other settings, with the values that we implement
    prefix: str  # of the names of all tensors but the head
    outer: Mapping[str, str]  # their module's name: ours
    blocks: str
    inner: Mapping[str, tuple[str, ...]]  # in a block; several of ours lie side by side in theirs
    buffers: tuple[str, ...]  # in a block; stored by old versions, and computed by us
    transposed: bool  # Kernels are [out, in].

    def tensor_names(self, config: ModelConfig) -> dict[str, list[str]]:
        """For each tensor that may be stored, without `prefix`, the parameters that it holds."""
        modules = {theirs: [ours] for theirs, ours in self.outer.items()}
        names: dict[str, list[str]] = {}
        for n in range(config.layers):
            names |= {f"{self.blocks}.{n}.{buffer}": [] for buffer in self.buffers}
            for theirs, parts in self.inner.items():
                modules[f"{self.blocks}.{n}.{theirs}"] = [f"blocks.{n}.{part}" for part in parts]
        for theirs, ours in modules.items():
            is_table = theirs in self.outer and not ours[0].endswith("norm")
            kind = "embedding" if is_table else "scale" if ours[0].endswith("norm") else "kernel"
            names[f"{theirs}.weight"] = [f"{part}.{kind}" for part in ours]
            names[f"{theirs}.bias"] = [f"{part}.bias" for part in ours]
        return names


_ALL_HAVE = {"similarity": "scaled_dot", "norm_position": "pre", "scale_embeddings": False}

GPT2 = Architecture(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    sizes={
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "hidden": ("n_inner", None),
        "context": ("n_positions", 1024),
        "vocab_size": ("vocab_size", 50257),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tied_head": ("tie_word_embeddings", True),
    },
    layout=_ALL_HAVE
    | {"positions": "learned", "norm": "layer", "activation": "gelu", "qk_norm": False},
    biases={"bias": True},
    only={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "reorder_and_upcast_attn": (False, True),  # Our scores are always float32.
    },
    prefix="transformer.",
    outer={"wte": "tokens", "wpe": "positions", "ln_f": "final_norm", "lm_head": "head"},
    blocks="h",
    inner={
        "ln_1": ("attention_norm",),
        "attn.c_attn": ("attention.query", "attention.key", "attention.value"),
        "attn.c_proj": ("attention.output",),
        "ln_2": ("feed_forward_norm",),
        "mlp.c_fc": ("feed_forward.up",),
        "mlp.c_proj": ("feed_forward.down",),
    },
    buffers=("attn.bias", "attn.masked_bias"),
    transposed=False,
)

LLAMA = Architecture(
    model_type="llama",
    class_name="LlamaForCausalLM",
    sizes={
        "layers": ("num_hidden_layers", 32),
        "width": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "hidden": ("intermediate_size", 11008),
        "context": ("max_position_embeddings", 2048),
        "vocab_size": ("vocab_size", 32000),
        "rope_theta": ("rope_theta", 10_000.0),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
        "tied_head": ("tie_word_embeddings", False),
    },
    layout=_ALL_HAVE
    | {"positions": "rotary", "norm": "rms", "activation": "swiglu", "qk_norm": False},
    biases={},
    only={"hidden_act": ("silu", "swish")},
    prefix="model.",
    outer={"embed_tokens": "tokens", "norm": "final_norm", "lm_head": "head"},
    blocks="layers",
    inner={
        "input_layernorm": ("attention_norm",),
        **{
            f"self_attn.{n[0]}_proj": (f"attention.{n}",)
            for n in ("query", "key", "value", "output")
        },
        **{f"self_attn.{n[0]}_norm": (f"attention.{n}_norm",) for n in ("query", "key")},
        "post_attention_layernorm": ("feed_forward_norm",),
        **{f"mlp.{n}_proj": (f"feed_forward.{n}",) for n in ("gate", "up", "down")},
    },
    buffers=("self_attn.rotary_emb.inv_freq",),
    transposed=True,
)

_UNBIASED = {key: theirs for key, theirs in LLAMA.sizes.items() if not key.endswith("bias")}

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    sizes=_UNBIASED
    | {
        "kv_heads": ("num_key_value_heads", 32),
        "hidden": ("intermediate_size", 22016),
        "context": ("max_position_embeddings", 32768),
        "vocab_size": ("vocab_size", 151936),
    },
    biases={"bias": False, "qkv_bias": True},
)

QWEN3 = replace(
    LLAMA,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    sizes={**QWEN2.sizes, "head_size": ("head_dim", 128), "bias": LLAMA.sizes["bias"]},
    layout={**LLAMA.layout, "qk_norm": True},
    biases={"mlp_bias": False},
)

MISTRAL = replace(  # Without its sliding window it is a Llama, and is exported as one.
    LLAMA,
    model_type="mistral",
    class_name="MistralForCausalLM",
    sizes=_UNBIASED
    | {
        "kv_heads": ("num_key_value_heads", 8),
        "hidden": ("intermediate_size", 14336),
        "context": ("max_position_embeddings", 131072),
    },
    biases={"bias": False},
)

BY_TYPE = {kind.model_type: kind for kind in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3)}


def architecture_of(config: ModelConfig) -> Architecture:
    """The nearest one, which may still be unable to express `config`."""
    if config.positions == "learned" or (config.positions != "rotary" and config.norm == "layer"):
        return GPT2
    if config.qk_norm:
        return QWEN3
    return QWEN2 if config.has_qkv_bias and not (config.bias or config.has_mlp_bias) else LLAMA
