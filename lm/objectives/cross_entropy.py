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


class Loss(NamedTuple):
    total: Float[Array, ""]  # what is minimised, with any auxiliary loss such as the z-loss
    logged: Float[Array, ""]  # what is reported, without it


@dataclass(frozen=True)
class LossSettings:
    real_ids: int  # Only these get probability.
    padded_ids: int  # The embedding is padded to this many rows.
    chunks: int = 1
    z_loss: float = 0.0  # the weight of log(Z)^2, which keeps logits from drifting (as in PaLM)
    is_sparse: bool = False  # Many tokens are not scored, so it pays to leave them out.
    trains_embedding: bool = True


def cross_entropy(
    settings: LossSettings,
    x: Float[Array, "rows time width"],
    embedding: Float[Array, "vocab width"],
    targets: Int[Array, "rows time"],
    loss_mask: Shaped[Array, "rows time"],
) -> Loss:
    """The weighted sum of -log p(target). Logits have the type of `x`; the softmax is float32."""
    shape = (settings.chunks, -1)
    if settings.is_sparse:  # The scored tokens go first, and the chunks after them are skipped.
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
    dtype, exact = xs.dtype, embedding.dtype
    # A softmax ignores what all logits share. GPT-2's share about -100, where bfloat16's steps are
    # 0.5 wide, so the mean row is taken out before rounding.
    mean = embedding.mean(axis=0) if dtype != exact else jnp.zeros(embedding.shape[1], exact)
    padding = ((0, settings.padded_ids - len(embedding)), (0, 0))
    centred = jnp.pad((embedding - mean).astype(dtype), padding)
    ids = jnp.arange(settings.padded_ids)

    def chunk(d_embedding: Array, one: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        x, target, weights = one
        rounded = jnp.einsum("tw,vw->tv", x, centred)
        logits = jnp.where(ids < len(embedding), rounded.astype(exact), MASKED)
        log_sum = jax.lax.platform_dependent(  # Only a GPU is known to gain by the online form.
            logits, cuda=online_log_sum_exp, default=partial(jax.nn.logsumexp, axis=1)
        )
        losses = log_sum - jnp.take_along_axis(rounded, target[:, None], axis=1)[:, 0]
        log_z = log_sum + (x * mean).sum(axis=1)
        both = losses + settings.z_loss * log_z**2, losses
        loss = Loss(*(_weighted(each, weights).sum() for each in both))

        # log(Z)'s gradient is the softmax. The cross-entropy's is that, minus 1 at the target.
        d_log_z = (2 * settings.z_loss * log_z)[:, None]
        softmax = jnp.exp(logits - log_sum[:, None])
        d_logits = softmax * (1 + d_log_z) - (ids == target[:, None])
        d_logits = _weighted(d_logits, weights[:, None]).astype(dtype)
        d_x = d_logits @ centred
        if settings.z_loss:
            d_x = (d_x + _weighted(d_log_z, weights[:, None]) * mean).astype(dtype)
        if settings.trains_embedding:
            d_embedding += jnp.einsum("tv,tw->vw", d_logits, x, preferred_element_type=exact)
        return d_embedding, (loss, d_x)

    zeros = jnp.zeros(centred.shape, exact)
    each = xs, targets, loss_mask
    if settings.is_sparse:
        d_embedding, (losses, d_xs) = _scan_first(chunk, zeros, each, loss_mask.any(axis=1).sum())
    else:
        d_embedding, (losses, d_xs) = jax.lax.scan(chunk, zeros, each)
    return jax.tree.map(jnp.sum, losses), (d_xs, d_embedding[: len(embedding)])


def _scan_first(function: Callable[[Array, Any], Any], start: Array, xs: Any, count: Array) -> Any:
    """`jax.lax.scan` over the first `count` of `xs`. The other results are zeros."""

    def step(n: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
        carry, y = function(state[0], jax.tree.map(lambda x: x[n], xs))
        return carry, jax.tree.map(lambda ys, new: ys.at[n].set(new), state[1], y)

    _, shapes = jax.eval_shape(partial(jax.lax.scan, function), start, xs)
    return jax.lax.fori_loop(0, count, step, (start, jax.tree.map(jnp.zeros_like, shapes)))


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
