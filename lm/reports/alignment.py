"""An encoder-decoder's attention, as a page to explore or as a static figure."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm.inference.translation_maps import TranslationMaps
from lm.reports.attention import (
    drawable,
    note_missing_glyphs,
    packed,
    scripted,
    show_heads,
    show_map,
    tick_labels,
)
from lm.reports.rendering import clipped, page


class View(NamedTuple):
    title: str
    about: str
    rows: list[str]
    columns: list[str]
    weights: Float[np.ndarray, "layers heads rows columns"]
    is_causal: bool = False


def views(maps: TranslationMaps) -> list[View]:
    return [
        View(
            "Cross-attention",
            "Each row is a word of the translation, and shows which words of the source the "
            "decoder looked at as it chose that word.",
            maps.target_words,
            maps.source_words,
            maps.alignment,
        ),
        View(
            "The encoder's attention",
            "Each token of the source looks at all of the source, before it and after it.",
            maps.source_tokens,
            maps.source_tokens,
            maps.encoder_weights,
        ),
        View(
            "The decoder's attention",
            "Each token of the translation looks at itself and those before it. Grey cells are "
            "later tokens, which it cannot see.",
            maps.tokens,
            maps.tokens,
            maps.weights,
            is_causal=True,
        ),
    ]


def alignment_page(maps: TranslationMaps, text: str, layer: int, head: int) -> str:
    shown = [(view, packed(view.weights)) for view in views(maps)]
    chosen = {"layer": layer, "head": head} | scripted("alignment.js")
    return page("alignment.html", maps=maps, text=text, views=shown, **chosen)


def draw_alignment(maps: TranslationMaps, layer: int, head: int) -> Figure:
    """The mean of all cross-attention, and of each kind, every head and one of them enlarged."""
    figure = Figure(figsize=(22, 10), layout="constrained")
    grid = figure.add_gridspec(2, 4, width_ratios=[1.9, 1, 1, 1], height_ratios=[3, 2])
    shown, mean = views(maps), figure.add_subplot(grid[:, 0])
    image = show_map(mean, maps.alignment.mean(axis=(0, 1)))
    _label(mean, shown[0], points=13)
    mean.set_title(f"Cross-attention in {drawable(clipped(maps.model, 40))}: the mean of all heads")
    mean.set(xlabel="the source word that it looks at", ylabel="target word")
    figure.colorbar(image, ax=mean, label="share of its attention", shrink=0.6)
    for column, view in enumerate(shown, start=1):
        one, every = (figure.add_subplot(grid[row, column]) for row in range(2))
        own, weights = min(layer, len(view.weights) - 1), view.weights
        if view.is_causal:
            weights = np.where(np.tri(len(view.rows), dtype=bool), weights, np.nan)
        show_map(one, weights[own, head])
        _label(one, view, points=9)
        one.set_title(f"{view.title}: layer {own}, head {head}")
        show_heads(every, weights, own, head)
    note_missing_glyphs(maps.source_tokens + maps.tokens)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _label(axes: Axes, view: View, points: int) -> None:
    size = min(points, 28 * points / max(len(view.rows), len(view.columns)))
    axes.set_yticks(*tick_labels(view.rows), fontsize=size)
    axes.set_xticks(*tick_labels(view.columns), fontsize=size, rotation=90)
