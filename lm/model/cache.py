"""The keys and values that one layer remembers of earlier tokens."""

from functools import partial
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

        def write() -> KVCache:
            return KVCache(
                jax.lax.dynamic_update_slice_in_dim(self.keys, keys, self.filled, axis=2),
                jax.lax.dynamic_update_slice_in_dim(self.values, values, self.filled, axis=2),
                self.filled + keys.shape[2],
            )

        if len(keys) > 1 or keys.shape[2] > 1:
            return write()
        # For one token, XLA's CPU compiler would copy the whole cache, unless a branch hides it.
        hidden = partial(jax.lax.cond, self.filled >= 0, write, lambda: self)
        written: KVCache = jax.lax.platform_dependent(cpu=hidden, default=write)
        return written
