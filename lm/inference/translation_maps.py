"""An encoder-decoder's three kinds of attention, and the alignment of words that one implies."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from lm.inference.engine import Engine
from lm.inference.maps import AttentionMaps, padded, predictions_of, watched
from lm.inference.requests import split_source
from lm.model.encoder import EncoderDecoder
from lm.model.masks import Mask
from lm.model.side_inputs import Encoded
from lm.runtime.devices import true_precision
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.labels import label, labels

START, END = "⟨start⟩", "⟨end⟩"


@dataclass(frozen=True, eq=False)
class TranslationMaps(AttentionMaps):
    """An encoder-decoder's. `tokens` and `weights` are the decoder's, from its start token on."""

    target: str
    source_tokens: list[str]
    encoder_weights: Float[np.ndarray, "encoder_layers heads source_tokens source_tokens"]
    cross_weights: Float[np.ndarray, "layers heads tokens source_tokens"]
    """Row i is where the decoder looks as it chooses the token after token i."""
    source_words: list[str]
    target_words: list[str]
    alignment: Float[np.ndarray, "layers heads target_words source_words"]
    """`cross_weights` by words: summed over a source word's tokens, averaged over a target's."""


def translation_maps(
    name: str, engine: Engine, prompt: tuple[int, ...], target: list[int]
) -> TranslationMaps:
    model, tokenizer = engine.decoder, engine.tokenizer
    assert isinstance(model, EncoderDecoder)
    engine.check_ids([*prompt, *target])
    source, first = split_source(prompt, tokenizer, engine.config)
    ids = [*first, *target]
    with true_precision(model.dtype, engine.devices[0].platform):
        x, positions = padded(engine, source)
        is_real = (positions < len(source)).astype(np.int32)
        x, encoder = watched(model.encoder.blocks, x, positions, Mask(segment_ids=is_real))
        encoded = Encoded(model.encoder.final_hidden(x), positions, is_real)
        x, positions = padded(engine, ids)
        mask = Mask(causal=True, segment_ids=jnp.ones_like(positions))
        x, decoder = watched(model.blocks, x, positions, mask, encoded)
        surprise, predictions = predictions_of(name, engine, x, ids)

    cross = np.stack(decoder[1::2])[..., : len(ids), : len(source)]
    (source_words, columns), (target_words, rows) = (_words(tokenizer, t) for t in (prompt, target))
    by_words = np.add.reduceat(np.add.reduceat(cross, columns, axis=3), rows, axis=2)
    return TranslationMaps(
        name,
        ids,
        [START, *labels(tokenizer, target)],
        np.stack(decoder[::2])[..., : len(ids), : len(ids)],
        surprise,
        predictions,
        tokenizer.decode(target).strip(),
        [*labels(tokenizer, prompt), END],
        np.stack(encoder)[..., : len(source), : len(source)],
        cross,
        source_words,
        target_words,
        by_words / np.diff([*rows, len(ids)]).astype(np.float32)[:, None],
    )


def _words(tokenizer: Tokenizer, ids: tuple[int, ...] | list[int]) -> tuple[list[str], list[int]]:
    """The words and punctuation, then the end token; and the token at which each starts."""
    pieces, starts = [tokenizer.piece(i) for i in ids], [0]
    for n in range(1, len(ids)):
        before, after = (
            b"".join(p).decode(errors="replace") for p in (pieces[starts[-1] : n], pieces[n:])
        )
        is_inside = b"\x80" <= pieces[n][:1] < b"\xc0"  # of a character
        if not (is_inside or before.isspace() or _joins(before[-1:], after[:1])):
            starts.append(n)
    cuts = [*starts, len(ids)] if ids else [0]
    words = [b"".join(pieces[a:b]) for a, b in pairwise(cuts)]
    return [*(label(word.strip() or word) for word in words), END], cuts


def _joins(last: str, first: str) -> bool:
    """Chinese, Japanese and Thai put no spaces between words, so their tokens stay apart."""
    is_letter = all(c.isalnum() or unicodedata.category(c).startswith("M") for c in last + first)
    return is_letter and not re.match("[\u0e00-\u0eff\u3040-\u9fff]", first)
