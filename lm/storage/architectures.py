"""Transformers' GPT-2, Llama, Qwen and Marian as settings of our stack: their keys and names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from lm.config.model import ModelConfig

LOGITS_BIAS = "final_logits_bias"  # Marian's, of the shape [1, vocab]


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
    encoder_blocks: str = ""

    def block_modules(self, config: ModelConfig) -> Iterator[tuple[str, str, list[str]]]:
        """Their block, a module's name in it, and our layers that the module holds."""
        stacks = [(self.blocks, "blocks", config.layers)]
        stacks.append((self.encoder_blocks, "encoder.blocks", config.encoder_layers))
        for theirs, ours, layers in stacks:
            for n, (module, parts) in product(range(layers), self.inner.items()):
                if ours == "blocks" or not parts[0].startswith("cross."):
                    yield f"{theirs}.{n}", module, [f"{ours}.{n}.{part}" for part in parts]

    def tensor_names(self, config: ModelConfig) -> dict[str, list[str]]:
        """For each tensor that may be stored, without `prefix`, the parameters that it holds."""
        modules = {theirs: [ours] for theirs, ours in self.outer.items()}
        names: dict[str, list[str]] = {}
        for block, module, layers in self.block_modules(config):
            names |= {f"{block}.{buffer}": [] for buffer in self.buffers}
            modules[f"{block}.{module}"] = layers
        for theirs, ours in modules.items():
            is_table = theirs in self.outer and not ours[0].endswith("norm")
            kind = "embedding" if is_table else "scale" if ours[0].endswith("norm") else "kernel"
            names[f"{theirs}.weight"] = [f"{part}.{kind}" for part in ours]
            names[f"{theirs}.bias"] = [f"{part}.bias" for part in ours]
        if self.encoder_blocks:
            for side in ("encoder", "decoder"):  # Older files store these too.
                names[f"{side}.embed_tokens.weight"] = ["tokens.embedding"]
                names[f"{side}.embed_positions.weight"] = []
            names[LOGITS_BIAS] = ["head_bias"]
        return names


_ALL_HAVE = {"similarity": "scaled_dot", "norm_position": "pre", "scale_embeddings": False}
_ALL_HAVE |= {"head_bias": False}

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

_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "output"}

MARIAN = Architecture(  # `marian.py` has what a table cannot say of it.
    model_type="marian",
    class_name="MarianMTModel",
    sizes={
        "layers": ("decoder_layers", 12),
        "encoder_layers": ("encoder_layers", 12),
        "width": ("d_model", 1024),
        "heads": ("decoder_attention_heads", 16),
        "hidden": ("decoder_ffn_dim", 4096),
        "context": ("max_position_embeddings", 1024),
        "vocab_size": ("vocab_size", 58101),
        "scale_embeddings": ("scale_embedding", False),
        "start_id": ("decoder_start_token_id", 58100),
    },
    layout={"similarity": "scaled_dot", "norm_position": "post", "positions": "sinusoidal"}
    | {"norm": "layer", "norm_eps": 1e-5, "qk_norm": False}
    | {"tied_head": True, "embedding_norm": False},
    biases={"bias": True, "head_bias": True},
    only={"share_encoder_decoder_embeddings": (True,), "tie_word_embeddings": (True,)},
    prefix="model.",
    outer={"shared": "tokens", "lm_head": "head"},
    blocks="decoder.layers",
    encoder_blocks="encoder.layers",
    inner={
        **{f"self_attn.{a}": (f"attention.{b}",) for a, b in _PROJECTIONS.items()},
        "self_attn_layer_norm": ("attention_norm",),
        **{f"encoder_attn.{a}": (f"cross.attention.{b}",) for a, b in _PROJECTIONS.items()},
        "encoder_attn_layer_norm": ("cross.norm",),
        "fc1": ("feed_forward.up",),
        "fc2": ("feed_forward.down",),
        "final_layer_norm": ("feed_forward_norm",),
    },
    buffers=(),
    transposed=True,
)

BY_TYPE = {kind.model_type: kind for kind in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MARIAN)}


def architecture_of(config: ModelConfig) -> Architecture:
    """The nearest one, which may still be unable to express `config`."""
    if config.encoder_layers:
        return MARIAN
    if config.positions == "learned" or (config.positions != "rotary" and config.norm == "layer"):
        return GPT2
    if config.qk_norm:
        return QWEN3
    return QWEN2 if config.has_qkv_bias and not (config.bias or config.has_mlp_bias) else LLAMA
