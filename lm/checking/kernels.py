"""Single operations, in values and gradients: a float32 matmul, attention, and the loss."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lm.checking.measures import Finding, Gap, Inapplicable, limit_of, relative_error
from lm.checking.rig import GPT2_IDS, ROWS, Rig, random_weights
from lm.config.geometry import MaskKind
from lm.model.attention import Attend, Heads, attend
from lm.model.kernels import choose_kernel, find_kernel
from lm.model.layers import NO_DROPOUT
from lm.model.masks import CAUSAL, Mask
from lm.model.parameters import FLOAT32
from lm.model.similarity import scaled_dot
from lm.objectives import objective_of
from lm.runtime.devices import true_precision
from lm.training.forward import TrainingForward
from lm.training.parallel.base import StepContext

MATMUL_ROUNDINGS = 4
ATTENTION_ROUNDINGS = {
    "the output": 8,
    # FlashAttention takes a term of this from the rounded output. That is large for a text's first
    # few tokens, whose gradient is a small difference.
    "the queries' gradient": 24,
    "the keys' gradient": 8,
    "the values' gradient": 8,
}
LOSS_ROUNDINGS = 2
LOGIT_SPREAD = 2  # their standard deviation, at which a few ids get much of the probability
LOSS_GRADIENT_ROUNDINGS = 10


def check_float32(rig: Rig) -> Finding:
    """All other checks rest on this: an accelerator must not round the plain side's matmuls."""
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    with true_precision(FLOAT32, rig.devices[0].platform):
        product = jnp.matmul(a, b)
    error = relative_error(product, a.astype(np.float64) @ b)
    gap = Gap("the product", error, limit_of(MATMUL_ROUNDINGS, FLOAT32))
    return Finding("a matmul, against float64", [gap])


class AttentionCase(NamedTuple):
    kind: MaskKind  # by which a kernel is chosen
    settings: Mapping[str, Any] = {}


ATTENTION_CASES = {
    "causal": AttentionCase("causal"),
    "documents": AttentionCase("documents"),
    "padding": AttentionCase("padding"),
    "dense": AttentionCase("dense"),
    "cross": AttentionCase("documents"),
    "grouped heads": AttentionCase("causal", {"model.kv_heads": 2, "model.head_size": 128}),
}


def check_attention(case: str, rig: Rig) -> Finding:
    kind, settings = ATTENTION_CASES[case]
    config = rig.config({"model.heads": 4, "model.context": 1024, **settings})
    layout, model = rig.layout(config), config.model
    geometry = replace(layout.geometry, mask=kind)
    name, _ = choose_kernel(config, geometry, rig.devices[0], layout.dtype)

    time, random = model.context, np.random.default_rng(0)
    mask, is_used = _mask_of(case, time)
    q, k, v, cotangent = (
        random.standard_normal((ROWS, heads, time, model.head_width)).astype(layout.dtype)
        for heads in (model.heads, model.key_heads, model.key_heads, model.heads)
    )
    # Both sides get the same rounded inputs, so all that differs is their arithmetic.
    wide = [x.astype(FLOAT32) for x in (q, k, v, cotangent)]
    matrix = np.broadcast_to(mask.matrix(time, time), (ROWS, time, time))  # One program serves all.
    with true_precision(FLOAT32, layout.platform):
        expected = _plain_attention(Mask(dense=matrix), is_used, *wide)
    if name == "plain" and layout.dtype == FLOAT32:
        raise Inapplicable("it is plain and in float32 here")
    with true_precision(layout.dtype, layout.platform):
        found = jax.jit(partial(_attention, find_kernel(name)))(mask, is_used, q, k, v, cotangent)

    errors = map(relative_error, found, expected)
    gaps = [
        Gap(quantity, error, limit_of(roundings, layout.dtype))
        for (quantity, roundings), error in zip(ATTENTION_ROUNDINGS.items(), errors, strict=True)
    ]
    return Finding(f"{name} in {layout.dtype}", gaps)


