"""Checking that a plug-in's layer cannot see other tokens, or its loss would mislead."""

import jax
import jax.numpy as jnp
import numpy as np

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.model.feed_forward import FEED_FORWARD_LAYERS
from lm.model.masks import CAUSAL
from lm.model.parameters import abstract_decoder
from lm.model.roles import GPT2_STD
from lm.model.side_inputs import SideInputs

SEQUENCES, LENGTH = 2, 8


def check_feed_forward(config: ModelConfig) -> None:
    """With random weights, each token's result must stay the same while all others change."""
    if FEED_FORWARD_LAYERS.code_of(config.feed_forward) is None:
        return
    random = np.random.default_rng(0)
    layer = jax.tree.map(
        lambda leaf: jnp.asarray(GPT2_STD * random.standard_normal(leaf.shape, np.float32)),
        abstract_decoder(config.shallow()).blocks[0].feed_forward,
    )
    side = SideInputs(jnp.arange(LENGTH)[None], CAUSAL)
    run = jax.jit(lambda layer, x: layer(x, side))
    x, others = random.standard_normal((2, SEQUENCES * LENGTH, config.width), np.float32)
    results = np.asarray(run(layer, x))
    for token in range(len(x)):
        changed = others.copy()
        changed[token] = x[token]
        difference = abs(np.asarray(run(layer, changed))[token] - results[token]).max()
        if difference > 1e-3 * abs(results[token]).max():
            raise UserError(
                f"The feed-forward layer {config.feed_forward} lets one token's result depend on "
                "other tokens. A token could then see what it must predict, and sampling would "
                "differ from training. Transform each token alone."
            )
