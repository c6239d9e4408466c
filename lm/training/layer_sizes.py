"""For `log.layers`: how large each layer's gradient, update and activations are in a step.

Everything here is a square, since squares add up over parameters, micro-batches and devices. With
the setting off, each result is an empty dict, which leaves nothing in the compiled step.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Shaped

from lm.config.model import ModelConfig
from lm.model.parameters import Parameters
from lm.model.side_inputs import Collected, OutputSize
from lm.model.sizes import layer_depths, layer_of
from lm.training.auxiliary import stacked_by_layer, summed_over_rows
from lm.training.parallel.base import StepContext

ByLayer = dict[str, Float[Array, " depth"]]  # by the kind of layer, as in "blocks.*.attention"


class SquaredSizes(NamedTuple):
    gradient: ByLayer  # summed over the layer's parameters, before clipping
    update: ByLayer  # the same, of the change in them
    activation: ByLayer  # averaged over the layer's output


def squared_sizes(
    context: StepContext,
    activations: ByLayer,
    gradients: Parameters,
    before: Parameters,
    after: Parameters,
) -> SquaredSizes:
    """The last three are this device's shards."""
    if not context.config.log.layers:
        return SquaredSizes({}, {}, {})
    # Reading the optimizer's own updates could change how XLA fuses them, and so how they round.
    # A spike might then not come again in a replay.
    change = optax.tree.sub(after, before)
    return SquaredSizes(_by_layer(context, gradients), _by_layer(context, change), activations)


def _by_layer(context: StepContext, shards: Parameters) -> ByLayer:
    """A layer that trains nothing gets 0."""
    model = context.config.model
    sums = {kind: [jnp.zeros(())] * count for kind, count in layer_depths(model).items()}
    stacked: ByLayer = {}
    for name, squares in context.collectives.squared_norms(shards).items():
        kind, depth = layer_of(model, name)
        if depth is None:
            stacked[kind] = stacked.get(kind, 0) + squares
        else:
            sums[kind][depth] += squares
    return {kind: stacked[kind] if kind in stacked else jnp.stack(sums[kind]) for kind in sums}


def summed_activations(
    model: ModelConfig, collected: Sequence[Collected], loss_mask: Shaped[Array, "rows ..."]
) -> ByLayer:
    """Over a micro-batch's rows. If a layer ran in several passes, it gets their mean."""
    by_kind = defaultdict(list)
    for each in collected:  # They come in the order in which they ran.
        if isinstance(each, OutputSize):
            by_kind[each.layer].append(each.mean_square)
    if not by_kind:
        return {}
    sums, rows = {}, len(loss_mask)
    for kind, count in layer_depths(model).items():
        by_layer = stacked_by_layer(by_kind[kind] or [jnp.zeros((count, rows))], rows)
        sums[kind] = summed_over_rows(by_layer.reshape(-1, count, rows).mean(axis=0), loss_mask)
    return sums
