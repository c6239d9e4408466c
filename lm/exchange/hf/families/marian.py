"""Marian, which is the 2017 encoder-decoder with its sinusoids in another order."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lm.config.kinds import ENCODER_DECODER
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.errors import UserError
from lm.exchange.gguf.architecture import GgufArchitecture
from lm.exchange.hf.families.base import BlockModule, HfFamily, Weight
from lm.exchange.hf.generation_config import GenerationDefaults
from lm.exchange.hf.keys import ConfigJson, Keys, Settings, pad_id
from lm.model.decoder import Decoder
from lm.model.encoder import EncoderDecoder
from lm.model.masks import Mask
from lm.model.positions import sinusoids
from lm.tokenizer.base import Tokenizer

# Our two stacks have one shape of block. Our setting: their key for the encoder, and its default.
_ENCODER_SIZES = {"heads": ("encoder_attention_heads", 16), "hidden": ("encoder_ffn_dim", 4096)}
_ENCODER_BLOCK = {
    "self_attn.q_proj": ("attention.query",),
    "self_attn.k_proj": ("attention.key",),
    "self_attn.v_proj": ("attention.value",),
    "self_attn.out_proj": ("attention.output",),
    "self_attn_layer_norm": ("attention_norm",),
    "fc1": ("feed_forward.up",),
    "fc2": ("feed_forward.down",),
    "final_layer_norm": ("feed_forward_norm",),
}
_HALF_PRECISION_ERROR = 0.01


class Marian(HfFamily):
    model_type = "marian"
    class_name = "MarianMTModel"
    kind = ENCODER_DECODER
    sizes = {
        "layers": ("decoder_layers", 12),
        "encoder_layers": ("encoder_layers", 12),
        "width": ("d_model", 1024),
        "heads": ("decoder_attention_heads", 16),
        "hidden": ("decoder_ffn_dim", 4096),
        "context": ("max_position_embeddings", 1024),
        "vocab_size": ("vocab_size", 58101),
        "scale_embeddings": ("scale_embedding", False),
        "start_id": ("decoder_start_token_id", 58100),
    }
    fixed = {
        "positions": "sinusoidal",
        "norm": "layer",
        "norm_position": "post",
        "norm_eps": 1e-5,
        "tied_head": True,
        "embedding_norm": False,  # Folding it would untie the head.
    }
    biases = {"bias": True, "head_bias": True}
    carried = frozenset()
    activation_key = "activation_function"
    only = {"share_encoder_decoder_embeddings": (True,), "tie_word_embeddings": (True,)}
    second_names = {
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "num_hidden_layers": "encoder_layers",
    }

    prefix = "model."
    outer = {"shared": "tokens"}
    blocks = "decoder.layers"
    inner = {
        **_ENCODER_BLOCK,
        "encoder_attn.q_proj": ("cross.attention.query",),
        "encoder_attn.k_proj": ("cross.attention.key",),
        "encoder_attn.v_proj": ("cross.attention.value",),
        "encoder_attn.out_proj": ("cross.attention.output",),
        "encoder_attn_layer_norm": ("cross.norm",),
    }
    heads = {"lm_head.weight": "head.embedding", "final_logits_bias": "head_bias"}
    zero_if_missing = ("head_bias",)

    def take_settings(self, theirs: ConfigJson) -> Settings:
        ours = super().take_settings(theirs)
        for setting, (key, default) in _ENCODER_SIZES.items():
            if theirs.take(key, default) != ours[setting]:
                raise UserError(
                    f"In {theirs.path}, {key} differs from the decoder's, and lm has one for both."
                )
        if not ours["encoder_layers"]:
            raise UserError(f"{theirs.path} describes a Marian model with no encoder.")
        return ours

    def head_settings(self, theirs: ConfigJson) -> Settings:
        return {}

    def with_generation(self, config: ModelConfig, generation: GenerationDefaults) -> ModelConfig:
        start_id = generation.start_id(config.vocab_size or 0)
        return config if start_id is None else config.model_copy(update={"start_id": start_id})

    def config_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        """Keys that are left out would take defaults that suit no model of ours."""
        return super().config_keys(config, tokenizer) | {
            **{key: getattr(config, setting) for setting, (key, _) in _ENCODER_SIZES.items()},
            "is_encoder_decoder": True,
            "decoder_vocab_size": config.vocab_size,
            "dropout": config.dropout,
            "attention_dropout": config.attention_dropout_rate,
            "activation_dropout": 0.0,
            "pad_token_id": pad_id(config, tokenizer),
            "forced_eos_token_id": None,
        }

    def generation_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        return super().generation_keys(config, tokenizer) | {
            "decoder_start_token_id": config.first_input(tokenizer.eos),
            "max_length": config.context + 1,
        }

    def block_modules(self, config: ModelConfig) -> Iterator[BlockModule]:
        yield from super().block_modules(config)
        for n in range(config.encoder_layers):
            for name, [layer] in _ENCODER_BLOCK.items():
                yield BlockModule(f"encoder.layers.{n}", name, [f"encoder.blocks.{n}.{layer}"])

    def tensor_names(self, config: ModelConfig) -> dict[str, list[str]]:
        names = super().tensor_names(config)
        for side in ("encoder", "decoder"):  # Older files store these too.
            names[f"{side}.embed_tokens.weight"] = ["tokens.embedding"]
            names[f"{side}.embed_positions.weight"] = []
        return names

    def to_tensor(self, parameters: Mapping[str, Weight], config: ModelConfig) -> Weight:
        [(name, weight)] = parameters.items()
        if name == "head_bias":
            return weight[None]
        return super().to_tensor({name: _reordered(name, weight)}, config)

    def from_tensor(
        self, tensor: Weight, names: Sequence[str], config: ModelConfig
    ) -> list[Weight]:
        [name] = names
        if name == "head_bias":
            return [tensor.ravel()]
        [weight] = super().from_tensor(tensor, names, config)
        return [_reordered(name, weight, back=True)]

    def check_buffer(self, name: str, tensor: Weight, folder: Path) -> None:
        if name.endswith("embed_positions.weight") and not _are_sinusoids(tensor):
            raise UserError(f"In {folder}, {name} is not the sinusoids, which lm computes.")

    def probe(self, model: Decoder, ids: Int[Array, "1 time"]) -> Float[Array, "time logits"]:
        assert isinstance(model, EncoderDecoder)
        return model.unembed(model.transform(ids, Mask(causal=True), source=model.encode(ids)))

    def gguf_architecture(self, config: ModelConfig) -> GgufArchitecture:
        raise UserError("llama.cpp runs no Marian model. Export an encoder-decoder to a folder.")

    def peft_task(self, config: Config) -> str:
        return "SEQ_2_SEQ_LM"

    def to_adapter(self, name: str, weight: Weight) -> Weight:
        return _reordered(name, weight)


def _reordered(name: str, weight: Weight, *, back: bool = False) -> Weight:
    """One of our parameters for Marian's residual stream, or with `back`, from it.

    The paper's sinusoids alternate sines and cosines. Marian has all sines, then all cosines. No
    other layer cares for the order of the stream's entries, so all that touch it are reordered.
    """
    layer, role = name.split(".")[-2:]
    writes_to_stream = layer in ("output", "down", "tokens") or layer.endswith("norm")
    away_from_stream = ("lora_a",) if writes_to_stream else ("bias", "lora_b")
    if role in away_from_stream:
        return weight
    axis = -1 if writes_to_stream else 0
    entries = np.arange(weight.shape[axis])
    order = np.concatenate([entries[::2], entries[1::2]])
    return weight.take(order.argsort() if back else order, axis)


def _are_sinusoids(table: Weight) -> bool:
    if table.ndim != 2:
        return False
    usual = np.asarray(sinusoids(jnp.arange(len(table)), table.shape[1]))
    expected = _reordered("tokens.embedding", usual)
    return np.allclose(np.asarray(table, "f4"), expected, atol=_HALF_PRECISION_ERROR)
