"""Which keys each query may see. It is all that sets GPT's attention apart from BERT's."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """A query sees a key if every rule that is set allows it. `Mask()` hides nothing.

    They are kept as rules, so that a fused kernel need not build the matrix. A query that may see
    no key is padding: its output is arbitrary, and must not be used.
    """

    # Token i sees token j if j <= i, so it cannot copy the token that it must predict.
    causal: bool = field(default=False, metadata={"static": True})
    # Documents that are packed into one row see only themselves.
    segment_ids: Int[Array, "batch time"] | None = None
    # Any other pattern. Only this can tell of keys that are not the queries' own tokens.
    dense: Bool[Array | np.ndarray, "#batch queries keys"] | None = None

    def matrix(self, queries: int, keys: int) -> Bool[Array, "#batch queries keys"]:
        if queries != keys and (self.causal or self.segment_ids is not None):
            raise ValueError(f"{queries} queries on {keys} keys need a dense mask.")
        visible = jnp.tri(keys, dtype=bool) if self.causal else jnp.ones((queries, keys), bool)
        visible = visible[None]
        if self.segment_ids is not None:
            visible &= self.segment_ids[:, :, None] == self.segment_ids[:, None, :]
        return visible if self.dense is None else visible & self.dense


CAUSAL = Mask(causal=True)
