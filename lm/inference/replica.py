"""The decoder on one device: its weights, its caches, and how its programs run."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, Int

from lm.inference import programs
from lm.inference.programs import Embeddings, Flat, Weights
from lm.inference.threads import FirstAlone
from lm.model.cache import KVCache
from lm.model.decoder import Decoder
from lm.model.encoder import encoder_of
from lm.model.side_inputs import Hidden
from lm.runtime.allocator import reserve_huge_pages
from lm.runtime.devices import Device, true_precision

T = TypeVar("T")
PAGE_SIZE = 128


def split_weights(decoder: Decoder, vocab_size: int, platform: str) -> Weights:
    outer: Decoder = jax.tree.map(lambda leaf: leaf, decoder)  # a copy that shares the arrays
    blocks = [Flat.of(block) for block in outer.blocks]
    outer.blocks = nnx.List()
    encoder_blocks = []
    if encoder := encoder_of(outer):
        encoder_blocks = [Flat.of(block) for block in encoder.blocks]
        encoder.blocks = nnx.List()
    return Weights(Embeddings(Flat.of(outer), vocab_size, platform), blocks, encoder_blocks)


@cache
def fused(program: Callable[..., T]) -> Any:
    """All of a program's parts as one, which takes longer to compile and less time to launch."""
    static = ["count"] if program is programs.search else []
    return jax.jit(program, donate_argnames="caches", static_argnames=static)


class Replica:
    """The replicas of one model share `first_launches`, if there are several."""

    def __init__(
        self,
        decoder: Decoder,
        vocab_size: int,
        device: Device,
        first_launches: FirstAlone | None = None,
    ):
        self._first_launches = first_launches
        self.config = decoder.config
        self.vocab_size = vocab_size
        self.device = device
        self.weights = split_weights(jax.device_put(decoder, device), vocab_size, device.platform)
        self._dtype = decoder.dtype
        # An accelerator would finish each block before Python had launched the next.
        self.fuses = device.platform != "cpu"
        # In int8, a CPU's blocks are so short that the waits between them take a tenth of a step.
        self._fuses_decoding = any(leaf.dtype == jnp.int8 for leaf in jax.tree.leaves(decoder))

    def put(self, arrays: T) -> T:
        return jax.device_put(arrays, self.device)  # type: ignore[no-any-return]

    def new_caches(self, slots: int, kept: list[KVCache]) -> list[KVCache]:
        """A cache for each layer. It starts with the pages of `kept`, which is emptied."""
        config = self.config
        shape = (slots // PAGE_SIZE, config.key_heads, PAGE_SIZE, config.head_width)
        if kept and len(kept[0].keys) == shape[0]:
            return kept
        if kept:  # Going layer by layer spares a second cache.
            return [_grown(kept.pop(0), shape[0]) for _ in range(config.layers)]
        if self.device.platform == "cpu":
            reserve_huge_pages(2 * config.layers * math.prod(shape) * self._dtype.itemsize)
        zero = self.put(np.zeros((), self._dtype))
        return [_filled(zero, shape) for _ in range(config.layers)]

    def run(
        self,
        program: Callable[..., tuple[list[KVCache], T]],
        caches: list[KVCache],
        *arguments: Any,
    ) -> T:
        """Starts one of `programs`, and does not wait for it. It updates `caches` in place."""
        fuses = self.fuses or (self._fuses_decoding and program is programs.decode)
        launch = fused(program) if fuses else program
        caches[:], result = self._launch(launch, self.weights, caches, *arguments)
        return result

    def look_up(
        self,
        program: Callable[..., T],
        x: Hidden,
        rows: Int[np.ndarray, " count"],
        targets: Int[np.ndarray, " count"],
    ) -> T:
        """Starts `programs.score` or `programs.rank`."""
        return self._launch(program, self.weights.embeddings, x, rows, targets)

    def _launch(self, program: Callable[..., T], weights: object, *arguments: Any) -> T:
        """One device compiles each new shape, while the others that need it wait.

        They then reuse its trace. GPUs also load its very program from the compilation cache,
        whose keys do not name the card.
        """
        with true_precision(self._dtype, self.device.platform):
            if self._first_launches is None:
                return program(weights, *arguments)
            leaves, structure = jax.tree.flatten(arguments)
            key = program, structure, *(getattr(leaf, "shape", leaf) for leaf in leaves)
            return self._first_launches.call(key, partial(program, weights, *arguments))


@partial(jax.jit, static_argnames="shape")
def _filled(value: Float[jax.Array, ""], shape: tuple[int, ...]) -> KVCache:
    return KVCache(jnp.full(shape, value), jnp.full(shape, value))


@partial(jax.jit, static_argnames="pages")
def _grown(cache: KVCache, pages: int) -> KVCache:
    more = [(0, pages - len(cache.keys)), (0, 0), (0, 0), (0, 0)]
    return KVCache(jnp.pad(cache.keys, more), jnp.pad(cache.values, more))
