"""What runs on the device: encoding, prefill, a step of decoding or of beam search, and scoring.

Each is built from a few compiled parts, and a block is compiled once for all layers. A new shape
then costs a fraction of what the whole stack would. `Replica` may fuse the parts into one program.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lm.inference import matmuls
from lm.inference.sampling import Logits, Ranks, Rules, logprobs_of, penalised, ranks
from lm.model.arrangements import CrossBlock
from lm.model.cache import KVCache
from lm.model.decoder import Block, Decoder
from lm.model.encoder import EncoderDecoder
from lm.model.heads import CentredTable
from lm.model.kernels.paged import PageTable, SlotTable, StripTable
from lm.model.masks import CAUSAL, Mask
from lm.model.side_inputs import Encoded, Hidden, SideInputs, TokenValues

M = TypeVar("M")
Seen = Bool[Array, "rows vocab"] | None  # only where there is a repetition penalty


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat(Generic[M]):
    """A module as its arrays. JAX walks every argument on each call, and a module takes long."""

    leaves: list[Array]
    unflatten: Callable[[list[Array]], M] = field(metadata={"static": True})

    @staticmethod
    def of(module: M) -> "Flat[M]":
        leaves, structure = jax.tree.flatten(module)
        return Flat(leaves, _unflattener(structure))

    @property
    def module(self) -> M:
        return self.unflatten(self.leaves)


@lru_cache
def _unflattener(structure: Any) -> Any:
    """The same object for equal structures, so that comparing them is quick."""
    return partial(jax.tree.unflatten, structure)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Embeddings:
    """The decoder without its blocks."""

    decoder: Flat[Decoder]
    vocab_size: int = field(metadata={"static": True})
    platform: str = field(metadata={"static": True})

    def logits(self, x: Hidden) -> Logits:
        decoder = self.decoder.module
        is_rounded = isinstance(decoder.output_table, CentredTable)
        if matmuls.is_faster(decoder.dtype, self.platform) and not is_rounded:
            logits = matmuls.project(decoder.final_hidden(x), decoder.output_embedding)
            logits = decoder.biased(logits)
        else:
            logits = decoder.unembed(x)
        return logits[:, : self.vocab_size]  # Rows beyond the tokenizer's ids get no probability.


class Weights(NamedTuple):
    embeddings: Embeddings
    blocks: list[Flat[Block]]
    encoder: list[Flat[Block]]


class ProgramInputs(NamedTuple):
    """The tokens of any number of sequences, end to end."""

    tokens: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    slots: Int[Array, " tokens"]  # where their keys and values go
    table: SlotTable | PageTable | StripTable
    source_table: SlotTable | None = None  # for cross-attention


class EncoderInputs(NamedTuple):
    """What an encoder is to read, end to end."""

    tokens: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    slots: Int[Array, " tokens"]
    segment_ids: Int[Array, " tokens"]


class Candidates(NamedTuple):
    """Each row's best next tokens, in order."""

    tokens: Int[Array, "rows count"]
    scores: Float[Array, "rows count"]  # with any repetition penalty
    logprobs: Float[Array, "rows count"]


def encode(
    weights: Weights, caches: list[KVCache], sources: EncoderInputs
) -> tuple[list[KVCache], None]:
    """Runs the encoder, and caches the keys and values that each block's cross-attention reads."""
    x, _ = _embed(weights.embeddings, sources.tokens, sources.positions)
    for block in weights.encoder:
        x = _encoder_block(block, x, sources)
    filled = [
        _cache_source(weights.embeddings, block, x, sources, cache)
        for block, cache in zip(weights.blocks, caches, strict=True)
    ]
    return filled, None


def prefill(
    weights: Weights, caches: list[KVCache], inputs: ProgramInputs
) -> tuple[list[KVCache], None]:
    """Only fills the cache, for which the last block need not be finished."""
    x, values = _embed(weights.embeddings, inputs.tokens, inputs.positions)
    *blocks, last = weights.blocks
    filled, x = _through(blocks, caches[:-1], x, values, inputs)
    return [*filled, _keys_and_values(last, x, values, inputs, caches[-1])], None


def forward(
    weights: Weights, caches: list[KVCache], inputs: ProgramInputs
) -> tuple[list[KVCache], Hidden]:
    x, values = _embed(weights.embeddings, inputs.tokens, inputs.positions)
    return _through(weights.blocks, caches, x, values, inputs)


def decode(
    weights: Weights, caches: list[KVCache], inputs: ProgramInputs
) -> tuple[list[KVCache], Logits]:
    """The draw is a program of its own, so that no way of drawing compiles the stack again."""
    caches, x = forward(weights, caches, inputs)
    return caches, _logits(weights.embeddings, x)


