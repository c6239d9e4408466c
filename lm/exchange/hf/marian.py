"""Where Transformers' Marian differs from our encoder-decoder in more than its names."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.exchange.hf.common_keys import ACTIVATIONS, read_activation
from lm.model.positions import sinusoids

Weight = Float[np.ndarray, "..."]
# Our two stacks have one shape of block: their key for the encoder, its default, and our setting.
_AS_THE_DECODERS = [("encoder_attention_heads", 16, "heads"), ("encoder_ffn_dim", 4096, "hidden")]


def reordered(name: str, weight: Weight, *, back: bool = False) -> Weight:
    """One of our parameters for Marian's residual stream, or with `back`, from it.

    The paper's sinusoids alternate sines and cosines. Marian has all sines, then all cosines. No
    other layer cares for the order of the stream's entries, so all that touch it are reordered.
    """
    *_, layer, kind = ["", *name.split(".")]
    writes = layer in ("output", "down", "tokens") or layer.endswith("norm")
    if kind in (("lora_a",) if writes else ("bias", "lora_b", "head_bias")):
        return weight
    axis = -1 if writes else 0
    entries = np.arange(weight.shape[axis])
    order = np.concatenate([entries[::2], entries[1::2]])
    return weight.take(order.argsort() if back else order, axis)


def are_sinusoids(table: Weight) -> bool:
    """Whether stored positions, which Transformers would use, are the usual ones once rounded."""
    if table.ndim != 2:
        return False
    usual = np.asarray(sinusoids(jnp.arange(len(table)), table.shape[1]))
    return np.allclose(np.asarray(table, "f4"), reordered("tokens.embedding", usual), atol=0.01)


def take_settings(theirs: dict[str, Any], ours: dict[str, Any], path: Path) -> dict[str, Any]:
    """Beyond `ours`, which the table of sizes gave."""
    activation = read_activation(theirs, "activation_function", path)
    for key, default, setting in _AS_THE_DECODERS:
        if theirs.pop(key, default) != ours[setting]:
            raise UserError(
                f"In {path}, {key} differs from the decoder's, and lm has one for both."
            )
    if not ours["encoder_layers"]:
        raise UserError(f"{path} describes a Marian model with no encoder.")
    return {"activation": activation}


def settings_record(config: ModelConfig, pad_id: int) -> dict[str, Any]:
    """Keys that are left out would take defaults that suit no model of ours."""
    return {
        **{key: getattr(config, setting) for key, _, setting in _AS_THE_DECODERS},
        "is_encoder_decoder": True,
        "decoder_vocab_size": config.vocab_size,
        "activation_function": ACTIVATIONS[config.activation],
        "dropout": config.dropout,
        "attention_dropout": config.attention_dropout_rate,
        "activation_dropout": 0.0,
        "pad_token_id": pad_id,
        "forced_eos_token_id": None,
    }
