"""Noticing that a plug-in was edited, before training goes on from what it made.

An edit follows the rule of the setting that it resembles. No run takes over weights under another
layer or mask, or an optimizer's state under another optimizer. A branch may have another loss.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm.config.schema import Config
from lm.config.training import OptimizerConfig
from lm.data.batches import Batch, Batches
from lm.model.feed_forward import FEED_FORWARD_LAYERS
from lm.model.layers import NO_DROPOUT, Dropout
from lm.model.masks import Mask
from lm.model.parameters import FLOAT32, Parameters
from lm.model.side_inputs import Encoded
from lm.objectives import OBJECTIVES, objective_of
from lm.objectives.base import RowIds
from lm.objectives.cross_entropy import Loss
from lm.optimizers import OPTIMIZERS, optimizer_of
from lm.runs.probes import NumericProbe, Probes, Results, auxiliary_probe, model_probes, seeded
from lm.runs.record import AUXILIARY_LOSS, StoredProbe
from lm.training.parallel.collectives import ONE_DEVICE
from lm.training.setup.launch import Launch

# Stored runs depend on these, as on all of `runs/probes.py`.
UPDATES, ROWS, FEATURES, TABLE_ROWS = 3, 4, 8, 61
TOKENS_AT_ONCE = 256


def check_start(launch: Launch) -> None:
    """Of the run whose weights the launch takes: its own, its parent, or the one of --init."""
    run = launch.run
    if launch.fork or (run.has_begun() and (launch.first_step or run.steps())):
        source = launch.fork.run if launch.fork else run
        source.check_probes(_state_probes(source.config()))
    elif start := launch.starting_run:
        start.check_probes(model_probes(start.config().model))


def probes_to_store(
    launch: Launch, config: Config, batches: Batches, real_ids: int
) -> dict[str, StoredProbe]:
    """It refuses to resume a run with another loss, which only the run's batches can show."""
    losses: Probes = {}
    if FEED_FORWARD_LAYERS.code_of(config.model.feed_forward):
        losses[AUXILIARY_LOSS] = auxiliary_probe(config.model)
    if OBJECTIVES.code_of(config.train.objective):
        batch = batches.for_step(launch.first_step + 1, range(min(ROWS, config.batch_rows)))
        weights = seeded("weights", (TABLE_ROWS, FEATURES))
        losses[OBJECTIVES.setting] = NumericProbe(
            partial(_losses, config, real_ids), batch, weights
        )
    if launch.run.steps():
        launch.run.check_probes(losses)
    return {name: probe.stored() for name, probe in (_state_probes(config) | losses).items()}


def _state_probes(config: Config) -> Probes:
    """Of the parts that give a checkpoint's arrays their meaning."""
    probes = model_probes(config.model)
    if OPTIMIZERS.code_of(config.optimizer.name):
        shape = (FEATURES, 2 * FEATURES)
        gradients = seeded("gradients", (UPDATES, 2, *shape))
        update = partial(_updates, config.optimizer)
        probes[OPTIMIZERS.setting] = NumericProbe(
            update, seeded("matrices", (2, *shape)), gradients
        )
    return probes


def _updates(config: OptimizerConfig, weights: Array, gradients: Array) -> Results:
    """The first updates of a wide matrix, and of a tall one with gradients near Adam's epsilon."""

    def named(wide: Array, tall: Array) -> Parameters:
        layer = "blocks.0.feed_forward"
        return {f"{layer}.up.kernel": wide, f"{layer}.down.kernel": tall.T}

    transformation = optimizer_of(config).for_matrices(ONE_DEVICE.map_matrices, FLOAT32)
    matrices, results = named(*weights), []
    state = transformation.init(matrices)
    for wide, tall in gradients:
        updates, state = transformation.update(named(wide, 1e-6 * tall), state, matrices)
        results += jax.tree.leaves(updates)
    return results


def _losses(config: Config, real_ids: int, batch: Batch, weights: Array) -> Results:
    """Each row's loss, and its gradient."""
    objective = objective_of(config)

    def of_row(row: Batch) -> Results:
        def loss(weights: Array) -> tuple[Array, Array]:
            alone = jax.tree.map(lambda x: x[None], row)
            model = _TableModel(config, real_ids, weights)
            total, logged = objective.summed_loss(model, alone, NO_DROPOUT)
            return total.astype(FLOAT32), logged

        (total, logged), gradient = jax.value_and_grad(loss, has_aux=True)(weights)
        return [total[None], logged[None], gradient.ravel()]

    return list(jax.lax.map(of_row, batch))


@dataclass(frozen=True)
class _TableModel:
    """Stands in for `Forward`. It looks each vector up, so it costs little at any model's size."""

    config: Config
    real_ids: int
    weights: Float[Array, "table_rows features"]

    def hidden_states(
        self,
        ids: RowIds,
        mask: Mask,
        dropout: Dropout,
        positions: RowIds | None = None,
        source: Encoded | None = None,
        token_types: RowIds | None = None,
        output_positions: RowIds | None = None,
    ) -> Float[Array, "rows time width"]:
        if output_positions is not None:
            ids = jnp.take_along_axis(ids, output_positions, axis=1)
        widen = seeded("widen", (FEATURES, self.config.model.width)) / math.sqrt(FEATURES)
        return jnp.matmul(self.weights[ids % TABLE_ROWS], widen)

    def encode(
        self, ids: RowIds, segment_ids: RowIds, dropout: Dropout, positions: RowIds
    ) -> Encoded:
        states = self.hidden_states(ids, Mask(), dropout)
        return Encoded(states.reshape(ids.size, -1), positions, segment_ids)

    def label_logits(self, hidden: Array, dropout: Dropout) -> Array:
        return _head(hidden, len(self.config.model.labels))

    def logits(self, hidden: Array) -> Array:
        return _head(hidden, self.real_ids)

    def logprobs(self, hidden: Float[Array, "rows time width"], targets: RowIds) -> Array:
        @jax.checkpoint
        def of_token(token: tuple[Array, Array]) -> Array:
            return jax.nn.log_softmax(self.logits(token[0]))[token[1]]

        tokens = hidden.reshape(targets.size, -1), targets.ravel()
        logprobs: Array = jax.lax.map(of_token, tokens, batch_size=TOKENS_AT_ONCE)
        return logprobs.reshape(targets.shape)

    def cross_entropy(self, hidden: Array, targets: Array, loss_mask: Array) -> Loss:
        total = -(self.logprobs(hidden, targets) * loss_mask).sum()
        return Loss(total, total)

    def reference(self) -> "_TableModel":
        return replace(self, weights=jnp.asarray(seeded("reference", self.weights.shape)))


def _head(hidden: Float[Array, "*shape width"], outputs: int) -> Float[Array, "*shape outputs"]:
    features = hidden[..., :FEATURES]
    return features @ seeded("head", (features.shape[-1], outputs)) / math.sqrt(FEATURES)
