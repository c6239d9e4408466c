"""Adding up the auxiliary losses and statistics that a model's layers return."""

from collections import defaultdict
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from lm.errors import UserError
from lm.model.side_inputs import Auxiliary, Collected

AUXILIARY_LOSS = "auxiliary_loss"
LayerStatistics = dict[str, Float[Array, ""]]


def summed_auxiliaries(
    collected: Sequence[Collected], loss_mask: Shaped[Array, "rows ..."]
) -> LayerStatistics:
    """Each statistic, and the loss under `AUXILIARY_LOSS`, summed over a micro-batch's rows."""
    by_name = defaultdict(list)
    for auxiliary in (each for each in collected if isinstance(each, Auxiliary)):
        if AUXILIARY_LOSS in auxiliary.statistics:
            raise UserError(f"A layer's statistic cannot be named {AUXILIARY_LOSS}.")
        if auxiliary.loss is not None:
            by_name[AUXILIARY_LOSS].append(auxiliary.loss)
        for name, values in auxiliary.statistics.items():
            by_name[name].append(values)

    sums = {}
    for name, parts in by_name.items():
        by_layer = stacked_by_layer(parts, len(loss_mask))
        by_row = by_layer.sum(axis=0) if name == AUXILIARY_LOSS else by_layer.mean(axis=0)
        sums[name] = summed_over_rows(by_row, loss_mask)
    return sums


def stacked_by_layer(parts: Sequence[Array], rows: int) -> Float[Array, "layers rows"]:
    """A part is one layer's, or from a scan, several layers'."""
    if any(part.shape[-1] != rows for part in parts):
        raise UserError(
            "The model's layers have an auxiliary loss or statistics, or log.layers is on, so each "
            "call of hidden_states must have the batch's own rows. Call it once for each array of "
            "them."
        )
    return jnp.vstack(parts, dtype=jnp.float32)


def summed_over_rows(
    values: Float[Array, "*layers rows"], loss_mask: Shaped[Array, "rows ..."]
) -> Float[Array, "*layers"]:
    """A row counts once for each of its scored tokens, as it does in the main loss.

    So dividing by the batch's scored tokens gives a mean in which padding rows have no part.
    """
    weights = loss_mask.reshape(len(loss_mask), -1).sum(axis=1, dtype=jnp.float32)
    return jnp.where(weights != 0, weights * values, 0).sum(axis=-1)
