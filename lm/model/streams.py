"""XLNet's two-stream attention (Yang et al. 2019), as one longer row under one mask.

To predict a token, a position must know where it is, and not what is there. To help predict later
ones, it must know what is there. So each target is in the row twice: as its token, in the content
stream, and as a blank at the same position, in the query stream. Both go through the same blocks.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from lm.model.masks import Mask

QUERY = -1  # the id of a blank
UNSEEN = 2**30  # the rank of padding


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TwoStreamMask(Mask):
    """The one dense mask that an objective may train under, since inference makes it too."""


def two_streams(
    ids: Int[Array, "batch time"],
    ranks: Int[Array, "batch time"],
    places: Int[Array, "batch targets"],
) -> tuple[Int[Array, "batch time+targets"], Int[Array, "batch time+targets"], Mask]:
    """The ids, positions and mask of both streams. The targets at `places` come last.

    `ranks` has each token's turn in the order, from 1. Those of rank 0 are given, and all see them.
    """
    time = ids.shape[1]
    turns = jnp.concatenate([ranks, jnp.take_along_axis(ranks, places, axis=1)], axis=1)
    sees = (ranks[:, None] == 0) | (ranks[:, None] < turns[:, :, None])
    sees |= jnp.eye(turns.shape[1], time, dtype=bool)  # Only in the content stream, it sees itself.
    # No token sees a blank.
    mask = TwoStreamMask(dense=jnp.pad(sees, ((0, 0), (0, 0), (0, places.shape[1]))))
    positions = jnp.concatenate([jnp.broadcast_to(jnp.arange(time), ids.shape), places], axis=1)
    return jnp.concatenate([ids, jnp.full_like(places, QUERY)], axis=1), positions, mask
