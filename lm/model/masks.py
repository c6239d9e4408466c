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
    # Any other pattern.
    dense: Bool[Array | np.ndarray, "#batch queries keys"] | None = None
    # In cross-attention, the keys are other tokens than the queries, with ids of their own.
    key_segment_ids: Int[Array, "batch keys"] | None = None

    @property
    def segments(self) -> tuple[Int[Array, "batch time"], Int[Array, "batch keys"]] | None:
        """The ids of the queries, and of the keys."""
        if (ids := self.segment_ids) is None:
            if self.key_segment_ids is not None:
                raise ValueError("Keys that have segment ids need queries that have them too.")
            return None
        return ids, ids if self.key_segment_ids is None else self.key_segment_ids

    def matrix(self, queries: int, keys: int) -> Bool[Array, "#batch queries keys"]:
        segments = self.segments
        if (self.causal and queries != keys) or (segments and segments[1].shape[1] != keys):
            raise ValueError(f"{queries} queries on {keys} keys need a dense mask.")
        visible = jnp.tri(keys, dtype=bool) if self.causal else jnp.ones((queries, keys), bool)
        visible = visible[None]
        if segments:
            visible &= segments[0][:, :, None] == segments[1][:, None, :]
        return visible if self.dense is None else visible & self.dense

    def of_queries(self, at: Int[Array, "batch chosen"], keys: int) -> "Mask":
        """For only some tokens as queries, with all of them as keys."""
        return Mask(dense=jnp.take_along_axis(self.matrix(keys, keys), at[..., None], axis=1))


CAUSAL = Mask(causal=True)
