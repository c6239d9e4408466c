"""The keys and values that one layer remembers of earlier tokens."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int


class KVCache(NamedTuple):
    keys: Float[Array, "batch kv_heads slots head_size"]
    values: Float[Array, "batch kv_heads slots head_size"]
    filled: Int[Array, ""] | int

    def append(
        self,
        keys: Float[Array, "batch kv_heads time head_size"],
        values: Float[Array, "batch kv_heads time head_size"],
    ) -> "KVCache":
        """Writes into the next free slots. The caller must leave room: XLA does not check."""
        return KVCache(
            jax.lax.dynamic_update_slice_in_dim(self.keys, keys, self.filled, axis=2),
            jax.lax.dynamic_update_slice_in_dim(self.values, values, self.filled, axis=2),
            self.filled + keys.shape[2],
        )
