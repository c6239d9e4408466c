"""The small parts of a block: projections, normalisation, the feed-forward layer, dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from lm.config import ModelConfig

# Layers are built empty. Their values come from `initialisation.py`, or from a checkpoint.
EMPTY = nnx.initializers.zeros
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "swiglu": jax.nn.silu,
}


def linear(
    inputs: int, outputs: int, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs
) -> nnx.Linear:
    return nnx.Linear(
        inputs, outputs, use_bias=config.bias, kernel_init=EMPTY, dtype=dtype, rngs=rngs
    )


def table(rows: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
    return nnx.Embed(rows, width, embedding_init=EMPTY, rngs=rngs)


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
    """down(gelu(up(x))), the same with ReLU, or with SwiGLU, down(silu(gate(x)) * up(x))."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        width, hidden = config.width, config.hidden_width
        gated = config.activation == "swiglu"
        self.activation = ACTIVATIONS[config.activation]
        self.gate = linear(width, hidden, config, dtype, rngs) if gated else None
        self.up = linear(width, hidden, config, dtype, rngs)
        self.down = linear(hidden, width, config, dtype, rngs)

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


@partial(jax.tree_util.register_dataclass, data_fields=["keys"], meta_fields=["rate"])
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
