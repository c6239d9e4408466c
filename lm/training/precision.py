"""Mixed precision: the weights that a step computes with, from the float32 ones that it updates."""

import re

import jax.numpy as jnp

from lm.config import ModelConfig
from lm.model.parameters import FLOAT32, Parameters

_READERS = {  # of each of a block's norms
    "attention_norm": ("attention.query", "attention.key", "attention.value"),
    "feed_forward_norm": ("feed_forward.gate", "feed_forward.up"),
}


def working_weights(config: ModelConfig, master: Parameters, dtype: jnp.dtype) -> Parameters:
    """The same model, with its matrices in `dtype`. Gradients flow back to `master`."""
    if dtype == FLOAT32:
        return master
    weights = fold_norms(master) if config.norm_position == "pre" else master
    return {name: w.astype(dtype) if name.endswith(".kernel") else w for name, w in weights.items()}


def fold_norms(parameters: Parameters) -> Parameters:
    """Moves each norm's gain g and bias b into the layers after it: (x g + b) W = x (g W) + b W.

    Their gradients then come from W's, which spares several passes over all the activations.
    """
    folded = dict(parameters)
    for name, gain in parameters.items():
        if found := re.fullmatch(rf"(.+)\.({'|'.join(_READERS)})\.scale", name):
            block, norm = found.groups()
            bias = parameters.get(f"{block}.{norm}.bias")
            for layer in (f"{block}.{reader}" for reader in _READERS[norm]):
                if (kernel := parameters.get(f"{layer}.kernel")) is not None:
                    folded[f"{layer}.kernel"] = gain[..., None] * kernel
                    if bias is not None:
                        through = (bias[..., None] * kernel).sum(axis=-2)
                        folded[f"{layer}.bias"] = parameters[f"{layer}.bias"] + through
            folded[name] = jnp.ones_like(gain)
            if bias is not None:
                folded[f"{block}.{norm}.bias"] = jnp.zeros_like(bias)
    return folded
