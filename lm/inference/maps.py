"""One pass over a text that keeps what attention usually throws away: its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.inference.capacity import bucket
from lm.inference.encoding import hidden_logprobs, shown
from lm.inference.engine import Engine
from lm.model.attention import attend, attention_weights
from lm.model.decoder import Block, Decoder
from lm.model.layers import Dropout
from lm.model.masks import CAUSAL, Mask
from lm.model.side_inputs import Encoded, Positions, SideInputs
from lm.model.similarity import Similarity
from lm.runtime.devices import true_precision
from lm.tokenizer.base import MASK
from lm.tokenizer.labels import label_of, labels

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
    """Of each token, in bits, given those before it. The first has none.

    BERT's and XLNet's is given all the others, with that token alone hidden.
    """
    predictions: list[list[tuple[str, float]]]
    """After each token, the likeliest next ones and their probabilities.

    BERT's and XLNet's are the likeliest in its place. A classifier has none, and no surprise.
    """
    causal: bool = field(default=True, kw_only=True)
    """Whether each token sees only those before it."""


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
        is_classifier = bool(engine.config.labels)
        expected = _nothing(ids) if is_classifier else predictions_of(name, engine, x, ids)
    weights = np.stack([layer[:, : len(ids), : len(ids)] for layer in layers])
    return AttentionMaps(name, ids, labels(engine.tokenizer, ids), weights, *expected)


def two_sided_maps(name: str, engine: Engine, ids: list[int], blanks: list[int]) -> AttentionMaps:
    """For BERT, and XLNet's content stream. `blanks` are the places of [MASK]."""
    count, tokenizer = len(ids), engine.tokenizer
    readable = [tokenizer.end_of_text if n in blanks else i for n, i in enumerate(ids)]
    engine.check_ids(readable)
    hidden = np.isin(np.arange(min(bucket(count, 16), engine.context)), blanks)[None]
    row, positions, mask, _ = shown(engine, readable, hidden, np.zeros((1, 0), np.int32))
    with true_precision(engine.decoder.dtype, engine.devices[0].platform):
        x = jax.jit(Decoder.embed)(engine.decoder, row, positions)
        _, layers = watched(engine.decoder.blocks, x, positions, mask)
    surprise, predictions = _nothing(ids)
    places = [n for n, i in enumerate(readable) if n in blanks or i not in tokenizer.special_ids]
    if places and engine.config.predicts_tokens and count > len(blanks) + 1:
        each = np.eye(count, dtype=bool)[places] | hidden[:, :count]  # a pass for each token
        own = np.eye(count, dtype=bool)[places][each]
        for n, logprobs in zip(places, hidden_logprobs(engine, readable, each)[own], strict=True):
            surprise[n] = None if n in blanks else float(-logprobs[ids[n]] / np.log(2))
            predictions[n] = _likeliest(engine, logprobs)
    tokens = [MASK if n in blanks else text for n, text in enumerate(labels(tokenizer, readable))]
    weights = np.stack([layer[:, :count, :count] for layer in layers])
    return AttentionMaps(name, ids, tokens, weights, surprise, predictions, causal=False)


def _nothing(ids: list[int]) -> tuple[list[float | None], list[list[tuple[str, float]]]]:
    return [None] * len(ids), [[] for _ in ids]


def _likeliest(engine: Engine, logprobs: Float[np.ndarray, " vocab"]) -> list[tuple[str, float]]:
    best = np.argsort(-logprobs)[:PREDICTIONS]
    return [(label_of(engine.tokenizer, i), float(np.exp(logprobs[i]))) for i in best]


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
    source: Encoded | None = None,
) -> tuple[Array, list[Float[np.ndarray, "heads queries keys"]]]:
    """The blocks' result, and the weights of each attention in them, in order."""
    layers: list[np.ndarray] = []
    for block in blocks:
        x, seen = _watched(block, x, positions, mask, source)
        layers += map(np.asarray, seen)
    return x, layers


@jax.jit
def _watched(
    block: Block, x: Array, positions: Positions, mask: Mask, source: Encoded | None
) -> tuple[Array, list[Array]]:
    seen = []

    def watch(q: Array, k: Array, v: Array, mask: Mask, _: Dropout, how: Similarity) -> Array:
        seen.append(attention_weights(q, k, mask, how)[0])
        return attend(q, k, v, mask, similarity=how)

    return block(x, SideInputs(positions, mask, source=source, kernel=watch)), seen


def predictions_of(
    name: str, engine: Engine, x: Float[Array, "time width"], ids: list[int]
) -> tuple[list[float | None], list[list[tuple[str, float]]]]:
    """Each token's surprise, and the likeliest tokens after it."""
    logits = jax.jit(Decoder.unembed)(engine.decoder, x)[:, : engine.vocab_size]
    logprobs = np.asarray(jax.nn.log_softmax(logits))[: len(ids)]
    if not np.isfinite(logprobs).all():
        raise UserError(f"{name} gives numbers that are not finite, so its weights are damaged.")
    surprise = -logprobs[range(len(ids) - 1), ids[1:]] / np.log(2)
    return [None, *surprise.tolist()], [_likeliest(engine, row) for row in logprobs]
