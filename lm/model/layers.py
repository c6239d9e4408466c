"""The small parts of a model: projections, embeddings, normalisation and dropout."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from lm.config.model import ModelConfig
from lm.model.roles import BIAS, GAIN, Initialiser, OptimizerGroup, Role, parameter

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=True),
    "gelu_erf": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swiglu": jax.nn.silu,
}


def linear(
    inputs: int, outputs: int, role: Role, dtype: jnp.dtype, *, bias: bool = False
) -> nnx.Linear:
    """x W + b, computed in `dtype`. The role is W's."""
    layer = nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        kernel_init=nnx.initializers.zeros,
        dtype=dtype,
        rngs=nnx.Rngs(0),
    )
    layer.kernel = parameter((inputs, outputs), replace(role, is_linear=True))
    if bias:  # It lies where the outputs do.
        splits_outputs = role.sharding[-1:] == ("tensor",)
        layer.bias = parameter(
            (outputs,), replace(BIAS, sharding=("tensor",)) if splits_outputs else BIAS
        )
    return layer


def embedding(
    rows: int, width: int, initialiser: Initialiser, group: OptimizerGroup = "embeddings"
) -> nnx.Embed:
    table = nnx.Embed(rows, width, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    table.embedding = parameter((rows, width), Role(initialiser, group, is_table=True))
    return table


class Norm(nnx.Module):
    """RMSNorm, x / sqrt(mean(x^2)) times a gain; or LayerNorm, which first subtracts the mean.

    Either keeps a layer's input at one scale, however the residual stream has grown. The
    statistics are float32, whatever the type of x and of the result.
    """

    def __init__(self, width: int, epsilon: float, *, centre: bool = False, bias: bool = False):
        self.epsilon = epsilon
        self.centre = centre
        self.scale = parameter((width,), GAIN)
        self.bias = parameter((width,), BIAS) if bias else None

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        """It keeps only x for the backward pass, which is quicker than keeping every step."""
        return jax.checkpoint(Norm.formula)(self, x)  # type: ignore[no-any-return]

    def formula(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.centre:  # E[x^2] - E[x]^2 would lose digits on GPT-2's few very large activations.
            y = y - y.mean(axis=-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.epsilon)
        y = y * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def norm(config: ModelConfig) -> Norm:
    is_layer = config.norm == "layer"
    return Norm(config.width, config.norm_eps, centre=is_layer, bias=is_layer and config.bias)


# The places that draw dropout's noise. A run resumes exactly only while these keep their numbers.
EMBEDDINGS = 0  # The blocks follow, from 1 on, and the rest are places within a block.
ATTENTION_WEIGHTS = 0
ATTENTION_OUTPUT = 1
FEED_FORWARD = 2
CROSS_WEIGHTS = 3
CROSS_OUTPUT = 4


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
