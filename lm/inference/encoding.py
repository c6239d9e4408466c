"""Models that read a text in one pass, with no cache: filling in blanks, and classifying."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lm.data.packing import best_fit
from lm.errors import UserError
from lm.inference.capacity import bucket
from lm.inference.engine import Engine
from lm.model.decoder import Block, Decoder
from lm.model.masks import Mask
from lm.model.side_inputs import Positions, SideInputs, TokenTypes
from lm.model.streams import UNSEEN, two_streams
from lm.runtime.devices import true_precision
from lm.tokenizer.framing import Framed

SHORTEST_ROW = 64
TOKENS_AT_ONCE = {"cpu": 1024}
TOKENS_AT_ONCE_ELSEWHERE = 16_384


def label_probabilities(
    engine: Engine,
    texts: Sequence[Framed],
    batch_size: int | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> Float[np.ndarray, "texts labels"]:
    """Texts are packed side by side into rows of one length, and each sees only itself."""
    sizes = np.array([len(text.ids) for text in texts])
    length = bucket(int(sizes.max()), SHORTEST_ROW)
    rows = best_fit(sizes, length)
    members = np.split(np.argsort(rows, kind="stable"), np.bincount(rows).cumsum()[:-1])
    at_once = min(batch_size or _rows_at_once(engine, length), bucket(len(members), 1))
    found = np.zeros((len(texts), len(engine.config.labels)))
    for first in range(0, len(members), at_once):
        ids, types, segment_ids, positions = np.zeros((4, at_once, length), np.int32)
        read_at = {}
        for row, numbers in enumerate(members[first : first + at_once]):
            for n, end in zip(numbers.tolist(), sizes[numbers].cumsum(), strict=True):
                here, text = (row, slice(start := end - sizes[n], end)), texts[n]
                engine.check_ids(text.ids.tolist())
                ids[here], types[here], segment_ids[here] = text.ids, text.token_types, n + 1
                positions[here], read_at[n] = range(sizes[n]), row * length + start + text.read_at
        mask = Mask(engine.config.is_causal, jnp.asarray(segment_ids))
        logprobs = _run(engine, _label_logprobs, ids, jnp.asarray(positions), mask, types)
        found[list(read_at)] = np.exp(logprobs[list(read_at.values())])
        advance(len(read_at))
    return _finite(found)


def hidden_logprobs(
    engine: Engine, ids: Sequence[int], hidden: Bool[np.ndarray, "rows time"]
) -> Float[np.ndarray, "hidden vocab"]:
    """Each row of `hidden` is a pass over the text, in which those tokens are hidden at once."""
    count, most = len(ids), bucket(int(hidden.sum(axis=1).max()), 1)
    length = min(bucket(count, 16), engine.context)
    at_once, found = min(_rows_at_once(engine, length), bucket(len(hidden), 1)), []
    for first in range(0, len(hidden), at_once):
        some = hidden[first : first + at_once]
        some = np.pad(some, ((0, at_once - len(some)), (0, length - count)))
        places = np.argsort(~some, axis=1, kind="stable")[:, :most].astype(np.int32)
        row, positions, mask, at = shown(engine, ids, some, places)
        at += row.shape[1] * np.arange(at_once)[:, None]
        head = partial(_token_logprobs, at=at.ravel(), ids=engine.vocab_size)
        logprobs = _run(engine, head, row, positions, mask)
        found.append(logprobs[np.take_along_axis(some, places, axis=1).ravel()])
    return _finite(np.concatenate(found))


def shown(
    engine: Engine,
    ids: Sequence[int],
    hidden: Bool[np.ndarray, "rows length"],
    places: Int[np.ndarray, "rows chosen"],
) -> tuple[Int[Array, "rows time"], Positions, Mask, Int[np.ndarray, "rows chosen"]]:
    """What the model gets, with padding, and where its predictions for `places` come out."""
    length, mask_id = hidden.shape[1], engine.tokenizer.mask_id
    row = np.broadcast_to(np.pad(ids, (0, length - len(ids))), hidden.shape).astype(np.int32)
    is_text = np.broadcast_to(np.arange(length) < len(ids), hidden.shape)
    if engine.config.family == "permutation":  # All come last in the order, so none sees another.
        both, at, mask = jax.jit(two_streams)(row, np.where(is_text, hidden, UNSEEN), places)
        return both, at, mask, np.tile(length + np.arange(places.shape[1]), (len(places), 1))
    if hidden.any() and mask_id >= (engine.config.vocab_size or 0):
        raise UserError("The model has no embedding for [MASK], since its tokenizer names none.")
    mask, positions = Mask(segment_ids=jnp.asarray(is_text, "int32")), np.arange(length)[None]
    return jnp.asarray(np.where(hidden, mask_id, row)), jnp.asarray(positions), mask, places.copy()


def _rows_at_once(engine: Engine, length: int) -> int:
    return max(
        1, TOKENS_AT_ONCE.get(engine.devices[0].platform, TOKENS_AT_ONCE_ELSEWHERE) // length
    )


def _run(
    engine: Engine,
    head: Callable[[Decoder, Array], Array],
    ids: Int[Array | np.ndarray, "rows time"],
    positions: Positions,
    mask: Mask,
    types: Int[np.ndarray, "rows time"] | None = None,
) -> Float[np.ndarray, "rows logits"]:
    """Block by block, so that one is compiled for all."""
    model = engine.decoder
    with true_precision(model.dtype, engine.devices[0].platform):
        x = _embed(model, ids, positions, types)
        for block in model.blocks:
            x = _block(block, x, positions, mask, types)
        return np.asarray(head(model, x))


@jax.jit
def _embed(model: Decoder, ids: Array, positions: Positions, types: TokenTypes) -> Array:
    return model.embed(ids, positions, types).astype(model.dtype)


@jax.jit
def _block(block: Block, x: Array, positions: Positions, mask: Mask, types: TokenTypes) -> Array:
    return block(x, SideInputs(positions, mask, token_types=types))


@jax.jit
def _label_logprobs(model: Decoder, x: Float[Array, "tokens width"]) -> Array:
    assert model.classifier is not None
    return jax.nn.log_softmax(model.classifier(model.final_hidden(x)))


@partial(jax.jit, static_argnames="ids")
def _token_logprobs(
    model: Decoder, x: Float[Array, "tokens width"], at: Int[Array, " chosen"], ids: int
) -> Array:
    return jax.nn.log_softmax(model.unembed(x[at])[:, :ids])


def _finite(values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    if not np.isfinite(values).all():
        raise UserError("The model gives numbers that are not finite, so its weights are damaged.")
    return values
