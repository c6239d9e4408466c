"""GPT-2."""

import re

from lm.config.model import ModelConfig
from lm.exchange.gguf.architecture import GgufArchitecture
from lm.exchange.hf.families.base import HfFamily
from lm.exchange.hf.keys import ConfigJson, Keys, Settings
from lm.tokenizer.base import Tokenizer

# Transformers also takes these keys for our settings, and prefers them to GPT-2's own.
_PREFERRED_KEYS = {
    "width": "hidden_size",
    "context": "max_position_embeddings",
    "heads": "num_attention_heads",
    "layers": "num_hidden_layers",
}


class Gpt2(HfFamily):
    model_type = "gpt2"
    class_name = "GPT2LMHeadModel"
    sizes = {
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "hidden": ("n_inner", None),
        "context": ("n_positions", 1024),
        "vocab_size": ("vocab_size", 50257),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tied_head": ("tie_word_embeddings", True),
    }
    fixed = {"positions": "learned", "norm": "layer", "activation": "gelu"}
    biases = {"bias": True}
    only = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "reorder_and_upcast_attn": (False, True),  # Our scores are always float32.
    }

    prefix = "transformer."
    outer = {"wte": "tokens", "wpe": "positions", "ln_f": "final_norm"}
    blocks = "h"
    inner = {
        "ln_1": ("attention_norm",),
        "attn.c_attn": ("attention.query", "attention.key", "attention.value"),
        "attn.c_proj": ("attention.output",),
        "ln_2": ("feed_forward_norm",),
        "mlp.c_fc": ("feed_forward.up",),
        "mlp.c_proj": ("feed_forward.down",),
    }
    is_transposed = False
    buffers = ("attn.bias", "attn.masked_bias")
    other_tasks = re.compile(
        HfFamily.other_tasks.pattern + r"|h\.\d+\.(crossattention|ln_cross_attn)\..+"
    )
    other_tasks_in_body = ("h.",)

    def take_settings(self, theirs: ConfigJson) -> Settings:
        ours = super().take_settings(theirs)
        for setting, key in _PREFERRED_KEYS.items():
            ours[setting] = theirs.take(key, ours[setting])
        if theirs.get("activation_function") == "relu":
            ours["activation"] = theirs.take("activation_function")
        if theirs.get("scale_attn_weights") is False:
            theirs.take("scale_attn_weights")
            ours["similarity"] = "dot"
        return ours

    def config_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        return super().config_keys(config, tokenizer) | {
            "embd_pdrop": config.dropout,
            "resid_pdrop": config.dropout,
            "attn_pdrop": config.attention_dropout_rate,
            "n_ctx": config.context,  # llama.cpp's converter reads this older name.
        }

    def gguf_architecture(self, config: ModelConfig) -> GgufArchitecture:
        return GgufArchitecture("gpt2", fuses_qkv=True, needs_biases=True)