def _mask_of(case: str, time: int) -> tuple[Mask, Bool[np.ndarray, "rows time"]]:
    """The mask, and the queries that are no padding. Rows differ, and texts end within blocks."""

    def numbered(*ends_by_row: list[float]) -> Any:
        shares = np.arange(time) / time
        return np.array([np.searchsorted(ends, shares) + 1 for ends in ends_by_row], np.int32)

    documents, everywhere = numbered([0.1, 0.83], [0.47, 0.48]), np.ones((ROWS, time), bool)
    if case == "documents":
        return Mask(causal=True, segment_ids=documents), everywhere
    if case == "padding":
        is_text = numbered([0.7], []) == 1
        return Mask(segment_ids=is_text.astype(np.int32), only_padding=True), is_text
    if case == "dense":
        scattered = np.random.default_rng(0).random((ROWS, time, time)) < 0.3
        return Mask(dense=scattered | np.eye(time, dtype=bool)), everywhere
    if case == "cross":  # Three sources, and then padding, whose id is 0.
        sources = numbered([0.3, 0.6, 0.9], [0.05, 0.4, 0.77]) % 4
        return Mask(segment_ids=documents, key_segment_ids=sources), everywhere
    return CAUSAL, everywhere


def _attention(
    kernel: Attend, mask: Mask, is_used: Bool[Array, "rows time"], *arrays: Heads
) -> tuple[Array, ...]:
    """The output, and the gradients of q, k and v. The last array is the output's gradient."""

    def output(q: Heads, k: Heads, v: Heads) -> Heads:
        heads = kernel(q, k, v, mask, NO_DROPOUT, scaled_dot)
        return jnp.where(is_used[:, None, :, None], heads, 0)

    heads, backward = jax.vjp(output, *arrays[:3])
    return heads, *backward(arrays[3])


_plain_attention = jax.jit(partial(_attention, attend))


def check_loss(rig: Rig, *, has_prompts: bool) -> Finding:
    """Over GPT-2's vocabulary. After prompts, only the scored tokens get logits."""
    own = {"model.layers": 1, "model.vocab_size": GPT2_IDS, "model.tied_head": True}
    config = rig.config(own | {"train.loss_chunks": 4, "data.answers_only": has_prompts})
    layout, weights = rig.layout(config), random_weights(config.model)
    context = StepContext(config, layout, objective_of(config))
    table = LOGIT_SPREAD * weights.pop("tokens.embedding")
    random, shape = np.random.default_rng(0), (ROWS, config.sequence_length)
    hidden = random.standard_normal((*shape, config.model.width)).astype(layout.activation_dtype)
    targets = random.integers(len(table), size=shape, dtype=np.int32)
    scored = random.random(shape) < (0.4 if has_prompts else 0.9)

    def chunked(hidden: Array, table: Array, *labels: Array) -> Array:
        model = TrainingForward(context, {**weights, "tokens.embedding": table})  # type: ignore[dict-item]
        return model.cross_entropy(hidden, *labels).total

    with true_precision(FLOAT32, layout.platform):
        plain = _plain_loss(hidden.astype(FLOAT32), table, targets, scored, config.train.z_loss)
    with true_precision(layout.dtype, layout.platform):
        loss, gradients = jax.jit(jax.value_and_grad(chunked, (0, 1)))(
            hidden, table, targets, scored
        )

    gaps = [Gap("the loss", relative_error(loss, plain[0]), limit_of(LOSS_ROUNDINGS, layout.dtype))]
    limit = limit_of(LOSS_GRADIENT_ROUNDINGS, layout.dtype)
    for of, found, expected in zip(("input", "embedding"), gradients, plain[1], strict=True):
        gaps.append(Gap(f"the {of}'s gradient", relative_error(found, expected), limit))
    return Finding(f"in chunks, in {layout.dtype}", gaps)


@jax.jit
@partial(jax.value_and_grad, argnums=(0, 1))
def _plain_loss(
    hidden: Float[Array, "rows time width"],
    table: Float[Array, "ids width"],
    targets: Int[Array, "rows time"],
    scored: Bool[Array, "rows time"],
    z_loss: float,
) -> Float[Array, ""]:
    logits = hidden @ table.T
    log_z = jax.nn.logsumexp(logits, axis=-1)
    losses = log_z - jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return jnp.sum(scored * (losses + z_loss * log_z**2))
