"""Which keys each query may see. It is all that sets GPT's attention apart from BERT's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.registry import Registry


@dataclass(frozen=True)
class MaskRule(ABC):
    """A mask that is a part of the model, such as a sliding window. It holds wherever that runs.

    It can only hide more: a causal model stays causal, and documents stay apart. It applies to
    every self-attention, and not to cross-attention.
    """

    config: ModelConfig

    @abstractmethod
    def sees(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        """Whether the token at one position may see that at another, for arrays that broadcast."""


MASK_RULES = Registry[type[MaskRule] | None]("mask", "model.mask", {"none": None})


def mask_rule_of(config: ModelConfig) -> MaskRule | None:
    kind = MASK_RULES[config.mask]
    if kind is None:
        return None
    rule = kind(config)
    positions: Any = np.arange(config.context)  # NumPy's, since no device may be open yet.
    with jax.ensure_compile_time_eval():
        sees_itself = np.asarray(rule.sees(positions, positions)).all()
    if not sees_itself:  # A softmax over no key would weigh them all alike, the later ones too.
        raise UserError(f"The mask {config.mask} must let each token see itself.")
    return rule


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
    # The model's own rule, which attention adds, with the positions of the queries and the keys.
    rule: MaskRule | None = field(default=None, metadata={"static": True})
    positions: tuple[Int[Array, "#batch queries"], Int[Array, "#batch keys"]] | None = None
    # Whether the segment ids are 1 for a row's one text and 0 after it, so its length says all.
    only_padding: bool = field(default=False, metadata={"static": True})

    @property
    def segments(self) -> tuple[Int[Array, "batch time"], Int[Array, "batch keys"]] | None:
        """The ids of the queries, and of the keys."""
        if (ids := self.segment_ids) is None:
            if self.key_segment_ids is not None:
                raise ValueError("Keys that have segment ids need queries that have them too.")
            return None
        return ids, ids if self.key_segment_ids is None else self.key_segment_ids

    @property
    def has_pattern(self) -> bool:
        """Whether it hides more than later tokens and other segments, and so needs a matrix."""
        return self.dense is not None or self.rule is not None

    def matrix(self, queries: int, keys: int) -> Bool[Array, "#batch queries keys"]:
        segments = self.segments
        if (self.causal and queries != keys) or (segments and segments[1].shape[1] != keys):
            raise ValueError(f"{queries} queries on {keys} keys need a dense mask.")
        visible = jnp.tri(keys, dtype=bool) if self.causal else jnp.ones((queries, keys), bool)
        visible = visible[None]
        if segments:
            query_ids, key_ids = segments
            visible &= query_ids[:, :, None] == key_ids[:, None, :]
        if self.rule is not None:
            assert self.positions is not None
            query_positions, key_positions = self.positions
            visible &= self.rule.sees(query_positions[:, :, None], key_positions[:, None, :])
        return visible if self.dense is None else visible & self.dense

    def with_rule(
        self,
        rule: MaskRule | None,
        query_positions: Int[Array, "#batch queries"],
        key_positions: Int[Array, "#batch keys"],
    ) -> Self:
        if rule is None:
            return self
        return replace(self, rule=rule, positions=(query_positions, key_positions))

    def of_queries(self, places: Int[Array, "batch chosen"], keys: int) -> "Mask":
        """For only some tokens as queries, with all of them as keys."""
        return Mask(dense=jnp.take_along_axis(self.matrix(keys, keys), places[..., None], axis=1))


CAUSAL = Mask(causal=True)
