"""Models that read a text in one pass, with no cache: filling in blanks, and classifying."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lm.config.kinds import MASKED, PERMUTATION, pretrained_kind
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

Flags = Bool[np.ndarray, "rows time"]
Places = Int[np.ndarray, "rows chosen"]

SHORTEST_TEXT = 16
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
    row_of_each = best_fit(sizes, length)
    rows = np.split(np.argsort(row_of_each, kind="stable"), np.bincount(row_of_each).cumsum()[:-1])
    at_once = min(batch_size or _rows_at_once(engine, length), bucket(len(rows), 1))
    found = np.zeros((len(texts), len(engine.config.labels)))
    for first in range(0, len(rows), at_once):
        ids, types, segment_ids, positions = np.zeros((4, at_once, length), np.int32)
        read_at = {}  # for each text, the place in the stream at which its label is read
        for row, members in enumerate(rows[first : first + at_once]):
            start = 0
            for n in members.tolist():
                text = texts[n]
                engine.check_ids(text.ids.tolist())
                here = row, slice(start, start + sizes[n])
                ids[here] = text.ids
                types[here] = text.token_types
                segment_ids[here] = n + 1  # Padding has 0.
                positions[here] = range(sizes[n])
                read_at[n] = row * length + start + text.read_at
                start += sizes[n]
        mask = Mask(engine.config.is_causal, jnp.asarray(segment_ids))
        logprobs = _run(engine, _label_logprobs, ids, jnp.asarray(positions), mask, types)
        found[list(read_at)] = np.exp(logprobs[list(read_at.values())])
        advance(len(read_at))
    return _finite(found)


def hidden_logprobs(
    engine: Engine, ids: Sequence[int], hidden: Bool[np.ndarray, "rows time"]
) -> Float[np.ndarray, "hidden vocab"]:
    """Each row of `hidden` is a pass over the text, in which those tokens are hidden at once."""
    most_hidden = bucket(int(hidden.sum(axis=1).max()), 1)
    length = padded_length(engine, len(ids))
    at_once = min(_rows_at_once(engine, length), bucket(len(hidden), 1))
    found = []
    for first in range(0, len(hidden), at_once):
        batch = hidden[first : first + at_once]
        batch = np.pad(batch, ((0, at_once - len(batch)), (0, length - len(ids))))
        places = np.argsort(~batch, axis=1, kind="stable")[:, :most_hidden].astype(np.int32)
        given = with_hidden(engine, ids, batch, places)
        in_stream = given.outputs + given.ids.shape[1] * np.arange(at_once)[:, None]
        head = partial(_token_logprobs, places=in_stream.ravel(), vocab_size=engine.vocab_size)
        logprobs = _run(engine, head, given.ids, given.positions, given.mask)
        found.append(logprobs[np.take_along_axis(batch, places, axis=1).ravel()])
    return _finite(np.concatenate(found))


def padded_length(engine: Engine, tokens: int) -> int:
    """One of a few lengths, so that few programs are compiled."""
    return min(bucket(tokens, SHORTEST_TEXT), engine.context)


class HiddenText(NamedTuple):
    """What the model gets of a text in which some tokens are hidden."""

    ids: Int[Array, "rows time"]
    positions: Positions
    mask: Mask
    outputs: Places  # where in each row the predictions for the chosen places come out


def with_hidden(engine: Engine, ids: Sequence[int], hidden: Flags, places: Places) -> HiddenText:
    length = hidden.shape[1]
    rows = np.broadcast_to(np.pad(ids, (0, length - len(ids))), hidden.shape).astype(np.int32)
    is_text = np.broadcast_to(np.arange(length) < len(ids), hidden.shape)
    return _HIDING[pretrained_kind(engine.config)](engine, rows, is_text, hidden, places)


def _behind_masks(
    engine: Engine,
    rows: Int[np.ndarray, "rows time"],
    is_text: Flags,
    hidden: Flags,
    places: Places,
) -> HiddenText:
    mask_id = engine.tokenizer.mask_id
    if hidden.any() and mask_id >= (engine.config.vocab_size or 0):
        raise UserError("The model has no embedding for [MASK], since its tokenizer names none.")
    ids = jnp.asarray(np.where(hidden, mask_id, rows))
    positions = jnp.asarray(np.arange(rows.shape[1])[None])
    return HiddenText(ids, positions, Mask(segment_ids=jnp.asarray(is_text, "int32")), places)


def _last_in_the_order(
    engine: Engine,
    rows: Int[np.ndarray, "rows time"],
    is_text: Flags,
    hidden: Flags,
    places: Places,
) -> HiddenText:
    """The hidden tokens share the last rank, so none of them sees another."""
    ids, positions, mask = jax.jit(two_streams)(rows, np.where(is_text, hidden, UNSEEN), places)
    queries = rows.shape[1] + np.arange(places.shape[1])  # They follow the content stream.
    return HiddenText(ids, positions, mask, np.tile(queries, (len(places), 1)))


_HIDING = {MASKED: _behind_masks, PERMUTATION: _last_in_the_order}


def _rows_at_once(engine: Engine, length: int) -> int:
    tokens = TOKENS_AT_ONCE.get(engine.devices[0].platform, TOKENS_AT_ONCE_ELSEWHERE)
    return max(1, tokens // length)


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
        x, side = _embed(model, ids, positions, mask, types)
        for block in model.blocks:
            x = _block(block, x, side)
        return np.asarray(head(model, x))


@jax.jit
def _embed(
    model: Decoder, ids: Array, positions: Positions, mask: Mask, types: TokenTypes
) -> tuple[Array, SideInputs]:
    side = SideInputs(positions, mask, token_types=types, token_values=model.token_values(ids))
    return model.embed(ids, positions, types).astype(model.dtype), side


@jax.jit
def _block(block: Block, x: Array, side: SideInputs) -> Array:
    return block(x, side)


@jax.jit
def _label_logprobs(model: Decoder, x: Float[Array, "tokens width"]) -> Array:
    assert model.classifier is not None
    return jax.nn.log_softmax(model.classifier(model.final_hidden(x)))


@partial(jax.jit, static_argnames="vocab_size")
def _token_logprobs(
    model: Decoder, x: Float[Array, "tokens width"], places: Int[Array, " chosen"], vocab_size: int
) -> Array:
    return jax.nn.log_softmax(model.unembed(x[places])[:, :vocab_size])


def _finite(values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    if not np.isfinite(values).all():
        raise UserError("The model gives numbers that are not finite, so its weights are damaged.")
    return values
