"""The model's forward pass as training runs it: in mixed precision, sharded, with fast kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm.errors import UserError
from lm.model import lora
from lm.model.decoder import Block, Decoder, RunBlocks
from lm.model.encoder import EncoderDecoder
from lm.model.folding import fold_norms
from lm.model.kernels import find_kernel
from lm.model.kernels.rounding import round_in_linear_layers, with_rounded_inputs
from lm.model.layers import Dropout
from lm.model.lookups import pick_entries
from lm.model.masks import Mask
from lm.model.parameters import FLOAT32, Parameters, assemble, role_of
from lm.model.side_inputs import Collected, Encoded, Hidden, OutputSize, SideInputs
from lm.model.sizes import BLOCKS, EMBEDDING, ENCODER_BLOCKS, ENCODER_NORM, HEAD
from lm.model.stack import OutputPositions, RunBlock, StackRunner, run_block
from lm.model.streams import TwoStreamMask
from lm.objectives.base import RowIds
from lm.objectives.cross_entropy import Loss, LossSettings, cross_entropy
from lm.planning.layout import chunk_sizes
from lm.training.parallel.base import StepContext
from lm.training.state import REFERENCE, reference_in


class TrainingForward:
    """What an objective gets as its model. `objectives.base.Forward` describes the methods."""

    def __init__(self, context: StepContext, parameters: Parameters):
        self._context = context
        self._parameters = parameters
        self._layout = context.layout
        self._collectives = context.collectives
        self._decoder = _prepared_decoder(context, parameters)
        self.collected: list[Collected] = []  # from the layers, in every pass so far
        self._has_used_cross_entropy = False

    def hidden_states(
        self,
        ids: RowIds,
        mask: Mask,
        dropout: Dropout,
        positions: RowIds | None = None,
        source: Encoded | None = None,
        token_types: RowIds | None = None,
        output_positions: OutputPositions = None,
    ) -> Float[Array, "rows time width"]:
        self._check_mask(mask)
        run = self._runner(BLOCKS, output_positions)
        x = self._decoder.transform(ids, mask, dropout, positions, source, token_types, run)
        hidden = self._decoder.final_hidden(self._collectives.shard_rows(x))
        self._measure(HEAD, hidden, len(ids))
        return hidden.reshape(len(ids), -1, hidden.shape[1])

    def label_logits(
        self, hidden: Float[Array, "rows texts width"], dropout: Dropout
    ) -> Float[Array, "rows texts labels"]:
        assert self._decoder.classifier is not None
        logits = self._decoder.classifier(hidden.reshape(-1, hidden.shape[2]), dropout)
        return logits.reshape(*hidden.shape[:2], -1)

    def encode(
        self, ids: RowIds, segment_ids: RowIds, dropout: Dropout, positions: RowIds
    ) -> Encoded:
        model = cast(EncoderDecoder, self._decoder)
        source = model.encode(ids, segment_ids, dropout, positions, self._runner(ENCODER_BLOCKS))
        self._measure(ENCODER_NORM, source.states, len(ids))
        return source._replace(states=self._collectives.shard_rows(source.states))

    def logits(self, hidden: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]:
        hidden, table = self._with_bias(hidden)
        table = table[: self._layout.real_ids].astype(hidden.dtype)
        return jnp.matmul(hidden, table.T, preferred_element_type=FLOAT32)

    def cross_entropy(self, hidden: Array, targets: Array, loss_mask: Array) -> Loss:
        config, layout = self._context.config, self._layout
        self._has_used_cross_entropy = True
        settings = LossSettings(
            layout.real_ids,
            layout.padded_ids,
            layout.loss_chunks,
            config.train.z_loss,
            sizes=chunk_sizes(layout),
            trains_embedding=config.trains_embeddings,
            smoothing=config.train.label_smoothing,
            dtype=layout.dtype,
        )
        loss = self._collectives.shard_loss(partial(cross_entropy, settings))
        return loss(*self._with_bias(hidden), targets, loss_mask)

    def logprobs(
        self, hidden: Float[Array, "rows time width"], targets: RowIds
    ) -> Float[Array, "rows time"]:
        @jax.checkpoint  # The backward pass makes a chunk's logits again.
        def of_chunk(chunk: tuple[Array, Array]) -> Array:
            x, ids = chunk
            return pick_entries(jax.nn.log_softmax(self.logits(x)), ids)

        # Chunks are cut along time, since the rows may be on different devices.
        rows, time = targets.shape
        count = math.gcd(self._layout.loss_chunks, time)
        chunks = jax.tree.map(
            lambda x: x.reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1), (hidden, targets)
        )
        logprobs: Array = jax.lax.map(of_chunk, chunks)
        return logprobs.swapaxes(0, 1).reshape(rows, time)

    def reference(self) -> "TrainingForward":
        if not self._context.objective.needs_reference:
            raise UserError("An objective that calls model.reference() must set needs_reference.")
        return TrainingForward(self._context, reference_in(self._parameters))

    def checked(self, loss: object) -> Loss:
        """What an objective made of this model. It must not have ignored the loss's settings."""
        train, objective = self._context.config.train, self._context.objective
        if not isinstance(loss, Loss) or any(jnp.shape(each) != () for each in loss):
            raise UserError(
                f"The summed_loss of the objective {train.objective} must return Loss(total, "
                "logged), with one number in each."
            )
        is_applied = self._has_used_cross_entropy or objective.applies_loss_settings
        if (train.z_loss or train.label_smoothing) and not is_applied:
            raise UserError(
                f"The objective {train.objective} has a loss of its own, which would ignore "
                "train.z_loss and train.label_smoothing. Set both to 0."
            )
        return loss

    def _with_bias(self, hidden: Array) -> tuple[Array, Float[Array, "vocab width"]]:
        """The logits' bias is one more column of the output embedding, which meets a 1."""
        table, bias = self._decoder.output_embedding, self._decoder.head_bias
        if bias is None:
            return hidden, table
        ones = jnp.ones_like(hidden[..., :1])
        return jnp.append(hidden, ones, axis=-1), jnp.column_stack([table, bias[...]])

    def _check_mask(self, mask: Mask) -> None:
        """Inference knows nothing of objectives, so a model may train only under its own mask."""
        config = self._context.config
        is_two_streams = isinstance(mask, TwoStreamMask) and self._decoder.blank is not None
        if mask.causal != config.model.is_causal:
            difference = "a causal mask" if mask.causal else "a mask that is not causal"
        elif (mask.has_pattern and not is_two_streams) or mask.key_segment_ids is not None:
            difference = "a mask with a pattern of its own"
        else:
            return
        raise UserError(
            f"The objective {config.train.objective} gives a {config.model.family} model "
            f"{difference}. Sampling, scoring and export would not use that mask, and so would run "
            f"another model. Pass Mask(causal={config.model.is_causal}), with any segment_ids. To "
            "hide more, as a window does, add a rule with lm.plugin.mask, and set model.mask."
        )

    def _measure(self, layer: str, output: Hidden, sequences: int) -> None:
        if self._context.config.log.layers:
            self.collected.append(OutputSize.of(layer, output, sequences))

    def _runner(self, stack: str, output_positions: OutputPositions = None) -> RunBlocks:
        runner = StackRunner(self._run_block(), self._layout.scan, output_positions, self.collected)
        if not self._context.config.log.layers:
            return runner

        def measuring(blocks: Sequence[Block], x: Hidden, side: SideInputs) -> Hidden:
            self._measure(EMBEDDING, x, len(x) // side.positions.shape[1])
            return runner(blocks, x, replace(side, measured_as=stack))

        return measuring

    def _run_block(self) -> RunBlock:
        layout, collectives = self._layout, self._collectives
        kernel = find_kernel(layout.attention)
        if layout.attention != "plain":
            kernel = collectives.shard_attention(with_rounded_inputs(kernel, layout.dtype))

        def run(
            block: Block, x: Hidden, side: SideInputs, output_positions: OutputPositions
        ) -> tuple[Hidden, list[Collected]]:
            if output_positions is None:  # For a few queries, plain attention is the better.
                side = replace(side, kernel=kernel)
            side = replace(side, lookup=layout.lookup)
            return run_block(block, collectives.shard_rows(x), side, output_positions)

        def rematerialised(block: Block, x: Hidden, *others: Any) -> Any:
            """Keeps only the block's input, and runs it again for its gradients."""
            # Without the barrier, XLA puts off the weights' gradients, and so holds the
            # activations of most layers after all.
            return jax.checkpoint(run)(*jax.lax.optimization_barrier((block, x)), *others)

        # Under its own `jit`, a block is traced and differentiated once, not once for each layer.
        return jax.jit(rematerialised if layout.remat else run)


def _prepared_decoder(context: StepContext, parameters: Parameters) -> Decoder:
    """The decoder, with its weights in the form that the step computes with."""
    config, layout, _, collectives = context
    parameters = {name: x for name, x in parameters.items() if not name.startswith(REFERENCE)}
    dtype = layout.activation_dtype
    if dtype != FLOAT32 and not config.lora.rank:  # An adapter would read the norm too.
        parameters = fold_norms(config.model, parameters)
    parameters = lora.with_trained_rows(parameters, config.lora)
    weights = {name: x for name, x in parameters.items() if not lora.is_adapter(name)}
    for name, weight in weights.items():
        role = role_of(config.model, name)
        # Mixed precision: matmuls take a bfloat16 copy, and gradients flow back through the cast
        # to the float32 weights, in which a small update is not rounded away.
        if role.is_matrix:
            weights[name] = weight.astype(dtype)
        elif role.is_table:
            weights[name] = collectives.replicate(weight)
    decoder = assemble(config.model, weights, dtype)
    if layout.rounds_operands:
        round_in_linear_layers(decoder, layout.dtype)
    if layout.lookup:
        decoder.look_up_by(layout.lookup)
    lora.attach(decoder, parameters, config.lora)
    return decoder
