"""Qwen2, a Llama with biases on its queries, keys and values, and Qwen3, one that norms them."""

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.exchange.gguf.architecture import GgufArchitecture, needs_frequency_table
from lm.exchange.hf.families.llama import GGUF_LLAMA, SIZES, LlamaLike
from lm.exchange.hf.keys import ConfigJson, is_at_least
from lm.exchange.settings import Unmet
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.bytelevel import QWEN_PATTERN, pattern_of, steps_of

_DEFAULT_WINDOW = 4096
_DEFAULT_LAYERS_WITHOUT_WINDOW = 28


class _Qwen(LlamaLike):
    sizes = {
        **SIZES,
        "kv_heads": ("num_key_value_heads", 32),
        "hidden": ("intermediate_size", 22016),
        "context": ("max_position_embeddings", 32768),
        "vocab_size": ("vocab_size", 151936),
    }

    def check_window(self, theirs: ConfigJson, config: ModelConfig) -> None:
        window = theirs.get("sliding_window", _DEFAULT_WINDOW)
        full_layers = theirs.get("max_window_layers", _DEFAULT_LAYERS_WITHOUT_WINDOW)
        may_be_used = theirs.get("layer_types") or not is_at_least(full_layers, config.layers)
        if not (theirs.get("use_sliding_window") and may_be_used):
            window = None
        theirs.check_window(window, config.context, switch="use_sliding_window")


class Qwen2(_Qwen):
    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    biases = {"bias": False, "qkv_bias": True}

    def suits(self, config: ModelConfig, tokenizer: Tokenizer | None) -> bool:
        """AutoTokenizer splits text as Qwen does for every model of this type."""
        has_its_biases = config.has_qkv_bias and not (config.bias or config.has_mlp_bias)
        if not (has_its_biases and super().suits(config, tokenizer)):
            return False
        return tokenizer is None or _splits_as_qwen_does(tokenizer)

    def gguf_architecture(self, config: ModelConfig) -> GgufArchitecture:
        has_own_head_size = config.heads * config.head_width != config.width
        if has_own_head_size or needs_frequency_table(config):
            return GGUF_LLAMA  # which can have Qwen2's biases too
        return GgufArchitecture("qwen2")


class Qwen3(_Qwen):
    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    sizes = {**_Qwen.sizes, "head_size": ("head_dim", 128), "bias": ("attention_bias", False)}
    fixed = {**_Qwen.fixed, "qk_norm": True}
    biases = {"mlp_bias": False}
    inner = {
        **_Qwen.inner,
        "self_attn.q_norm": ("attention.query_norm",),
        "self_attn.k_norm": ("attention.key_norm",),
    }

    def unmet(self, config: ModelConfig) -> list[Unmet]:
        unmet = super().unmet(config)
        if config.has_mlp_bias:
            unmet.append(Unmet("bias" if config.mlp_bias is None else "mlp_bias", True, False))
        return unmet

    def gguf_architecture(self, config: ModelConfig) -> GgufArchitecture:
        if config.bias or config.has_qkv_bias:
            raise UserError(
                "llama.cpp has no layout with both model.qk_norm and biases. "
                "Export to a folder instead."
            )
        return GgufArchitecture("qwen3")


def _splits_as_qwen_does(tokenizer: Tokenizer) -> bool:
    record = tokenizer.huggingface_record()
    is_nfc = steps_of(record.get("normalizer")) == [{"type": "NFC"}]
    merges_only = "merges" in record["model"] and not record["model"].get("ignore_merges")
    return is_nfc and merges_only and pattern_of(record) == QWEN_PATTERN
