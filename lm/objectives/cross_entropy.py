"""Cross-entropy that never holds all the logits, which for GPT-2 outweigh all else in a step.

Tokens are taken a chunk at a time, and a chunk's gradients are computed while its logits are at
hand. They are written out, because autodiff would keep the logits in float32, pass over them some
ten times, and do both backward matmuls in float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from lm.model.attention import MASKED
from lm.model.products import matmul


class Loss(NamedTuple):
    total: Float[Array, ""]  # what is minimised, with any auxiliary loss such as the z-loss
    logged: Float[Array, ""]  # what is reported, without it


Chunk = tuple[Array, Loss, Array]  # the embedding's gradient, the loss, and the gradient of x


@dataclass(frozen=True)
class LossSettings:
    real_ids: int  # Only these get probability.
    padded_ids: int  # The embedding is padded to this many rows.
    chunks: int = 1
    z_loss: float = 0.0  # the weight of log(Z)^2, which keeps logits from drifting (as in PaLM)
    # Where many tokens are not scored, a chunk is compiled at this many sizes, to leave those out.
    sizes: int = 0
    trains_embedding: bool = True
    smoothing: float = 0.0  # the share of a target's probability that is spread over all ids
    dtype: jnp.dtype | None = None  # of the matmuls' operands, if that is not the type of x


def cross_entropy(
    settings: LossSettings,
    x: Float[Array, "rows time width"],
    embedding: Float[Array, "vocab width"],
    targets: Int[Array, "rows time"],
    loss_mask: Shaped[Array, "rows time"],
) -> Loss:
    """The weighted sum of -log p(target). Logits have the type of `x`; the softmax is float32."""
    shape = (settings.chunks, -1)
    if settings.sizes:  # The scored tokens go first.
        order = jnp.argsort(loss_mask.ravel() == 0, stable=True)
        x = x.reshape(len(order), -1).at[order].get(unique_indices=True, mode="promise_in_bounds")
        targets, loss_mask = jnp.ravel(targets)[order], jnp.ravel(loss_mask)[order]
    total, logged = _over_chunks(
        settings,
        x.reshape(*shape, x.shape[-1]),
        embedding[: settings.real_ids],
        targets.reshape(shape),
        loss_mask.reshape(shape),
    )
    return Loss(total, jax.lax.stop_gradient(logged))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _over_chunks(
    settings: LossSettings, x: Array, embedding: Array, targets: Array, loss_mask: Array
) -> Loss:
    loss, _ = _forward(settings, x, embedding, targets, loss_mask)  # XLA drops what is not used.
    return loss


def _forward(
    settings: LossSettings,
    xs: Float[Array, "chunks tokens width"],
    embedding: Float[Array, "ids width"],
    targets: Int[Array, "chunks tokens"],
    loss_mask: Shaped[Array, "chunks tokens"],
) -> tuple[Loss, tuple[Array, Array]]:
    dtype = xs.dtype if settings.dtype is None else settings.dtype
    exact = embedding.dtype
    # A softmax ignores what all logits share. GPT-2's share about -100, where bfloat16's steps are
    # 0.5 wide, so the mean row is taken out before rounding.
    mean = embedding.mean(axis=0) if dtype != exact else jnp.zeros(embedding.shape[1], exact)
    padding = ((0, settings.padded_ids - len(embedding)), (0, 0))
    centred = jnp.pad((embedding - mean).astype(dtype), padding)
    smoothing = settings.smoothing
    mean_row = centred.sum(axis=0, dtype=exact) / len(embedding)

    def chunk(x: Array, target: Array, weights: Array) -> Chunk:
        narrow = x.astype(dtype)
        rounded = matmul(narrow, centred, x.dtype, transpose_b=True)
        logits = rounded.astype(exact)
        ids = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1)
        if settings.padded_ids > len(embedding):
            logits = jnp.where(ids < len(embedding), logits, MASKED)
        log_sum = jax.lax.platform_dependent(  # Only a GPU is known to gain by the online form.
            logits, cuda=online_log_sum_exp, default=partial(jax.nn.logsumexp, axis=1)
        )
        losses = log_sum - jnp.take_along_axis(rounded, target[:, None], axis=1)[:, 0]
        log_z = log_sum + (x * mean).sum(axis=1)
        total, wanted = losses + settings.z_loss * log_z**2, ids == target[:, None]
        if smoothing:  # Label smoothing (Szegedy et al. 2016): no token is worth being sure of.
            total += smoothing * (log_sum - (x * mean_row).sum(axis=1) - losses)
            wanted = (1 - smoothing) * wanted.astype(exact) + smoothing / len(embedding)
        loss = Loss(*(_weighted(each, weights).sum() for each in (total, losses)))

        # log(Z)'s gradient is the softmax. The cross-entropy's is that, minus what was wanted.
        d_log_z = (2 * settings.z_loss * log_z)[:, None]
        softmax = jnp.exp(logits - log_sum[:, None])
        d_logits = softmax * (1 + d_log_z) - wanted
        d_logits = _weighted(d_logits, weights[:, None]).astype(dtype)
        d_x = matmul(d_logits, centred, x.dtype)
        if settings.z_loss:
            d_x = (d_x + _weighted(d_log_z, weights[:, None]) * mean).astype(x.dtype)
        if not settings.trains_embedding:
            return jnp.zeros((), exact), loss, d_x
        return matmul(d_logits, narrow, exact, transpose_a=True), loss, d_x

    def add_chunk(d_embedding: Array, one: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        more, *results = _on_scored(chunk, settings.sizes, *one) if settings.sizes else chunk(*one)
        return d_embedding + more, results

    zeros = jnp.zeros(centred.shape if settings.trains_embedding else (), exact)
    d_embedding, (losses, d_xs) = jax.lax.scan(add_chunk, zeros, (xs, targets, loss_mask))
    d_embedding = jnp.broadcast_to(d_embedding, centred.shape)[: len(embedding)]
    return jax.tree.map(jnp.sum, losses), (d_xs, d_embedding)


def _on_scored(
    chunk: Callable[..., Chunk], sizes: int, x: Array, targets: Array, weights: Array
) -> Chunk:
    """Runs `chunk` on the shortest of several lengths that holds the scored tokens."""
    step = -(-len(x) // sizes)

    def on_first(count: int) -> Chunk:
        d_embedding, loss, d_x = chunk(x[:count], targets[:count], weights[:count])
        return d_embedding, loss, jnp.pad(d_x, ((0, len(x) - len(d_x)), (0, 0)))

    def on_none() -> Chunk:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(partial(on_first, step)))  # type: ignore[no-any-return]

    branches: list[Any] = [on_none, *(partial(on_first, n * step) for n in range(1, sizes + 1))]
    return jax.lax.switch(-(-jnp.count_nonzero(weights) // step), branches)  # type: ignore[no-any-return]


def _weighted(x: Array, weights: Array) -> Array:
    """Padding has the weight 0, which must also hide a NaN."""
    return jnp.where(weights, x if weights.dtype == bool else x * weights, 0)


def online_log_sum_exp(logits: Float[Array, "tokens ids"]) -> Float[Array, " tokens"]:
    """The maximum and the sum in one pass, not two (Milakov and Gimelshein 2018)."""

    def join(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        shrink = jnp.exp(-jnp.abs(a[0] - b[0]))
        total = jnp.where(a[0] > b[0], a[1] + shrink * b[1], shrink * a[1] + b[1])
        return jnp.maximum(a[0], b[0]), total

    start = (jnp.array(MASKED, logits.dtype), jnp.zeros((), logits.dtype))
    most, total = jax.lax.reduce((logits, jnp.ones_like(logits)), start, join, (1,))
    return jnp.add(most, jnp.log(total))


def _backward(
    _: LossSettings, gradients: tuple[Array, Array], scale: Loss
) -> tuple[Array, Array, None, None]:
    d_xs, d_embedding = ((scale.total * g).astype(g.dtype) for g in gradients)
    return d_xs, d_embedding, None, None


_over_chunks.defvjp(_forward, _backward)