def search(
    weights: Weights,
    caches: list[KVCache],
    inputs: ProgramInputs,
    rules: Rules,
    seen: Seen,
    count: int,
) -> tuple[list[KVCache], Candidates]:
    caches, x = forward(weights, caches, inputs)
    return caches, _candidates(weights.embeddings, x, rules, seen, count)


@jax.jit
def score(
    embeddings: Embeddings, x: Hidden, rows: Int[Array, " count"], targets: Int[Array, " count"]
) -> tuple[Float[Array, " count"], Bool[Array, " count"]]:
    """Each target's log-probability after its row, and whether it was the first choice."""
    logits = embeddings.logits(x[rows])
    return logprobs_of(logits, targets), logits.argmax(axis=1) == targets


@jax.jit
def rank(
    embeddings: Embeddings, x: Hidden, rows: Int[Array, " count"], targets: Int[Array, " count"]
) -> Ranks:
    """As `score`, with the likeliest tokens after each row."""
    return ranks(embeddings.logits(x[rows]), targets)  # type: ignore[no-any-return]


@jax.jit
def _embed(
    embeddings: Embeddings, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"]
) -> tuple[Hidden, TokenValues]:
    decoder = embeddings.decoder.module
    return decoder.embed(tokens[None], positions[None]), decoder.token_values(tokens[None])


def _through(
    blocks: list[Flat[Block]],
    caches: list[KVCache],
    x: Hidden,
    values: TokenValues,
    inputs: ProgramInputs,
) -> tuple[list[KVCache], Hidden]:
    updated = []
    for block, cache in zip(blocks, caches, strict=True):
        x, cache = _block(block, x, values, inputs, cache)
        updated.append(cache)
    return updated, x


@partial(jax.jit, donate_argnames="cache")
def _block(
    block: Flat[Block], x: Hidden, values: TokenValues, inputs: ProgramInputs, cache: KVCache
) -> tuple[Hidden, KVCache]:
    positions = inputs.positions.reshape(inputs.table.shape)
    slots = inputs.slots.reshape(inputs.table.shape)

    def attend_to_cache(q: Array, k: Array, v: Array, mask: Mask, *others: Any) -> Array:
        nonlocal cache
        if mask.causal:  # Self-attention is causal, and cross-attention is not.
            cache = cache.append(k, v, slots)
            return inputs.table.attend(positions, q, cache.keys, cache.values, mask, *others)
        assert inputs.source_table is not None
        return inputs.source_table.attend(positions, q, cache.keys, cache.values, mask, *others)

    # `encode` has cached a source's keys and values. Cross-attention still makes some of this
    # stand-in, but nothing reads them, so the compiler drops that work.
    source = Encoded(x, positions)
    side = SideInputs(positions, CAUSAL, source=source, token_values=values, kernel=attend_to_cache)
    x = block.module(x, side)
    return x, cache


@jax.jit
def _encoder_block(block: Flat[Block], x: Hidden, sources: EncoderInputs) -> Hidden:
    mask = Mask(segment_ids=sources.segment_ids[None])
    return block.module(x, SideInputs(sources.positions[None], mask))


@partial(jax.jit, donate_argnames="cache")
def _cache_source(
    embeddings: Embeddings, block: Flat[Block], x: Hidden, sources: EncoderInputs, cache: KVCache
) -> KVCache:
    encoder = cast(EncoderDecoder, embeddings.decoder.module).encoder
    attention = cast(CrossBlock, block.module).cross.attention
    keys, values = attention.keys_and_values(encoder.final_hidden(x), sources.positions[None])
    return cache.append(keys, values, sources.slots[None])


@partial(jax.jit, donate_argnames="cache")
def _keys_and_values(
    block: Flat[Block], x: Hidden, values: TokenValues, inputs: ProgramInputs, cache: KVCache
) -> KVCache:
    """The compiler drops whatever the result does not need."""
    _, filled = _block(block, x, values, inputs, cache)
    return filled  # type: ignore[no-any-return]


@jax.jit
def _logits(embeddings: Embeddings, x: Hidden) -> Logits:
    return embeddings.logits(x)


@partial(jax.jit, static_argnames="count")
def _candidates(
    embeddings: Embeddings, x: Hidden, rules: Rules, seen: Seen, count: int
) -> Candidates:
    logprobs = jax.nn.log_softmax(embeddings.logits(x))
    # As in Transformers, a search's penalty is on the log-probabilities, and not on the logits.
    scores, tokens = jax.lax.top_k(penalised(logprobs, seen, rules.repetition_penalty), count)
    return Candidates(tokens, scores, jnp.take_along_axis(logprobs, tokens, axis=1))
