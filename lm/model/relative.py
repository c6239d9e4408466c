"""Relative positions (Dai et al. 2019), as XLNet has them: a score knows how far away a key is."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig
from lm.model.layers import linear
from lm.model.positions import sinusoids
from lm.model.products import einsum_float32
from lm.model.roles import BIAS, Role, inner_matrix, parameter, small
from lm.model.side_inputs import Attended, SideInputs
from lm.model.similarity import AttentionScores, KeyVectors, QueryVectors, Similarity, dot


class Relative(nnx.Module):
    """Query i scores key j by what j says, where it is, and which text of a pair it is in:

    (q + u)'k  +  (q + v)'W sinusoid(i - j)  +  (q + b)'s, with one s for its own text, and another.
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        self.width = config.width
        shape = (config.heads, config.head_width)
        self.project = linear(config.width, math.prod(shape), Role(inner_matrix, "matrices"), dtype)
        self.content_bias = parameter(shape, BIAS)
        self.position_bias = parameter(shape, BIAS)
        self.type_bias = parameter(shape, BIAS)
        self.types = parameter((2, *shape), Role(small, "others"))

    def similarity(self, queries: SideInputs, keys: Attended) -> Similarity:
        def scores(q: QueryVectors, k: KeyVectors) -> AttentionScores:
            def times(bias: nnx.Param[Array], table: Array) -> AttentionScores:
                biased = q + bias[...][:, None].astype(q.dtype)
                return einsum_float32("bhqd,nhd->bhqn", biased, table.astype(q.dtype))

            _, heads, time, size = k.shape
            total = dot(q + self.content_bias[...][:, None].astype(q.dtype), k)
            # Each query scores every distance once, and each key then looks up its own.
            waves = sinusoids(jnp.arange(1 - time, time), self.width)
            waves = jnp.concatenate([waves[:, ::2], waves[:, 1::2]], axis=1)  # sines, then cosines
            by_distance = times(self.position_bias, self.project(waves).reshape(-1, heads, size))
            total += _by_key(by_distance, queries, keys)
            if queries.token_types is not None and keys.token_types is not None:
                by_type = times(self.type_bias, self.types[...])
                is_same_text = _differences(queries.token_types, keys.token_types) == 0
                total += jnp.where(is_same_text, by_type[..., :1], by_type[..., 1:])
            return total / math.sqrt(size)

        return scores


def _by_key(
    by_distance: Float[Array, "batch heads queries distances"], queries: SideInputs, keys: Attended
) -> AttentionScores:
    batch, heads, count, _ = by_distance.shape
    time = keys.positions.shape[1]
    if queries.lookup is None:
        distances = _differences(queries.positions, keys.positions)
        return jnp.take_along_axis(by_distance, distances + time - 1, axis=3, mode="clip")
    # The same in two steps, since only the second can read an entry twice. Each query takes its
    # distances to all positions, from the last to the first. Each key then looks up its position.
    cut = partial(jax.lax.dynamic_slice_in_dim, slice_size=time, axis=1)
    starts = jnp.broadcast_to(queries.positions, (batch, count))
    by_position = jax.vmap(jax.vmap(cut, (1, 0), 1))(by_distance, starts)
    tables = by_position.reshape(batch, -1, time).mT
    from_last = jnp.broadcast_to(time - 1 - keys.positions, (batch, time))
    return jax.vmap(queries.lookup)(tables, from_last).mT.reshape(batch, heads, count, time)


def _differences(
    of_queries: Int[Array, "#batch queries"], of_keys: Int[Array, "#batch keys"]
) -> Int[Array, "#batch 1 queries keys"]:
    return of_queries[:, None, :, None] - of_keys[:, None, None, :]
