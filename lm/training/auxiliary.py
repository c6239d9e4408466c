"""Adding up the auxiliary losses and statistics that a model's layers return."""

from collections import defaultdict
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from lm.errors import UserError
from lm.model.side_inputs import Auxiliary

AUXILIARY_LOSS = "auxiliary_loss"
LayerStatistics = dict[str, Float[Array, ""]]


def summed_auxiliaries(
    auxiliaries: Sequence[Auxiliary], loss_mask: Shaped[Array, "rows ..."]
) -> LayerStatistics:
    """Each statistic, and the loss under `AUXILIARY_LOSS`, summed over a micro-batch's rows.

    A row counts once for each of its scored tokens, as it does in the main loss. So dividing by the
    batch's scored tokens gives a mean in which padding rows have no part.
    """
    by_name = defaultdict(list)
    for auxiliary in auxiliaries:
        if AUXILIARY_LOSS in auxiliary.statistics:
            raise UserError(f"A layer's statistic cannot be named {AUXILIARY_LOSS}.")
        if auxiliary.loss is not None:
            by_name[AUXILIARY_LOSS].append(auxiliary.loss)
        for name, values in auxiliary.statistics.items():
            by_name[name].append(values)

    rows, sums = len(loss_mask), {}
    for name, parts in by_name.items():
        if any(part.shape[-1] != rows for part in parts):
            raise UserError(
                "The model's layers have an auxiliary loss or statistics, so each call of "
                "hidden_states must have the batch's own rows. Call it once for each array of them."
            )
        by_layer = jnp.vstack(parts, dtype=jnp.float32)
        by_row = by_layer.sum(axis=0) if name == AUXILIARY_LOSS else by_layer.mean(axis=0)
        weights = loss_mask.reshape(rows, -1).sum(axis=1, dtype=jnp.float32)
        sums[name] = jnp.where(weights != 0, weights * by_row, 0).sum()
    return sums
