"""One pass over a text that keeps what attention usually throws away: its weights."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.inference.engine import Engine
from lm.inference.planning import bucket
from lm.model.attention import attend, attention_weights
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


def check_length(count: int, config: ModelConfig) -> None:
    fitting = int((MAX_WEIGHTS / (config.layers * config.heads)) ** 0.5)
    if count > (most := min(MAX_TOKENS, config.context, fitting)):
        why = ", its context" * (most == config.context)
        raise UserError(
            f"The text has {count:,} tokens, and this model's attention maps take at most "
            f"{most}{why}. Give a shorter one."
        )


@jax.jit
def _watched(block: Block, x: Array, positions: Array) -> tuple[Array, Array]:
    seen = []

    def watch(q: Array, k: Array, v: Array, mask: Mask, _: Dropout, how: Similarity) -> Array:
        seen.append(attention_weights(q, k, mask, how))
        return attend(q, k, v, mask, similarity=how)

    x, _ = block(x, positions, CAUSAL, attend=watch)
    return x, seen[0][0]


def attention_maps(name: str, engine: Engine, ids: list[int]) -> AttentionMaps:
    engine.check_ids(ids)
    decoder, tokenizer, count = engine.decoder, engine.tokenizer, len(ids)
    padded: Int[np.ndarray, "1 time"] = np.zeros((1, min(bucket(count, 16), engine.context)), "i4")
    padded[0, :count] = ids
    positions, layers = np.arange(padded.size)[None], []
    with true_precision(decoder.dtype, engine.devices[0].platform):
        x = jax.jit(Decoder.embed)(decoder, padded, positions)
        for block in decoder.blocks:
            x, weights = _watched(block, x, positions)
            layers.append(np.asarray(weights)[:, :count, :count])
        logits = jax.jit(Decoder.unembed)(decoder, x)[:, : engine.vocab_size]
    logprobs = np.asarray(jax.nn.log_softmax(logits))[:count]
    if not np.isfinite(logprobs).all():
        raise UserError(f"{name} gives numbers that are not finite, so its weights are damaged.")
    likeliest = np.argsort(-logprobs, axis=1)[:, :PREDICTIONS]
    return AttentionMaps(
        name,
        ids,
        labels(tokenizer, ids),
        np.stack(layers),
        [None, *(-logprobs[range(count - 1), ids[1:]] / np.log(2)).tolist()],
        [
            [(label(tokenizer.piece(i)), float(np.exp(row[i]))) for i in best]
            for row, best in zip(logprobs, likeliest, strict=True)
        ],
    )
