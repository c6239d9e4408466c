"""The small parts of a block: projections, normalisation, the feed-forward layer, dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from lm.config.model import ModelConfig

# Layers are built empty. Their values come from `initialisation.py`, or from a checkpoint.
EMPTY = nnx.initializers.zeros
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=True),
    "gelu_erf": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swiglu": jax.nn.silu,
}


def linear(inputs: int, outputs: int, bias: bool, dtype: jnp.dtype, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=EMPTY, dtype=dtype, rngs=rngs)


def embedding(rows: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
    return nnx.Embed(rows, width, embedding_init=EMPTY, rngs=rngs)


class Norm(nnx.Module):
    """RMSNorm, x / sqrt(mean(x^2)) times a gain; or LayerNorm, which first subtracts the mean.

    Either keeps a layer's input at one scale, however the residual stream has grown. The
    statistics are float32, whatever the type of x and of the result.
    """

    def __init__(self, width: int, epsilon: float, *, centre: bool = False, bias: bool = False):
        self.epsilon, self.centre = epsilon, centre
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width)) if bias else None

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.centre:  # E[x^2] - E[x]^2 would lose digits on GPT-2's few very large activations.
            y = y - y.mean(axis=-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.epsilon)
        y = y * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def normalise(norm: Norm, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
    """Keeps only x for the backward pass, which is quicker than keeping the float32 steps."""
    return jax.checkpoint(Norm.__call__)(norm, x)  # type: ignore[no-any-return]


def pick(
    x: Float[Array, "batch*time width"], at: Int[Array, "batch chosen"] | None
) -> Float[Array, "batch*chosen width"]:
    """The tokens at those places of each sequence, or with no places, all."""
    if at is None:
        return x
    sequences = x.reshape(len(at), -1, x.shape[1])
    return jnp.take_along_axis(sequences, at[..., None], axis=1).reshape(at.size, -1)


def norm(config: ModelConfig) -> Norm:
    is_layer = config.norm == "layer"
    return Norm(config.width, config.norm_eps, centre=is_layer, bias=is_layer and config.bias)


class FeedForward(nnx.Module):
    """The MLP, which holds most of the parameters: widen, apply a nonlinearity, and narrow again.

    That is down(gelu(up(x))), or with SwiGLU (Shazeer 2020), down(silu(gate(x)) * up(x)).
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        width, hidden, bias = config.width, config.hidden_width, config.has_mlp_bias
        gated = config.activation == "swiglu"
        self.activation = ACTIVATIONS[config.activation]
        self.gate = linear(width, hidden, bias, dtype, rngs) if gated else None
        self.up = linear(width, hidden, bias, dtype, rngs)
        self.down = linear(hidden, width, bias, dtype, rngs)

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        # Only the activation's inputs are kept for the backward pass, which computes it again. On
        # a GPU that is quicker than storing its parts, and lets GELU run inside the matmul.
        inputs = [self.up(x)] if self.gate is None else [self.gate(x), self.up(x)]
        return self.down(jax.checkpoint(self._activate)(*inputs))

    def _activate(self, x: Float[Array, "tokens hidden"], gated: Array | float = 1.0) -> Array:
        return self.activation(x) * gated


@partial(jax.tree_util.register_dataclass, data_fields=["keys"], meta_fields=["rate"])
@dataclass(frozen=True)
class Dropout:
    """Zeroes a random share of x, so that no unit is relied on, and scales up the rest to match.

    Each sequence has its own key, so the noise does not depend on how a batch is split.
    """

    rate: float = 0.0
    keys: Key[Array, " batch"] | None = None

    def fold_in(self, place: int | Int[Array, ""]) -> "Dropout":
        """Independent noise for another place in the model."""
        if self.keys is None:
            return self
        return Dropout(self.rate, jax.vmap(jax.random.fold_in, (0, None))(self.keys, place))

    def with_rate(self, rate: float | None) -> "Dropout":
        return self if self.keys is None or rate is None else Dropout(rate, self.keys)

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if self.keys is None or self.rate == 0:
            return x
        per_sequence = (x.size // len(self.keys),)
        keep = jax.vmap(partial(jax.random.bernoulli, p=1 - self.rate, shape=per_sequence))
        return jnp.where(keep(self.keys).reshape(x.shape), x / (1 - self.rate), 0)


NO_DROPOUT = Dropout()
