"""Llama, and the many models that have its layout, such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from lm.config.model import ModelConfig
from lm.exchange.gguf.architecture import GgufArchitecture
from lm.exchange.hf import rope
from lm.exchange.hf.families.base import HfFamily
from lm.exchange.hf.keys import ConfigJson, Keys, Settings
from lm.exchange.settings import Unmet
from lm.tokenizer.base import Tokenizer

# Its relatives have these keys too, and differ in their defaults and their biases.
SIZES: Mapping[str, tuple[str, Any]] = {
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
    "tied_head": ("tie_word_embeddings", False),
}
GGUF_LLAMA = GgufArchitecture("llama", interleaves_rotary_pairs=True, reads_frequency_table=True)


class LlamaLike(HfFamily):
    """What Llama shares with Mistral and the Qwens."""

    fixed = {"positions": "rotary", "norm": "rms", "activation": "swiglu", "qk_norm": False}
    carried = HfFamily.carried | rope.SCALING_SETTINGS
    only = {"hidden_act": ("silu", "swish")}

    prefix = "model."
    outer = {"embed_tokens": "tokens", "norm": "final_norm"}
    blocks = "layers"
    inner = {
        "input_layernorm": ("attention_norm",),
        "self_attn.q_proj": ("attention.query",),
        "self_attn.k_proj": ("attention.key",),
        "self_attn.v_proj": ("attention.value",),
        "self_attn.o_proj": ("attention.output",),
        "post_attention_layernorm": ("feed_forward_norm",),
        "mlp.gate_proj": ("feed_forward.gate",),
        "mlp.up_proj": ("feed_forward.up",),
        "mlp.down_proj": ("feed_forward.down",),
    }
    buffers = ("self_attn.rotary_emb.inv_freq",)
    outer_buffers = ("rotary_emb.inv_freq",)

    def take_settings(self, theirs: ConfigJson) -> Settings:
        ours = super().take_settings(theirs)
        ours["bias"] = ours["bias"] or False
        mlp_bias = ours.pop("mlp_bias", None) or False
        if mlp_bias != ours["bias"]:  # A setting that is not needed would change the fingerprint.
            ours["mlp_bias"] = mlp_bias

        ours |= rope.take_rope(theirs, ours["context"])
        fraction = ours.pop("rotary_fraction", theirs.take("partial_rotary_factor"))
        if fraction not in (None, 1):
            if "rope_scaling" in ours:
                raise theirs.lacking("partial_rotary_factor", fraction)
            theirs.keys["partial_rotary_factor"] = fraction  # Unscaled, these classes pass it over.
        return ours

    def config_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        return super().config_keys(config, tokenizer) | rope.scaling_keys(config)


class Llama(LlamaLike):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    sizes = {**SIZES, "bias": ("attention_bias", False), "mlp_bias": ("mlp_bias", False)}

    def unmet(self, config: ModelConfig) -> list[Unmet]:
        unmet = super().unmet(config)
        if config.width % config.heads:
            unmet.append(Unmet("heads", config.heads, "a divisor of model.width"))
        return unmet

    def gguf_architecture(self, config: ModelConfig) -> GgufArchitecture:
        return GGUF_LLAMA
