"""Cross-entropy that never holds all the logits, which for GPT-2 outweigh all else in a step."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from lm.model.attention import MASKED
from lm.training.sharing import Sharing

Chunk = tuple[Int[Array, "rows time"], Bool[Array, "rows time"]]  # targets, and which are scored
Loss = Callable[[Array, Array, Chunk], Float[Array, ""]]


def summed_cross_entropy(
    x: Float[Array, "rows time width"],
    table: Float[Array, "vocab width"],
    targets: Int[Array, "rows time"],
    scored: Bool[Array, "rows time"],
    *,
    real_ids: int,
    padded_ids: int,
    chunks: int,
    sharing: Sharing,
) -> Float[Array, ""]:
    """The table is padded to `padded_ids` rows, and only the first `real_ids` get probability."""
    table = jnp.pad(table, ((0, padded_ids - len(table)), (0, 0)))

    def loss(x: Array, table: Array, chunk: Chunk) -> Float[Array, ""]:
        x = x.reshape(-1, x.shape[-1])
        logits = jnp.einsum("tw,vw->tv", x, table, preferred_element_type=jnp.float32)
        logits = sharing.by_rows(logits, split_columns=True)
        if real_ids < padded_ids:
            logits = jnp.where(jnp.arange(padded_ids) < real_ids, logits, MASKED)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, chunk[0].ravel())
        return jnp.where(chunk[1].ravel(), losses, 0).sum()

    if chunks == 1:
        return loss(x, table, (targets, scored))

    def cut(array: Array) -> Array:  # along time, since devices may share out the rows
        return array.reshape(len(array), chunks, -1, *array.shape[2:]).swapaxes(0, 1)

    return _chunk_by_chunk(loss)(cut(x), table, (cut(targets), cut(scored)))


def _chunk_by_chunk(loss: Loss) -> Loss:
    """Takes each chunk's gradients while its logits are at hand, so none is computed twice."""

    @jax.custom_vjp
    def total(xs: Array, table: Array, chunks: Chunk) -> Float[Array, ""]:
        return jnp.sum(jax.lax.map(lambda one: loss(one[0], table, one[1]), (xs, chunks)))

    def forward(xs: Array, table: Array, chunks: Chunk) -> tuple[Array, tuple[Array, Array]]:
        def add(so_far: Array, one: tuple[Array, Chunk]) -> tuple[Array, tuple[Array, Array]]:
            value, (for_x, for_table) = jax.value_and_grad(loss, (0, 1))(one[0], table, one[1])
            return so_far + for_table, (value, for_x)

        values: Array
        for_xs: Array
        for_table, (values, for_xs) = jax.lax.scan(add, jnp.zeros(table.shape), (xs, chunks))
        return values.sum(), (for_xs, for_table)

    def backward(gradients: tuple[Array, Array], scale: Array) -> tuple[Array, Array, None]:
        for_xs, for_table = ((scale * g).astype(gradients[0].dtype) for g in gradients)
        return for_xs, for_table, None

    total.defvjp(forward, backward)
    return total
