"""One pass over a text that keeps what attention usually throws away: its weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.inference.engine import Engine
from lm.inference.planning import bucket
from lm.model.attention import Positions, attend, attention_weights
from lm.model.cross_attention import Source
from lm.model.decoder import Block, Decoder
from lm.model.layers import Dropout
from lm.model.masks import CAUSAL, Mask
from lm.model.similarity import Similarity
from lm.runtime.devices import true_precision
from lm.tokenizer.labels import label, labels

MAX_TOKENS = 256
MAX_WEIGHTS = 40_000_000  # A page of more than some 50 MB opens too slowly.
PREDICTIONS = 5


@dataclass(frozen=True, eq=False)
class AttentionMaps:
    """What a model attends to, and what it expects, at each token of a text."""

    model: str
    ids: list[int]
    tokens: list[str]
    """For display: spaces and newlines are visible, and a part of a character says so."""
    weights: Float[np.ndarray, "layers heads tokens tokens"]
    """`weights[layer, head, i, j]` is how much token i attends to token j."""
    surprise: list[float | None]
    """Of each token, in bits, given those before it. The first has none."""
    predictions: list[list[tuple[str, float]]]
    """After each token, the likeliest next ones and their probabilities."""


def longest_text(config: ModelConfig) -> int:
    fitting = int((MAX_WEIGHTS / (config.attention_layers * config.heads)) ** 0.5)
    return min(MAX_TOKENS, config.context, fitting)


def check_length(count: int, config: ModelConfig, what: str = "text") -> None:
    if count > (most := longest_text(config)):
        why = ", its context" * (most == config.context)
        raise UserError(
            f"The {what} has {count:,} tokens, and this model's attention maps take at most "
            f"{most}{why}. Give a shorter one."
        )


def attention_maps(name: str, engine: Engine, ids: list[int]) -> AttentionMaps:
    engine.check_ids(ids)
    with true_precision(engine.decoder.dtype, engine.devices[0].platform):
        x, layers = watched(engine.decoder.blocks, *padded(engine, ids), CAUSAL)
        expected = predictions_of(name, engine, x, ids)
    weights = np.stack([layer[:, : len(ids), : len(ids)] for layer in layers])
    return AttentionMaps(name, ids, labels(engine.tokenizer, ids), weights, *expected)


def padded(engine: Engine, ids: Sequence[int]) -> tuple[Float[Array, "time width"], Positions]:
    """The embeddings and positions of a text, at one of a few lengths."""
    row: Int[np.ndarray, "1 time"] = np.zeros((1, min(bucket(len(ids), 16), engine.context)), "i4")
    row[0, : len(ids)] = ids
    positions = jnp.asarray(np.arange(row.size)[None])
    return jax.jit(Decoder.embed)(engine.decoder, row, positions), positions


def watched(
    blocks: Sequence[Block],
    x: Array,
    positions: Positions,
    mask: Mask,
    source: Source | None = None,
) -> tuple[Array, list[Float[np.ndarray, "heads queries keys"]]]:
    """The blocks' result, and the weights of each attention in them, in order."""
    layers: list[np.ndarray] = []
    for block in blocks:
        x, seen = _watched(block, x, positions, mask, source)
        layers += map(np.asarray, seen)
    return x, layers


@jax.jit
def _watched(
    block: Block, x: Array, positions: Positions, mask: Mask, source: Source | None
) -> tuple[Array, list[Array]]:
    seen = []

    def watch(q: Array, k: Array, v: Array, mask: Mask, _: Dropout, how: Similarity) -> Array:
        seen.append(attention_weights(q, k, mask, how)[0])
        return attend(q, k, v, mask, similarity=how)

    return block(x, positions, mask, attend=watch, source=source)[0], seen


def predictions_of(
    name: str, engine: Engine, x: Float[Array, "time width"], ids: list[int]
) -> tuple[list[float | None], list[list[tuple[str, float]]]]:
    """Each token's surprise, and the likeliest tokens after it."""
    logits = jax.jit(Decoder.unembed)(engine.decoder, x)[:, : engine.vocab_size]
    logprobs = np.asarray(jax.nn.log_softmax(logits))[: len(ids)]
    if not np.isfinite(logprobs).all():
        raise UserError(f"{name} gives numbers that are not finite, so its weights are damaged.")
    likeliest = np.argsort(-logprobs, axis=1)[:, :PREDICTIONS]
    return [None, *(-logprobs[range(len(ids) - 1), ids[1:]] / np.log(2)).tolist()], [
        [(label(engine.tokenizer.piece(i)), float(np.exp(row[i]))) for i in best]
        for row, best in zip(logprobs, likeliest, strict=True)
    ]
