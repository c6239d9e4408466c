"""The small parts of a block: projections, normalisation, the feed-forward layer, dropout."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from lm.config import ModelConfig

GPT2_STD = 0.02


def linear(
    inputs: int,
    outputs: int,
    config: ModelConfig,
    dtype: jnp.dtype,
    rngs: nnx.Rngs,
    *,
    into_residual: bool = False,
) -> nnx.Linear:
    if config.zero_init:
        # Each block starts as the identity, so training needs no warm-up.
        std = 0.0 if into_residual else (3 * inputs) ** -0.5
    else:
        # GPT-2 shrinks what joins the residual stream, so that depth does not inflate it.
        std = GPT2_STD * (2 * config.layers) ** -0.5 if into_residual else GPT2_STD
    init = nnx.initializers.normal(std)
    return nnx.Linear(
        inputs, outputs, use_bias=config.bias, kernel_init=init, dtype=dtype, rngs=rngs
    )


def norm(config: ModelConfig, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    if config.norm == "rms":
        return nnx.RMSNorm(config.width, epsilon=config.norm_eps, rngs=rngs)
    # The fast variance, E[x^2] - E[x]^2, loses digits on GPT-2's few very large activations.
    return nnx.LayerNorm(
        config.width,
        epsilon=config.norm_eps,
        use_bias=config.bias,
        use_fast_variance=False,
        rngs=rngs,
    )


class FeedForward(nnx.Module):
    """down(gelu(up(x))), or with SwiGLU, down(silu(gate(x)) * up(x))."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        width, hidden = config.width, config.hidden_width
        gated = config.activation == "swiglu"
        self.gate = linear(width, hidden, config, dtype, rngs) if gated else None
        self.up = linear(width, hidden, config, dtype, rngs)
        self.down = linear(hidden, width, config, dtype, rngs, into_residual=True)

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        if self.gate is None:
            return self.down(jax.nn.gelu(self.up(x), approximate=True))
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


@dataclass(frozen=True)
class Dropout:
    """Each sequence has its own key, so the noise does not depend on how a batch is split."""

    rate: float = 0.0
    keys: Key[Array, " batch"] | None = None

    def at(self, place: int | Int[Array, ""]) -> "Dropout":
        """Independent noise for another place in the model."""
        if self.keys is None or self.rate == 0:
            return self
        return Dropout(self.rate, jax.vmap(jax.random.fold_in, (0, None))(self.keys, place))

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if self.keys is None or self.rate == 0:
            return x
        per_sequence = (x.size // len(self.keys),)
        keep = jax.vmap(partial(jax.random.bernoulli, p=1 - self.rate, shape=per_sequence))
        return jnp.where(keep(self.keys).reshape(x.shape), x / (1 - self.rate), 0)


NO_DROPOUT = Dropout()
