"""`lm.attention`, and the types that it returns."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jaxtyping import Float

from lm.api.model import AnyModel, handle_of
from lm.config.addresses import local_output
from lm.config.base import Precision
from lm.errors import UserError, some
from lm.files import output_kind
from lm.inference.maps import TextMaps, maps_of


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

    def __str__(self) -> str:
        layers, heads, count, _ = self.weights.shape
        return f"{some(layers, 'layer')} of {some(heads, 'head')} on {some(count, 'token')}."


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

    def __str__(self) -> str:
        return f"the encoder's, the decoder's and cross-attention for: {self.target}"


def attention(
    model: AnyModel,
    text: str,
    *,
    out: str | Path | None = None,
    layer: int = 0,
    head: int = 0,
    precision: Precision = "float32",
    target: str | None = None,
) -> AttentionMaps:
    """Every head's weights on `text`. `out` gets a page (.html) or a figure (.png or .svg).

    `layer` and `head`, counted from 0, choose the head that is shown large. An encoder-decoder
    gives `TranslationMaps`, of its own translation of `text`, or else of `target`.
    """
    path = None if out is None else local_output(out, "--out")
    kind = output_kind(path, ("html", "png", "svg")) if path else None
    if not isinstance(text, str) or not text:
        raise UserError("Attention maps need a text, and one that is not empty.")
    handle = handle_of(model)
    _check_number("layer", layer, max(handle.config.layers, handle.config.encoder_layers))
    _check_number("head", head, handle.config.heads)
    found = maps_of(handle, text, target, precision)
    if path and kind:
        from lm.reports.maps import write_maps  # Matplotlib is slow to import.

        write_maps(found, layer, head, path, kind)
    return _public(found)


def _check_number(what: str, number: int, count: int) -> None:
    if not 0 <= number < count:
        raise UserError(f"There is no {what} {number}: the model has {count}, counted from 0.")


def _public(found: TextMaps) -> AttentionMaps:
    own = found.maps["self"]
    common = (found.model, found.ids, own.rows, own.weights, *found.expected)
    if found.translation is None:
        return AttentionMaps(*common, causal=own.is_triangular)
    return TranslationMaps(
        *common,
        target=found.translation,
        source_tokens=found.maps["encoder"].rows,
        encoder_weights=found.maps["encoder"].weights,
        cross_weights=found.maps["cross"].weights,
        source_words=found.maps["alignment"].columns,
        target_words=found.maps["alignment"].rows,
        alignment=found.maps["alignment"].weights,
    )
