"""Attention over the paged KV cache, for inference. It runs on any device.

A table says which slots hold each query's sequence, and at which positions. Each kind works on a
part of the keys at a time, and joins the parts as FlashAttention does (Dao et al. 2022): the
softmax of all scores follows from each part's largest score, sum of weights, and weighted sum of
values.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from lm.model.attention import MASKED, Heads, masked_scores
from lm.model.cache import Pages, as_rows, rows_of
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.model.similarity import Similarity

PerQuery = Float[Array, "batch heads time 1"]
STRIP = 32  # neighbouring slots of one page


class SlotTable(NamedTuple):
    """For any sequences. Each group of queries gathers the slots that they see, block by block.

    Memory is that of one block's scores however long the text, and a shared prefix is read once.
    """

    slots: Int[Array, "blocks batch block_size"]
    positions: Int[Array, "blocks batch block_size"]  # of each slot's token in its text
    readers: UInt32[Array, "blocks batch block_size"]  # a bit for each sequence that has the slot
    sequences: UInt32[Array, "batch time"]  # the bit of each query's sequence
    blocks: Int[Array, ""]  # in use

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sequences.shape

    def attend(
        self,
        positions: Int[Array, "batch time"],
        q: Heads,
        k: Pages,
        v: Pages,
        mask: Mask,
        dropout: Dropout,
        similarity: Similarity,
    ) -> Heads:
        _refuse(mask, dropout)

        def add_block(n: Array, sums: tuple[PerQuery, PerQuery, Heads]) -> tuple[Array, ...]:
            highest, total, mixed = sums
            index = rows_of(k, self.slots[n])
            keys = as_rows(k).at[index].get(mode="clip")
            values = as_rows(v).at[index].get(mode="clip")
            is_own = (self.readers[n][:, None] & self.sequences[..., None]) != 0
            visible = is_own & _sees(mask, positions[..., None], self.positions[n][:, None])
            scores = masked_scores(q, keys, visible, similarity)
            new_highest = jnp.maximum(highest, scores.max(axis=-1, keepdims=True))
            weights = jnp.exp(scores - new_highest)
            shrink = jnp.exp(highest - new_highest)  # what the sums so far lose to the new highest
            total = total * shrink + weights.sum(axis=-1, keepdims=True)
            return new_highest, total, mixed * shrink + _mix(weights, values)

        zero = jnp.zeros((*q.shape[:3], 1))
        start = zero + MASKED, zero, jnp.zeros(q.shape)
        _, total, mixed = jax.lax.fori_loop(0, self.blocks, add_block, start)
        return jnp.astype(mixed / total, q.dtype)


class PageTable(NamedTuple):
    """For one new token each, of sequences that share no page. No key is copied.

    Decoding is limited by reading the cache, so each page is read where it lies, by its one query.
    """

    readers: Int[Array, " pages"]  # the row that has the page
    positions: Int[Array, " pages"]  # of its first token; of a free page, later than any query

    @property
    def shape(self) -> tuple[int, ...]:
        return (-1, 1)

    def attend(
        self,
        positions: Int[Array, "batch 1"],
        q: Heads,
        k: Pages,
        v: Pages,
        mask: Mask,
        dropout: Dropout,
        similarity: Similarity,
    ) -> Heads:
        _refuse(mask, dropout)
        if not mask.causal:
            raise ValueError("A table of pages is causal.")
        rows = self.readers
        count = len(q)
        visible = _sees(mask, positions[rows], self.positions[:, None] + jnp.arange(k.shape[2]))
        scores = masked_scores(q[rows], k, visible[:, None], similarity)
        highest = jax.ops.segment_max(scores.max(axis=-1, keepdims=True), rows, count)
        weights = jnp.exp(scores - highest[rows])
        total = jax.ops.segment_sum(weights.sum(axis=-1, keepdims=True), rows, count)
        mixed = jax.ops.segment_sum(_mix(weights, v), rows, count)
        return jnp.astype(mixed / jnp.maximum(total, 1), q.dtype)  # Only padding has less than 1.


class StripTable(NamedTuple):
    """As `PageTable`, for a cache that may be nearly empty. Only the strips in use are read.

    A server's cache is large enough for its longest requests, and most are far shorter.
    """

    slots: Int[Array, "blocks strips"]  # each strip's first
    readers: Int[Array, "blocks strips"]  # the row that has the strip
    positions: Int[Array, "blocks strips"]  # of its first token; of padding, later than any query
    blocks: Int[Array, ""]  # in use

    @property
    def shape(self) -> tuple[int, ...]:
        return (-1, 1)

    def attend(
        self,
        positions: Int[Array, "batch 1"],
        q: Heads,
        k: Pages,
        v: Pages,
        mask: Mask,
        dropout: Dropout,
        similarity: Similarity,
    ) -> Heads:
        _refuse(mask, dropout)
        if not mask.causal:
            raise ValueError("A table of strips is causal.")
        count = len(q)

        def add_block(n: Array, sums: tuple[PerQuery, PerQuery, Heads]) -> tuple[Array, ...]:
            highest, total, mixed = sums
            rows = self.readers[n]
            index = rows_of(k, self.slots[n][:, None])[..., 0] // STRIP
            keys = k.reshape(-1, STRIP, k.shape[-1]).at[index].get(mode="clip")
            values = v.reshape(-1, STRIP, v.shape[-1]).at[index].get(mode="clip")
            visible = _sees(mask, positions[rows], self.positions[n][:, None] + jnp.arange(STRIP))
            scores = masked_scores(q[rows], keys, visible[:, None], similarity)
            new_highest = highest.at[rows].max(scores.max(axis=-1, keepdims=True))
            weights = jnp.exp(scores - new_highest[rows])
            shrink = jnp.exp(highest - new_highest)
            total = (total * shrink).at[rows].add(weights.sum(axis=-1, keepdims=True))
            return new_highest, total, (mixed * shrink).at[rows].add(_mix(weights, values))

        zero = jnp.zeros((count, q.shape[1], 1, 1))
        start = zero + MASKED, zero, jnp.zeros(q.shape)
        _, total, mixed = jax.lax.fori_loop(0, self.blocks, add_block, start)
        return jnp.astype(mixed / jnp.maximum(total, 1), q.dtype)  # Only padding has less than 1.


def _sees(mask: Mask, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
    """By the positions of two tokens of one sequence."""
    visible = key <= query if mask.causal else jnp.ones(key.shape, bool)
    return visible if mask.rule is None else visible & mask.rule.sees(query, key)


def _mix(weights: Float[Array, "batch heads time slots"], v: Pages) -> Heads:
    grouped = weights.astype(v.dtype).reshape(*v.shape[:2], -1, v.shape[2])
    mixed = jnp.matmul(grouped, v, preferred_element_type=jnp.float32)
    return mixed.reshape(*weights.shape[:3], -1)


def _refuse(mask: Mask, dropout: Dropout) -> None:
    if mask.segments or mask.dense is not None or dropout.rate:
        raise ValueError("Paged attention sees each sequence alone, and has no dropout.")
