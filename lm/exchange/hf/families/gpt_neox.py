"""GPT-NeoX, which is the layout of EleutherAI's Pythia models."""

from collections.abc import Sequence

import numpy as np

from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.errors import UserError, log
from lm.exchange.gguf.architecture import GgufArchitecture
from lm.exchange.hf import rope
from lm.exchange.hf.families.base import HfFamily, Weight
from lm.exchange.hf.keys import ConfigJson, Keys, Settings
from lm.tokenizer.base import Tokenizer


class GptNeox(HfFamily):
    model_type = "gpt_neox"
    class_name = "GPTNeoXForCausalLM"
    sizes = {
        "layers": ("num_hidden_layers", 44),
        "width": ("hidden_size", 6144),
        "heads": ("num_attention_heads", 64),
        "hidden": ("intermediate_size", 24576),
        "context": ("max_position_embeddings", 2048),
        "vocab_size": ("vocab_size", 50432),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "tied_head": ("tie_word_embeddings", False),
        "parallel_block": ("use_parallel_residual", True),
        # Transformers 5 writes these two in `rope_parameters`, and still reads them from here.
        "rope_theta": ("rotary_emb_base", 10_000.0),
        "rotary_fraction": ("rotary_pct", 0.25),
    }
    fixed = {"positions": "rotary", "norm": "layer"}
    biases = {"bias": True}
    carried = HfFamily.carried | rope.SCALING_SETTINGS
    activation_key = "hidden_act"
    only = {"attention_bias": (True,)}
    second_names = {"rope_theta": "rope_theta", "partial_rotary_factor": "rotary_fraction"}

    prefix = "gpt_neox."
    outer = {"embed_in": "tokens", "final_layer_norm": "final_norm"}
    blocks = "layers"
    inner = {
        "input_layernorm": ("attention_norm",),
        "attention.query_key_value": ("attention.query", "attention.key", "attention.value"),
        "attention.dense": ("attention.output",),
        "post_attention_layernorm": ("feed_forward_norm",),
        "mlp.dense_h_to_4h": ("feed_forward.up",),
        "mlp.dense_4h_to_h": ("feed_forward.down",),
    }
    # Transformers now calls the head lm_head, and every version reads it as embed_out.
    heads = {"embed_out.weight": "head.embedding", **HfFamily.heads}
    buffers = ("attention.bias", "attention.masked_bias", "attention.rotary_emb.inv_freq")
    outer_buffers = ("rotary_emb.inv_freq",)

    def take_settings(self, theirs: ConfigJson) -> Settings:
        ours = super().take_settings(theirs)
        return ours | rope.take_rope(theirs, ours["context"])

    def config_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        return super().config_keys(config, tokenizer) | {
            "hidden_dropout": config.dropout,
            "attention_dropout": config.attention_dropout_rate,
            **rope.scaling_keys(config),
        }

    def fuse(self, parts: Sequence[Weight], config: ModelConfig) -> Weight:
        """The first head's query, key and value come first, then the second head's, and so on."""
        if len(parts) == 1:
            return parts[0]
        leading = parts[0].shape[:-1]
        by_head = [part.reshape(*leading, config.heads, -1) for part in parts]
        return np.concatenate(by_head, axis=-1).reshape(*leading, -1)

    def unfuse(self, whole: Weight, count: int, config: ModelConfig) -> list[Weight]:
        if count == 1 or whole.shape[-1] != count * config.width:  # The caller refuses a bad size.
            return super().unfuse(whole, count, config)
        leading = whole.shape[:-1]
        by_head = whole.reshape(*leading, config.heads, -1)
        return [part.reshape(*leading, -1) for part in np.split(by_head, count, axis=-1)]

    def gguf_architecture(self, config: ModelConfig) -> GgufArchitecture:
        activation = "gelu"
        if config.activation == "gelu_erf":
            activation = config.activation
            log.info("Note: llama.cpp approximates this model's GELU, so logits differ slightly.")
        return GgufArchitecture(
            "gptneox",
            fuses_qkv=True,
            needs_biases=True,
            switches={"parallel_block": "use_parallel_residual"},
            fixed={"activation": activation, "tied_head": False},
        )

    def peft_task(self, config: Config) -> str:
        if config.lora.tokens:
            raise UserError(
                "An adapter with lora.tokens must name GPT-NeoX's head, and that name differs "
                "between versions of Transformers. Leave out --adapter, to merge this run."
            )
        return super().peft_task(config)
