"""An encoder-decoder's attention, as a page to explore or as a static figure."""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm.inference.maps import AttentionMap, MapName, TextMaps
from lm.reports.attention import (
    drawable,
    note_missing_glyphs,
    packed,
    scripted,
    show_heads,
    show_map,
    tick_labels,
    visible_weights,
)
from lm.reports.rendering import clipped, page


class MapView(NamedTuple):
    title: str
    about: str
    map: AttentionMap


_SHOWN: dict[MapName, tuple[str, str]] = {
    "alignment": (
        "Cross-attention",
        "Each row is a word of the translation, and shows which words of the source the decoder "
        "looked at as it chose that word.",
    ),
    "encoder": (
        "The encoder's attention",
        "Each token of the source looks at all of the source, before it and after it.",
    ),
    "self": (
        "The decoder's attention",
        "Each token of the translation looks at itself and those before it. Grey cells are later "
        "tokens, which it cannot see.",
    ),
}


def _views(found: TextMaps) -> list[MapView]:
    return [MapView(title, about, found.maps[name]) for name, (title, about) in _SHOWN.items()]


def alignment_page(found: TextMaps, layer: int, head: int) -> str:
    return page(
        "alignment.html",
        found=found,
        views=[(view, packed(view.map.weights)) for view in _views(found)],
        layer=layer,
        head=head,
        **scripted("alignment.js"),
    )


def draw_alignment(found: TextMaps, layer: int, head: int) -> Figure:
    """The mean of all cross-attention, and of each kind, every head and one of them enlarged."""
    figure = Figure(figsize=(22, 10), layout="constrained")
    grid = figure.add_gridspec(2, 4, width_ratios=[1.9, 1, 1, 1], height_ratios=[3, 2])
    mean = figure.add_subplot(grid[:, 0])
    image = show_map(mean, found.maps["alignment"].weights.mean(axis=(0, 1)))
    _label(mean, found.maps["alignment"], points=13)
    name = drawable(clipped(found.model, 40))
    mean.set_title(f"Cross-attention in {name}: the mean of all heads")
    mean.set(xlabel="the source word that it looks at", ylabel="target word")
    figure.colorbar(image, ax=mean, label="share of its attention", shrink=0.6)
    for column, view in enumerate(_views(found), start=1):
        one = figure.add_subplot(grid[0, column])
        every = figure.add_subplot(grid[1, column])
        weights = visible_weights(view.map)
        own_layer = min(layer, len(weights) - 1)  # The two stacks may differ in depth.
        show_map(one, weights[own_layer, head])
        _label(one, view.map, points=9)
        one.set_title(f"{view.title}: layer {own_layer}, head {head}")
        show_heads(every, weights, own_layer, head)
    note_missing_glyphs(found.maps["encoder"].rows + found.maps["self"].rows)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _label(axes: Axes, shown: AttentionMap, points: int) -> None:
    size = min(points, 28 * points / max(len(shown.rows), len(shown.columns)))
    axes.set_yticks(*tick_labels(shown.rows), fontsize=size)
    axes.set_xticks(*tick_labels(shown.columns), fontsize=size, rotation=90)
