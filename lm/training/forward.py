"""The model's forward pass as training runs it: in mixed precision, sharded, with fast kernels."""

import math
import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm.errors import UserError
from lm.model import lora
from lm.model.cross_attention import Encoded
from lm.model.decoder import Block, RunBlock
from lm.model.encoder import EncoderDecoder
from lm.model.kernels import find_kernel
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.model.parameters import FLOAT32, Parameters, assemble
from lm.objectives.base import RowIds
from lm.objectives.cross_entropy import Loss, LossSettings, cross_entropy
from lm.planning.layout import chunk_sizes
from lm.training.parallel.base import StepContext
from lm.training.state import REFERENCE, reference_in

_READERS = {  # Every layer that reads a block's norm must be here, or it would lose the gain.
    "attention_norm": ("attention.query", "attention.key", "attention.value"),
    "feed_forward_norm": ("feed_forward.gate", "feed_forward.up"),
}


class TrainingForward:
    def __init__(self, context: StepContext, parameters: Parameters):
        config, self._layout, _, self._collectives = context
        self._context, self._parameters = context, parameters
        parameters = {name: x for name, x in parameters.items() if not name.startswith(REFERENCE)}
        layout = self._layout
        self._loss_settings = LossSettings(
            layout.real_ids,
            layout.padded_ids,
            layout.loss_chunks,
            config.train.z_loss,
            sizes=chunk_sizes(layout),
            trains_embedding=config.trains_embeddings,
            smoothing=config.train.label_smoothing,
        )
        # Mixed precision: matmuls take a bfloat16 copy, and gradients flow back through the cast
        # to the float32 weights, in which a small update is not rounded away.
        if layout.dtype != FLOAT32 and config.model.norm_position == "pre" and not config.lora.rank:
            parameters = fold_norms(parameters)
        parameters = lora.with_trained_rows(parameters, config.lora)
        weights = dict(parameters)
        for name, weight in parameters.items():
            if name.endswith(".kernel"):
                weights[name] = weight.astype(layout.dtype)
            elif name.endswith(".embedding"):
                weights[name] = self._collectives.replicate(weight)
        self._decoder = assemble(config.model, weights, layout.dtype)
        lora.attach(self._decoder, parameters, config.lora)

    def hidden_states(
        self,
        ids: RowIds,
        mask: Mask,
        dropout: Dropout,
        positions: RowIds | None = None,
        source: Encoded | None = None,
        token_types: RowIds | None = None,
        at: Int[Array, "rows chosen"] | None = None,
    ) -> Float[Array, "rows time width"]:
        decoder, how = self._decoder, (self._run_block(), self._layout.scan)
        x = decoder.transform(ids, mask, dropout, *how, positions, source, token_types, at)
        hidden = decoder.final_hidden(self._collectives.shard_rows(x))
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
        model, scan = self._decoder, self._layout.scan
        assert isinstance(model, EncoderDecoder)
        source = model.encode(ids, segment_ids, dropout, self._run_block(), scan, positions)
        assert source.states is not None
        return source._replace(states=self._collectives.shard_rows(source.states))

    def logits(self, hidden: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]:
        hidden, table = self._with_bias(hidden)
        table = table[: self._layout.real_ids].astype(hidden.dtype)
        return jnp.matmul(hidden, table.T, preferred_element_type=FLOAT32)

    def cross_entropy(self, hidden: Array, targets: Array, loss_mask: Array) -> Loss:
        loss = self._collectives.shard_loss(partial(cross_entropy, self._loss_settings))
        return loss(*self._with_bias(hidden), targets, loss_mask)

    def logprobs(
        self, hidden: Float[Array, "rows time width"], targets: RowIds
    ) -> Float[Array, "rows time"]:
        @jax.checkpoint  # The backward pass makes a chunk's logits again.
        def of_chunk(chunk: tuple[Array, Array]) -> Array:
            x, ids = chunk
            logprobs = jax.nn.log_softmax(self.logits(x))
            return jnp.take_along_axis(logprobs, ids[..., None], axis=-1)[..., 0]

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

    def _with_bias(self, hidden: Array) -> tuple[Array, Float[Array, "vocab width"]]:
        """The logits' bias is one more column of the output embedding, which meets a 1."""
        table, bias = self._decoder.output_embedding, self._decoder.head_bias
        if bias is None:
            return hidden, table
        return jnp.append(hidden, jnp.ones_like(hidden[..., :1]), -1), jnp.c_[table, bias[...]]

    def _run_block(self) -> RunBlock:
        layout, collectives = self._layout, self._collectives
        attend = find_kernel(layout.attention)
        if layout.attention != "plain":
            attend = collectives.shard_attention(attend)

        def run(block: Block, x: Array, positions: Array, mask: Mask, **named: Any) -> Any:
            kernel = attend if named["at"] is None else find_kernel("plain")  # for few queries
            return block(collectives.shard_rows(x), positions, mask, attend=kernel, **named)

        def rematerialised(block: Block, x: Array, *others: Any, **named: Any) -> Any:
            """Keeps only the block's input, and runs it again for its gradients."""
            # Without the barrier, XLA puts off the weights' gradients, and so holds the
            # activations of most layers after all.
            return jax.checkpoint(run)(*jax.lax.optimization_barrier((block, x)), *others, **named)

        # Under its own `jit`, a block is traced and differentiated once, not once for each layer.
        return jax.jit(rematerialised if layout.remat else run)


def fold_norms(parameters: Parameters) -> Parameters:
    """Moves each norm's gain g and bias b into the layers after it: (x g + b) W = x (g W) + b W.

    Their gradients then come from W's, which spares several passes over all the activations.
    """
    folded = dict(parameters)
    for name, gain in parameters.items():
        if found := re.fullmatch(rf"(.+)\.({'|'.join(_READERS)})\.scale", name):
            block, norm = found.groups()
            bias = parameters.get(f"{block}.{norm}.bias")
            readers = (f"{block}.{reader}" for reader in _READERS[norm])
            layers = [layer for layer in readers if f"{layer}.kernel" in parameters]
            if bias is not None and any(f"{layer}.bias" not in parameters for layer in layers):
                continue  # b W would have nowhere to go.
            for layer in layers:
                kernel = parameters[f"{layer}.kernel"]
                folded[f"{layer}.kernel"] = gain[..., None] * kernel
                if bias is not None:
                    through = (bias[..., None] * kernel).sum(axis=-2)
                    folded[f"{layer}.bias"] = parameters[f"{layer}.bias"] + through
            folded[name] = jnp.ones_like(gain)
            if bias is not None:
                folded[f"{block}.{norm}.bias"] = jnp.zeros_like(bias)
    return folded
