"""One training step, as a pure function of the state and one device's share of the batch."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from lm.config import Config
from lm.data.batches import Batch
from lm.model.layers import NO_DROPOUT, Dropout
from lm.model.parameters import Parameters, assemble
from lm.training.optimizer import build_optimizer, build_schedule

Tree = TypeVar("Tree")
Share = tuple[Float[Array, ""], Parameters]  # a loss and its gradients


class TrainState(NamedTuple):
    parameters: Parameters
    optimizer: optax.OptState


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    rate_scale: Float[Array, ""]
    applied: Bool[Array, ""]


@dataclass(frozen=True)
class Step:
    """Batches are [microbatches, rows, time]. `axis` names the devices to sum over, if any."""

    config: Config
    dtype: jnp.dtype
    axis: str | None = None

    def train(
        self, state: TrainState, batch: Batch, step: Int[Array, ""]
    ) -> tuple[TrainState, StepMetrics]:
        loss, gradients = self.gradients(state.parameters, batch, step)
        updates, optimizer = build_optimizer(self.config.optimizer).update(
            gradients, state.optimizer, state.parameters
        )
        scale = jnp.asarray(
            build_schedule(self.config.optimizer, self.config.train.steps)(step - 1)
        )
        parameters = optax.apply_updates(state.parameters, optax.tree.scale(scale, updates))

        # One bad batch must not poison the weights, or the optimizer's running averages.
        norm = optax.tree.norm(gradients)
        applied = jnp.isfinite(loss) & jnp.isfinite(norm)
        state = optax.tree.where(applied, TrainState(parameters, optimizer), state)
        return state, StepMetrics(loss, norm, scale, applied)

    def gradients(
        self, parameters: Parameters, batch: Batch, step: Int[Array, ""]
    ) -> tuple[Float[Array, ""], Parameters]:
        """Of the mean loss over the scored tokens of the whole batch, however it is divided."""
        tokens = self._total(batch.scored.sum())
        step_key = jax.random.fold_in(jax.random.key(self.config.train.seed), step)

        @jax.value_and_grad
        def share_of_loss(parameters: Parameters, micro: Batch) -> Float[Array, ""]:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, micro.rows)
            dropout = Dropout(self.config.model.dropout, keys)
            return jnp.divide(self._summed_loss(parameters, micro, dropout), tokens)

        def accumulate(total: Share, micro: Batch) -> tuple[Share, None]:
            return optax.tree.add(total, share_of_loss(parameters, micro)), None

        if len(batch.rows) == 1:  # No loop and no second copy of the gradients.
            share: Share = share_of_loss(parameters, jax.tree.map(lambda x: x[0], batch))
        else:
            zero = (jnp.zeros(()), optax.tree.zeros_like(parameters))
            share, _ = jax.lax.scan(accumulate, zero, batch)
        return self._total(share)

    def evaluate(self, parameters: Parameters, batch: Batch) -> Float[Array, ""]:
        """The loss summed over the scored tokens."""
        losses = jax.lax.map(lambda micro: self._summed_loss(parameters, micro, NO_DROPOUT), batch)
        return self._total(jnp.sum(losses))

    def _summed_loss(
        self, parameters: Parameters, batch: Batch, dropout: Dropout
    ) -> Float[Array, ""]:
        logits = assemble(self.config.model, parameters, self.dtype)(
            jnp.asarray(batch.inputs), dropout
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits.reshape(batch.targets.size, -1), batch.targets.ravel()
        )
        return jnp.where(batch.scored.ravel(), losses, 0).sum()

    def _total(self, share: Tree) -> Tree:
        return share if self.axis is None else jax.lax.psum(share, self.axis)  # type: ignore[no-any-return]
