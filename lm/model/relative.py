"""Relative positions (Dai et al. 2019), as XLNet has them: a score knows how far away a key is."""

import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from lm.config.model import ModelConfig
from lm.model.layers import linear
from lm.model.positions import sinusoids
from lm.model.products import einsum_float32
from lm.model.similarity import Keys, Queries, Scores, Similarity, dot


class Relative(nnx.Module):
    """Query i scores key j by what j says, where it is, and which text of a pair it is in:

    (q + u)'k  +  (q + v)'W sinusoid(i - j)  +  (q + b)'s, with one s for its own text, and another.
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs):
        self.width, shape = config.width, (config.heads, config.head_width)
        self.project = linear(config.width, math.prod(shape), False, dtype, rngs)
        self.content_bias = nnx.Param(jnp.zeros(shape))
        self.position_bias = nnx.Param(jnp.zeros(shape))
        self.type_bias = nnx.Param(jnp.zeros(shape))
        self.types = nnx.Param(jnp.zeros((2, *shape)))

    def similarity(
        self,
        positions: Int[Array, "#batch time"],
        token_types: Int[Array, "batch time"] | None,
        at: Int[Array, "batch queries"] | None,
    ) -> Similarity:
        def differences(values: Int[Array, "#batch time"]) -> Int[Array, "#batch 1 queries time"]:
            own = values if at is None else jnp.take_along_axis(values, at, axis=1)
            return own[:, None, :, None] - values[:, None, None, :]

        def scores(q: Queries, k: Keys) -> Scores:
            def times(bias: nnx.Param[Array], table: Array) -> Scores:
                biased, table = q + bias[...][:, None].astype(q.dtype), table.astype(q.dtype)
                return einsum_float32("bhqd,nhd->bhqn", biased, table)

            _, heads, time, size = k.shape
            total = dot(q + self.content_bias[...][:, None].astype(q.dtype), k)
            # Each query scores every distance once, and each key then looks up its own.
            waves = sinusoids(jnp.arange(1 - time, time), self.width)
            waves = jnp.concatenate([waves[:, ::2], waves[:, 1::2]], axis=1)  # sines, then cosines
            by_distance = times(self.position_bias, self.project(waves).reshape(-1, heads, size))
            total += jnp.take_along_axis(by_distance, differences(positions) + time - 1, 3, "clip")
            if token_types is not None:
                by_type = times(self.type_bias, self.types[...])
                total += jnp.where(
                    differences(token_types) == 0, by_type[..., :1], by_type[..., 1:]
                )
            return total / math.sqrt(size)

        return scores
