"""The KV cache. Under a causal mask, later tokens never change an earlier one's keys and values.

So they are kept, and generating a token costs a pass over that one token, not over the whole text.
The cache is paged (Kwon et al. 2023): a token can lie in any slot of any page. Sequences of all
lengths then share one array, and a prefix that several have is stored once.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Pages = Float[Array, "pages kv_heads page_size head_size"]


class KVCache(NamedTuple):
    keys: Pages
    values: Pages

    def append(
        self,
        keys: Float[Array, "batch kv_heads time head_size"],
        values: Float[Array, "batch kv_heads time head_size"],
        slots: Int[Array, "batch time"],
    ) -> "KVCache":
        """A slot beyond the last page is padding, and nothing is written for it."""
        index = rows_of(self.keys, slots)

        def write(pages: Pages, new: Array) -> Pages:
            return as_rows(pages).at[index].set(new, mode="drop").reshape(pages.shape)

        return KVCache(write(self.keys, keys), write(self.values, values))


def as_rows(pages: Pages) -> Float[Array, "rows head_size"]:
    """XLA reads and writes a matrix's rows in place. For other indices, it transposes the cache."""
    return pages.reshape(-1, pages.shape[-1])


def rows_of(pages: Pages, slots: Int[Array, "batch time"]) -> Int[Array, "batch kv_heads time"]:
    _, heads, size, _ = pages.shape
    page, offset = jnp.divmod(slots[:, None], size)
    return (page * heads + jnp.arange(heads)[:, None]) * size + offset
