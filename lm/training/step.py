"""One step of training: the loss of a batch, its gradient, and an update of the weights.

These are pure functions. Under `jax.pmap`, each device runs them on its shard of the batch, and
the results meet in `collectives`. On a mesh they see the whole batch, and the compiler shards it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from lm.data.batches import Batch
from lm.errors import UserError
from lm.model.layers import NO_DROPOUT, Dropout
from lm.model.parameters import Parameters
from lm.objectives.base import Objective
from lm.optimizers import optimizer_of
from lm.training.auxiliary import AUXILIARY_LOSS, LayerStatistics, summed_auxiliaries
from lm.training.forward import TrainingForward
from lm.training.layer_sizes import ByLayer, SquaredSizes, squared_sizes, summed_activations
from lm.training.optimizer import build_optimizer, with_fast_tokens
from lm.training.parallel.base import StepContext
from lm.training.parallel.collectives import Tree, map_named
from lm.training.schedule import build_schedule
from lm.training.state import REFERENCE, TrainState, is_of_the_base

Scalar = Float[Array, ""]
OfLayers = tuple[LayerStatistics, ByLayer]  # their statistics, and their activations' sizes


class StepMetrics(NamedTuple):
    loss: Scalar  # the mean, in nats
    bits_per_byte: Scalar
    gradient_norm: Scalar
    rate_scale: Scalar  # the share of the peak learning rates
    applied: Bool[Array, ""]
    statistics: LayerStatistics  # that the model's layers return, if any do
    sizes: SquaredSizes  # of each layer, under `log.layers`


def initial_state(objective: Objective, parameters: Parameters) -> TrainState:
    def trains(name: str) -> bool:  # In a scan, one array holds all layers, named by a *.
        layers = range(objective.config.model.copies_of(name))
        answers = {objective.trains(name.replace("*", str(n))) for n in layers}
        if len(answers) > 1:
            raise UserError(f"A scan cannot freeze only some of {name}. Set train.scan=false.")
        return answers.pop()

    trained = {name: value for name, value in parameters.items() if trains(name)}
    frozen = {name: value for name, value in parameters.items() if name not in trained}
    if objective.config.lora.rank and (own := sorted(filter(is_of_the_base, trained))):
        raise UserError(f"LoRA keeps its base as it is, and the objective trains {own[0]}.")
    if objective.needs_reference and not objective.config.lora.rank:
        frozen |= {REFERENCE + name: value.copy() for name, value in parameters.items()}
    return TrainState(trained, build_optimizer(objective.config).init(trained), frozen)


def train_step(
    context: StepContext,
    state: TrainState,
    batch: Batch,
    step: Int[Array, ""],
    scale: Scalar | None = None,
) -> tuple[TrainState, StepMetrics]:
    """`step` counts from 1. The batch's arrays are [microbatches, rows, ...].

    `scale` is the schedule's share of the peak rates. Given that, nothing here may depend on
    `train.steps`, since `--minutes` decides those after compiling.
    """
    config, layout, _, collectives = context
    tokens, text_bytes = _counts(context, batch)
    loss, of_layers, gradients = _loss_and_gradients(context, state, batch, step, tokens)
    statistics, activations = of_layers

    # Gradient clipping: a freak batch may choose the direction of a step, but not its length.
    norm = collectives.global_norm(gradients)
    clip_norm = config.optimizer.clip_norm
    shrink = jnp.minimum(1, clip_norm / norm) if clip_norm else 1

    # If the optimizer's state is sharded, each device updates its own shard of each parameter.
    shards = map_named(collectives.shard, state.parameters)
    if scale is None:
        scale = jnp.asarray(build_schedule(config.optimizer, config.train.steps)(step - 1))

    def update() -> tuple[Parameters, optax.OptState]:
        """The optimizer turns gradients into updates, and the schedule says how much to take."""
        gains = optimizer_of(config.optimizer).gains_from_bfloat16_on_a_cpu
        dtype = layout.dtype if gains else layout.activation_dtype
        optimizer = build_optimizer(config, collectives, dtype)
        clipped = optax.tree.scale(shrink, gradients)
        updates, opt_state = optimizer.update(
            clipped, state.optimizer, shards, step=step, rate_scale=scale
        )
        updates = with_fast_tokens(config.optimizer, updates, state.parameters, collectives)
        return optax.apply_updates(shards, optax.tree.scale(scale, updates)), opt_state

    # One NaN would spread to every weight and never leave, so such a step changes nothing.
    applied = jnp.isfinite(loss) & jnp.isfinite(norm)
    updated, opt_state = _only_if(applied, update, (shards, state.optimizer), layout.platform)
    state = TrainState(map_named(collectives.all_gather, updated), opt_state, state.frozen)
    bits_per_byte = loss * tokens / text_bytes / jnp.log(2)
    sizes = squared_sizes(context, activations, gradients, shards, updated)
    return state, StepMetrics(loss, bits_per_byte, norm, scale, applied, statistics, sizes)


def _only_if(condition: Bool[Array, ""], new: Callable[[], Tree], old: Tree, platform: str) -> Tree:
    """A GPU would wait for its host at a branch. A CPU would copy the state in order to select."""
    if platform == "cpu":
        return jax.lax.cond(condition, new, lambda: old)  # type: ignore[no-any-return]
    return optax.tree.where(condition, new(), old)  # type: ignore[no-any-return]


def _loss_and_gradients(
    context: StepContext, state: TrainState, batch: Batch, step: Array, tokens: Array
) -> tuple[Scalar, OfLayers, Parameters]:
    """Of the mean loss over the whole batch, which has `tokens` scored tokens on all devices."""
    config, _, objective, collectives = context
    step_key = jax.random.fold_in(jax.random.key(config.train.seed), step)

    def loss_fn(parameters: Parameters, microbatch: Batch) -> tuple[Scalar, Any]:
        # A row's dropout depends on its place in the batch, not on the device that it landed on.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, microbatch["example_index"])
        model = TrainingForward(context, parameters | state.frozen)
        drops = config.model.dropout or config.model.attention_dropout
        dropout = Dropout(config.model.dropout, keys) if drops else NO_DROPOUT
        loss = model.checked(objective.summed_loss(model, microbatch, dropout))
        # Dividing by the whole batch's count makes the micro-batches' shares add up to its mean.
        total, logged = loss.total / tokens, loss.logged / tokens
        sums = summed_auxiliaries(model.collected, microbatch["loss_mask"])
        squares = summed_activations(config.model, model.collected, microbatch["loss_mask"])
        statistics, sizes = jax.tree.map(lambda x: x / tokens, (sums, squares))
        if AUXILIARY_LOSS in statistics:
            total += statistics[AUXILIARY_LOSS]
        return total, (logged, (statistics, sizes))

    def share(microbatch: Batch) -> tuple[tuple[Scalar, Parameters], OfLayers]:
        gradients, (loss, of_layers) = jax.grad(loss_fn, has_aux=True)(state.parameters, microbatch)
        return (loss, gradients), of_layers

    def accumulate(sums: tuple[Scalar, Parameters], microbatch: Batch) -> tuple[Any, OfLayers]:
        more, of_layers = share(microbatch)
        return optax.tree.add(sums, more), of_layers

    if len(batch["example_index"]) == 1:
        (loss, gradients), of_layers = share(jax.tree.map(lambda x: x[0], batch))
    else:  # Gradient accumulation: only one micro-batch's activations are in memory at a time.
        zeros = jnp.zeros(()), optax.tree.zeros_like(state.parameters)
        (loss, gradients), by_microbatch = jax.lax.scan(accumulate, zeros, batch)
        of_layers = jax.tree.map(lambda x: x.sum(axis=0), by_microbatch)
    # Data parallelism: the devices' shares add up in the same way.
    loss, of_layers = collectives.all_reduce((loss, of_layers))
    return loss, of_layers, map_named(collectives.reduce_scatter, gradients)


def eval_step(context: StepContext, parameters: Parameters, batch: Batch) -> tuple[Array, ...]:
    """The summed loss of the scored tokens, their number, and the bytes that they spell."""
    # On a CPU, this makes it float32, as scores are.
    context = context._replace(
        layout=replace(context.layout, dtype=context.layout.activation_dtype)
    )

    def loss(microbatch: Batch) -> Scalar:
        model = TrainingForward(context, parameters)
        return context.objective.summed_loss(model, microbatch, NO_DROPOUT).logged

    return context.collectives.all_reduce(jax.lax.map(loss, batch).sum()), *_counts(context, batch)


def _counts(context: StepContext, batch: Batch) -> tuple[Array, Array]:
    counts = jnp.sum(batch["loss_mask"]), jnp.sum(batch.get("text_bytes", 0))
    return context.collectives.all_reduce(counts)
