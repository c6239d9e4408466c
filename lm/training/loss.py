"""Cross-entropy that never holds all the logits, which for GPT-2 outweigh all else in a step.

Tokens are taken a chunk at a time, and a chunk's gradients are computed while its logits are at
hand. They are written out, because autodiff would keep the logits in float32, pass over them some
ten times, and do both backward matmuls in float32.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lm.model.attention import MASKED


class Loss(NamedTuple):
    objective: Float[Array, ""]  # what is minimised: the cross-entropy, plus any z-loss
    cross_entropy: Float[Array, ""]  # for the log only: it has no gradient


@dataclass(frozen=True)
class LossSettings:
    real_ids: int  # Only these get probability.
    padded_ids: int  # The table is padded to this many rows.
    chunks: int = 1
    z_loss: float = 0.0  # the weight of log(Z)^2, which keeps logits from drifting (as in PaLM)


def summed_loss(
    settings: LossSettings,
    x: Float[Array, "rows time width"],
    table: Float[Array, "vocab width"],
    targets: Int[Array, "rows time"],
    scored: Bool[Array, "rows time"],
) -> Loss:
    """Over the scored tokens. Matmuls and logits have the type of `x`; the softmax is float32."""
    shape = (settings.chunks, -1)
    objective, cross_entropy = _over_chunks(
        settings,
        x.reshape(*shape, x.shape[-1]),
        table[: settings.real_ids],
        targets.reshape(shape),
        scored.reshape(shape),
    )
    return Loss(objective, jax.lax.stop_gradient(cross_entropy))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _over_chunks(
    settings: LossSettings, x: Array, table: Array, targets: Array, scored: Array
) -> Loss:
    return _forward(settings, x, table, targets, scored)[0]  # XLA drops the unused gradients.


def _forward(
    settings: LossSettings,
    xs: Float[Array, "chunks tokens width"],
    table: Float[Array, "ids width"],
    targets: Int[Array, "chunks tokens"],
    scored: Bool[Array, "chunks tokens"],
) -> tuple[Loss, tuple[Array, Array]]:
    dtype, exact = xs.dtype, table.dtype
    # A softmax ignores what all logits share. GPT-2's share about -100, where bfloat16's steps are
    # 0.5 wide, so the mean row is taken out before rounding.
    mean = table.mean(axis=0) if dtype != exact else jnp.zeros(table.shape[1], exact)
    padding = ((0, settings.padded_ids - len(table)), (0, 0))
    centred = jnp.pad((table - mean).astype(dtype), padding)
    ids = jnp.arange(settings.padded_ids)

    def chunk(for_table: Array, one: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        x, target, is_scored = one
        rounded = jnp.einsum("tw,vw->tv", x, centred)
        logits = jnp.where(ids < len(table), rounded.astype(exact), MASKED)
        log_sum = jax.lax.platform_dependent(  # Only a GPU is known to gain by the online form.
            logits, cuda=online_log_sum_exp, default=partial(jax.nn.logsumexp, axis=1)
        )
        losses = log_sum - jnp.take_along_axis(rounded, target[:, None], axis=1)[:, 0]
        log_z = log_sum + (x * mean).sum(axis=1)
        loss = Loss(
            jnp.where(is_scored, losses + settings.z_loss * log_z**2, 0).sum(),
            jnp.where(is_scored, losses, 0).sum(),
        )

        # log(Z)'s gradient is the softmax. The cross-entropy's is that, minus 1 at the target.
        for_log_z = jnp.where(is_scored, 2 * settings.z_loss * log_z, 0)[:, None]
        softmax = jnp.exp(logits - log_sum[:, None])
        for_logits = softmax * (1 + for_log_z) - (ids == target[:, None])
        for_logits = jnp.where(is_scored[:, None], for_logits, 0).astype(dtype)
        for_x = for_logits @ centred
        if settings.z_loss:
            for_x = (for_x + for_log_z * mean).astype(dtype)
        for_table += jnp.einsum("tv,tw->vw", for_logits, x, preferred_element_type=exact)
        return for_table, (loss, for_x)

    zeros = jnp.zeros(centred.shape, exact)
    for_table, (losses, for_xs) = jax.lax.scan(chunk, zeros, (xs, targets, scored))
    return jax.tree.map(jnp.sum, losses), (for_xs, for_table[: len(table)])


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
    for_xs, for_table = ((scale.objective * g).astype(g.dtype) for g in gradients)
    return for_xs, for_table, None, None


_over_chunks.defvjp(_forward, _backward)
