"""The decoder on one device, as the few compiled functions that inference needs.

A block is compiled once and called for each layer. A new shape then costs a fraction of what
compiling the whole stack would, however deep the model is.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from lm.devices import Device, true_precision
from lm.inference import products
from lm.inference.packing import bucket
from lm.model.cache import KVCache
from lm.model.decoder import Block, Decoder


class Prediction(NamedTuple):
    logprobs: Float[Array, "count vocab"]
    best: Int[Array, " count"]
    best_logprob: Float[Array, " count"]
    best_logit: Float[Array, " count"]


_embed = jax.jit(Decoder.embed)
_block = jax.jit(partial(Block.__call__, attend=products.attend_in_parts), donate_argnames="cache")


@jax.jit
def _tree_mask(ends: Int[Array, "batch time"]) -> Bool[Array, "batch time time"]:
    slots = jnp.arange(ends.shape[1])
    return (slots <= slots[:, None]) & (slots[:, None] < ends[:, None, :])


@jax.jit
def _select(x: Float[Array, "tokens width"], rows: Int[Array, " n"]) -> Float[Array, "n width"]:
    return x[rows]


@partial(jax.jit, static_argnames=("vocab_size", "platform"))
def _predict(
    decoder: Decoder, x: Float[Array, "count width"], vocab_size: int, platform: str
) -> Prediction:
    if products.gains(decoder.dtype, platform):
        logits = products.project(decoder.read_out(x), decoder.output_table)
    else:
        logits = decoder.unembed(x)
    logits = logits[:, :vocab_size]  # Rows beyond the tokenizer's ids get no probability.
    logprobs = jax.nn.log_softmax(logits)
    return Prediction(logprobs, logprobs.argmax(axis=1), logprobs.max(axis=1), logits.max(axis=1))


@jax.jit
def _look_up(
    logprobs: Float[Array, "count vocab"], ids: Int[Array, " count"]
) -> Float[Array, " count"]:
    return jnp.take_along_axis(logprobs, ids[:, None], axis=1)[:, 0]


@jax.jit
def _gather(
    cache: KVCache, rows: Int[Array, " batch"], slots: Int[Array, "batch slots"], filled: int
) -> KVCache:
    heads = jnp.arange(cache.keys.shape[1])
    index = rows[:, None, None], heads[None, :, None], slots[:, None, :]
    return KVCache(cache.keys[index], cache.values[index], jnp.asarray(filled))


class Replica:
    def __init__(self, decoder: Decoder, vocab_size: int, device: Device):
        self._decoder: Decoder = jax.device_put(decoder, device)
        # JAX walks every argument on each call, so the tables travel without the blocks.
        self._ends: Decoder = jax.tree.map(lambda leaf: leaf, self._decoder)
        self._ends.blocks = nnx.List()
        self._vocab_size = vocab_size
        self._device = device

    def prefill(
        self, arrays: Int[np.ndarray, "3 batch time"]
    ) -> tuple[Float[Array, "batch*time width"], list[KVCache]]:
        """Runs packed rows, and returns each token's last activations and each layer's cache."""
        tokens, positions, ends = arrays
        return self._forward(tokens, positions, _tree_mask(self._put(ends)), None)

    def decode(
        self,
        tokens: Int[np.ndarray, "batch lanes"],
        positions: Int[np.ndarray, "batch lanes"],
        mask: Bool[np.ndarray, "batch lanes slots"],
        caches: list[KVCache],
    ) -> tuple[Float[Array, "batch*lanes width"], list[KVCache]]:
        """One more token for each lane. `caches` is donated, and must not be used again."""
        return self._forward(tokens, positions, self._put(mask), caches)

    def rearrange(
        self,
        caches: list[KVCache],
        rows: Int[np.ndarray, " batch"],
        slots: Int[np.ndarray, "batch slots"],
        filled: int,
    ) -> None:
        """Keeps the given slots of the given rows. Going layer by layer spares a second cache."""
        for layer, cache in enumerate(caches):
            caches[layer] = _gather(cache, rows, slots, filled)

    def predict(self, x: Float[Array, "tokens width"], rows: list[int]) -> Prediction:
        """What follows the chosen tokens, padded to a bucket. The others get no logits."""
        chosen = _select(x, _padded(rows, bucket(len(rows), per_doubling=1)))
        platform = self._device.platform
        with true_precision(self._decoder.dtype, platform):
            prediction: Prediction = _predict(self._ends, chosen, self._vocab_size, platform)
        return prediction

    def logprobs_of(self, prediction: Prediction, ids: list[int]) -> Float[np.ndarray, " count"]:
        found = _look_up(prediction.logprobs, _padded(ids, len(prediction.best)))
        return np.asarray(found)[: len(ids)]

    def _forward(
        self,
        tokens: Int[np.ndarray, "batch time"],
        positions: Int[np.ndarray, "batch time"],
        mask: Bool[Array, "batch time slots"],
        caches: list[KVCache] | None,
    ) -> tuple[Float[Array, "batch*time width"], list[KVCache]]:
        placed, updated = self._put(positions), []
        with true_precision(self._decoder.dtype, self._device.platform):
            x = _embed(self._ends, tokens, placed)
            for layer, block in enumerate(self._decoder.blocks):
                x, cache = _block(block, x, placed, mask, caches[layer] if caches else None)
                updated.append(cache)
        return x, updated

    def _put(self, array: np.ndarray) -> Array:
        placed: Array = jax.device_put(array, self._device)
        return placed


def _padded(values: list[int], length: int) -> Int[np.ndarray, " length"]:
    return np.array(values + [0] * (length - len(values)), np.int32)
