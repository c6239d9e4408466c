"""Mistral. Without its sliding window it is a Llama, and is exported as one."""

from lm.config.model import ModelConfig
from lm.exchange.hf.families.llama import SIZES, LlamaLike
from lm.exchange.hf.keys import ConfigJson
from lm.tokenizer.base import Tokenizer

_DEFAULT_WINDOW = 4096


class Mistral(LlamaLike):
    model_type = "mistral"
    class_name = "MistralForCausalLM"
    sizes = {
        **SIZES,
        "kv_heads": ("num_key_value_heads", 8),
        "hidden": ("intermediate_size", 14336),
        "context": ("max_position_embeddings", 131072),
    }
    biases = {"bias": False}

    def check_window(self, theirs: ConfigJson, config: ModelConfig) -> None:
        window = theirs.get("sliding_window", _DEFAULT_WINDOW)
        theirs.check_window(window, config.context, is_in_all_layers=True)

    def suits(self, config: ModelConfig, tokenizer: Tokenizer | None) -> bool:
        return False
