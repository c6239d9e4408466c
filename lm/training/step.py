"""One training step, as a pure function of the state and a share of the batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from lm.config import Config
from lm.data.batches import Batch
from lm.model.cache import KVCache
from lm.model.decoder import Block
from lm.model.layers import NO_DROPOUT, Dropout
from lm.model.parameters import Parameters, assemble
from lm.training.kernels import KERNELS
from lm.training.layout import Layout
from lm.training.loss import Loss, LossSettings, summed_loss
from lm.training.optimizer import build_optimizer, build_schedule
from lm.training.precision import working_weights
from lm.training.sharing import UNSHARED, Sharing, by_name

Share = tuple[Float[Array, ""], Parameters]  # a loss and its gradients


class TrainState(NamedTuple):
    parameters: Parameters
    optimizer: optax.OptState


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]
    text_bytes: Int[Array, ""]
    gradient_norm: Float[Array, ""]
    rate_scale: Float[Array, ""]
    applied: Bool[Array, ""]


@dataclass(frozen=True, eq=False)
class Step:
    """Batches are [microbatches, rows, time]."""

    config: Config
    layout: Layout
    token_bytes: Int[np.ndarray, " ids"]  # for each of the tokenizer's ids
    sharing: Sharing = UNSHARED

    def train(
        self, state: TrainState, batch: Batch, step: Int[Array, ""]
    ) -> tuple[TrainState, StepMetrics]:
        settings, sharing = self.config.optimizer, self.sharing
        loss, gradients = self.gradients(state.parameters, batch, step)
        norm = sharing.norm(gradients)
        if settings.clip_norm:
            gradients = optax.tree.scale(jnp.minimum(1, settings.clip_norm / norm), gradients)

        old = TrainState(by_name(sharing.part, state.parameters), state.optimizer)
        updates, optimizer = build_optimizer(settings, sharing, self.layout.dtype).update(
            gradients, old.optimizer, old.parameters
        )
        scale = jnp.asarray(build_schedule(settings, self.config.train.steps)(step - 1))
        parameters = optax.apply_updates(old.parameters, optax.tree.scale(scale, updates))

        # One bad batch must not poison the weights, or the optimizer's running averages.
        applied = jnp.isfinite(loss) & jnp.isfinite(norm)
        new = optax.tree.where(applied, TrainState(parameters, optimizer), old)
        state = TrainState(by_name(sharing.whole, new.parameters), new.optimizer)
        return state, StepMetrics(loss, self._text_bytes(batch), norm, scale, applied)

    def gradients(self, parameters: Parameters, batch: Batch, step: Int[Array, ""]) -> Share:
        """Of the mean loss over the scored tokens of the whole batch, however it is divided."""
        tokens = self.sharing.total(batch.scored.sum())
        step_key = jax.random.fold_in(jax.random.key(self.config.train.seed), step)

        def objective(parameters: Parameters, micro: Batch) -> Loss:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, micro.rows)
            loss = self._summed_loss(parameters, micro, Dropout(self.config.model.dropout, keys))
            return Loss(loss.objective / tokens, loss.cross_entropy / tokens)

        def share_of_loss(parameters: Parameters, micro: Batch) -> Share:
            gradients, loss = jax.grad(objective, has_aux=True)(parameters, micro)
            return loss, gradients

        def accumulate(total: Share, micro: Batch) -> tuple[Share, None]:
            return optax.tree.add(total, share_of_loss(parameters, micro)), None

        if len(batch.rows) == 1:  # No loop and no second copy of the gradients.
            loss, gradients = share_of_loss(parameters, jax.tree.map(lambda x: x[0], batch))
        else:
            zero = (jnp.zeros(()), optax.tree.zeros_like(parameters))
            (loss, gradients), _ = jax.lax.scan(accumulate, zero, batch)
        return self.sharing.total(loss), by_name(self.sharing.total_part, gradients)

    def evaluate(self, parameters: Parameters, batch: Batch) -> tuple[Array, Array, Array]:
        """The summed loss of the scored tokens, their number, and the bytes that they spell."""
        losses = jax.lax.map(lambda micro: self._summed_loss(parameters, micro, NO_DROPOUT), batch)
        loss, tokens = self.sharing.total((jnp.sum(losses.cross_entropy), jnp.sum(batch.scored)))
        return loss, tokens, self._text_bytes(batch)

    def _text_bytes(self, batch: Batch) -> Int[Array, ""]:
        lengths = jnp.asarray(self.token_bytes)[batch.targets]
        return self.sharing.total(jnp.where(batch.scored, lengths, 0).sum())

    def _summed_loss(self, parameters: Parameters, batch: Batch, dropout: Dropout) -> Loss:
        layout, sharing = self.layout, self.sharing
        weights = working_weights(self.config.model, parameters, layout.dtype)
        tables = {name: sharing.table(w) for name, w in weights.items() if ".embedding" in name}
        decoder = assemble(self.config.model, weights | tables, layout.dtype)
        x = decoder.transform(jnp.asarray(batch.inputs), dropout, self._block_runner(), layout.scan)
        x = decoder.read_out(sharing.by_rows(x))
        settings = LossSettings(
            len(self.token_bytes), layout.padded_ids, layout.loss_chunks, self.config.train.z_loss
        )
        return sharing.over_tokens(partial(summed_loss, settings))(
            x.reshape(*batch.inputs.shape, -1),
            decoder.output_table,
            jnp.asarray(batch.targets),
            jnp.asarray(batch.scored),
        )

    def _block_runner(self) -> Callable[..., tuple[Array, KVCache]]:
        attend = KERNELS[self.layout.attention]
        if self.layout.attention != "plain":
            attend = self.sharing.on_each_device(attend)

        def run(
            block: Block, x: Array, positions: Array, mask: Array, dropout: Dropout
        ) -> tuple[Array, KVCache]:
            return block(self.sharing.by_rows(x), positions, mask, None, dropout, attend)

        def rematerialised(block: Block, x: Array, *others: Any, **named: Any) -> Any:
            """Keeps only the block's input, and runs it again for its gradients."""
            # Without the barrier, XLA puts off the weights' gradients, and so holds the
            # activations of most layers after all.
            return jax.checkpoint(run)(*jax.lax.optimization_barrier((block, x)), *others, **named)

        # Under its own `jit`, a block is traced and differentiated once, not once for each layer.
        return jax.jit(rematerialised if self.layout.remat else run)
