"""Attention for CPUs, where the passes over the scores cost as much as the matmuls do.

Under a causal mask, queries are taken in blocks, and each block skips the keys that come after it.
As in FlashAttention (Dao et al. 2022), the softmax's division is done on the output, which is
smaller than the weights. The gradient is written out, so that it needs only one more pass.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lm.config.geometry import Geometry
from lm.config.schema import Config
from lm.model.attention import MASKED, Heads, KVHeads
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.model.products import cpu_matmul
from lm.model.similarity import Similarity, scaled_dot
from lm.runtime.devices import Device

BLOCK = 128  # queries, unless that would make too many blocks
MOST_BLOCKS = 4  # Each is compiled apart.

Visible = Bool[Array, "#batch time slots"]
# The queries of all heads that share a key head are stacked, so that the keys need no copies.
Grouped = Float[Array, "batch kv_heads queries _"]


class QueryBlock(NamedTuple):
    """What the backward pass needs of one block."""

    q: Grouped
    k: KVHeads
    v: KVHeads
    weights: Grouped  # before their division
    total: Grouped  # of each query's weights
    output: Grouped


def attend(
    q: Heads, k: KVHeads, v: KVHeads, mask: Mask, dropout: Dropout, similarity: Similarity
) -> Heads:
    if dropout.rate or similarity is not scaled_dot:
        raise ValueError("Blocked attention takes no dropout, and only the scaled dot product.")
    return _attend(mask.causal, q, k, v, mask.matrix(q.shape[2], k.shape[2]))


def needs(config: Config, geometry: Geometry, device: Device, dtype: jnp.dtype) -> dict[str, bool]:
    return {
        "a CPU": device.platform == "cpu",
        f"sequences of {BLOCK} tokens or more": geometry.stream_length >= BLOCK,
    }


def notes(config: Config, geometry: Geometry) -> list[str]:
    return ["its mask keeps documents apart"] if geometry.mask == "documents" else []


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(causal: bool, q: Heads, k: KVHeads, v: KVHeads, visible: Visible) -> Heads:
    return _forward(causal, q, k, v, visible)[0]


def _forward(
    causal: bool, q: Heads, k: KVHeads, v: KVHeads, visible: Visible
) -> tuple[Heads, list[QueryBlock]]:
    batch, heads, time, size = q.shape
    count = max(BLOCK, math.ceil(time / MOST_BLOCKS)) if causal else time
    outputs, blocks = [], []
    for start in range(0, time, count):
        queries = slice(start, start + count)
        keys = slice(start + count if causal else None)
        block = _forward_block(
            q[:, :, queries], k[:, :, keys], v[:, :, keys], visible[:, queries, keys]
        )
        outputs.append(block.output.reshape(batch, heads, -1, size).astype(q.dtype))
        blocks.append(block)
    return jnp.concatenate(outputs, axis=2), blocks


def _forward_block(q: Heads, k: KVHeads, v: KVHeads, visible: Visible) -> QueryBlock:
    # XLA adds this inside the matmul's kernel, where a `where` would be a pass of its own.
    penalty = jnp.tile(jnp.where(visible[:, None], 0, MASKED), (q.shape[1] // k.shape[1], 1))
    q = _grouped(q, k)
    scores = cpu_matmul(q, k, transpose_b=True) * _scale(q) + penalty
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True)).astype(v.dtype)
    weights = jax.lax.optimization_barrier(weights)  # Else XLA stores them in float32 as well.
    total = weights.sum(axis=-1, keepdims=True, dtype=jnp.float32)
    return QueryBlock(q, k, v, weights, total, cpu_matmul(weights, v) / total)


def _backward(
    causal: bool, blocks: list[QueryBlock], gradient: Heads
) -> tuple[Heads, KVHeads, KVHeads, None]:
    batch, heads, _, size = gradient.shape
    all_keys, dtype = blocks[-1].k, gradient.dtype
    d_q, d_k, d_v = [], jnp.zeros(all_keys.shape), jnp.zeros(all_keys.shape)
    start = 0
    for q, k, v, weights, total, output in blocks:
        stop = start + q.size // (batch * heads * size)
        d_mix = (_grouped(gradient[:, :, start:stop], k) / total).astype(dtype)
        # A softmax's gradient is each weight times how far its own gradient exceeds their mean.
        mean = (d_mix * output).sum(axis=-1, keepdims=True)
        d_scores = (weights * (cpu_matmul(d_mix, v, transpose_b=True) - mean)).astype(dtype)

        skipped = ((0, 0), (0, 0), (0, all_keys.shape[2] - k.shape[2]), (0, 0))
        d_q.append(cpu_matmul(d_scores, k).reshape(batch, heads, -1, size))
        d_k += jnp.pad(cpu_matmul(d_scores, q, transpose_a=True), skipped)
        d_v += jnp.pad(cpu_matmul(weights, d_mix, transpose_a=True), skipped)
        start = stop
    d_all_q, d_k = jnp.concatenate(d_q, axis=2) * _scale(gradient), d_k * _scale(gradient)
    return d_all_q.astype(dtype), d_k.astype(dtype), d_v.astype(dtype), None


_attend.defvjp(_forward, _backward)


def _grouped(x: Heads, k: KVHeads) -> Grouped:
    return x.reshape(*k.shape[:2], -1, x.shape[-1])


def _scale(x: Array) -> float:
    return 1 / math.sqrt(x.shape[-1])
