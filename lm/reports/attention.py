"""Attention maps as a page to explore, or as a static figure."""

import hashlib
import re
import unicodedata

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.patches import Rectangle

from lm.errors import log, some
from lm.inference.maps import AttentionMaps
from lm.reports.rendering import COLOURS, TEMPLATES, clipped, page

LABELLED_TOKENS = 64  # Beyond this, a figure labels only some.
LONGEST_LABEL = 22
TILE_PIXELS = 1000  # across the grid of all heads


def attention_page(maps: AttentionMaps, text: str, layer: int, head: int) -> str:
    layers, heads, count, _ = maps.weights.shape
    script = (TEMPLATES / "attention.js").read_text("utf-8")
    triangles = maps.weights[..., *np.tril_indices(count)]
    kinds = [unicodedata.bidirectional(character) for character in "".join(maps.tokens)]
    return page(
        "attention.html",
        maps=maps,
        text=text,
        layers=layers,
        heads=heads,
        some=some,
        has_parts=any(re.search(r" \d+/\d+$|\\x", token) for token in maps.tokens),
        direction="rtl" if kinds.count("R") + kinds.count("AL") > kinds.count("L") else "ltr",
        data={
            "tokens": maps.tokens,
            "surprise": maps.surprise,
            "predictions": maps.predictions,
            "heads": heads,
            "head": layer * heads + head,
        },
        weights=np.rint(65535 * triangles.clip(0, 1)).astype("<u2").tobytes(),
        script=script,
        script_hash=hashlib.sha256(script.encode()).digest(),
    )


def draw_attention(maps: AttentionMaps, layer: int, head: int) -> Figure:
    """Every head, one of them enlarged, and each token's surprise."""
    layers, heads, count, _ = maps.weights.shape
    height = float(np.clip(8 * layers / heads, 8, 20))
    figure = Figure(figsize=(17, height + 2), layout="constrained")
    axes = figure.subplot_mosaic([["all", "one"], ["all", "surprise"]], height_ratios=[3, 1])
    colours = colormaps["Blues"].with_extremes(bad="white")
    shown = np.where(np.tri(count, dtype=bool), maps.weights, np.nan)

    # A pixel shows its largest weight, or a long text's thin diagonals would be lost.
    tiles, starts = shown, np.arange(0, count, -(-count * max(heads, layers) // TILE_PIXELS))
    for axis in (2, 3):
        tiles = np.fmax.reduceat(tiles, starts, axis=axis)
    gap = max(1, len(starts) // 12)
    tiles = np.pad(tiles, [(0, 0), (0, 0), (gap, gap), (gap, gap)], constant_values=np.nan)
    grid = tiles.swapaxes(1, 2).reshape(layers * tiles.shape[2], -1)
    extent = (-0.5, heads - 0.5, layers - 0.5, -0.5)
    scale = PowerNorm(0.5, 0, 1)
    axes["all"].imshow(grid, colours, scale, extent=extent, interpolation="nearest")
    axes["all"].set(xticks=range(heads), yticks=range(layers), xlabel="head", ylabel="layer")
    axes["all"].add_patch(Rectangle((head - 0.5, layer - 0.5), 1, 1, fill=False, clip_on=False))
    axes["all"].set_title(
        f"Attention in {_drawable(clipped(maps.model, 50))}: a map for every head"
    )

    image = axes["one"].imshow(
        shown[layer, head], colours, scale, aspect="auto", interpolation="nearest"
    )
    axes["one"].set_title(f"Layer {layer}, head {head}: each row shows where a token looks")
    axes["one"].set(xlabel="the token that it looks at", ylabel="token")
    figure.colorbar(image, ax=axes["one"], label="share of its attention", shrink=0.7)
    axes["surprise"].bar(range(count), [bits or 0 for bits in maps.surprise], color=COLOURS[1])
    axes["surprise"].set(xlim=(-0.5, count - 0.5), ylim=(0, None), ylabel="surprise, in bits")
    axes["surprise"].set_title("How unlikely the model found each token: n bits is 1 in 2ⁿ")
    _label(axes["one"], axes["surprise"], maps.tokens)
    for each in axes.values():
        each.spines[["top", "right"]].set_visible(False)
    return figure


def _label(head: Axes, surprise: Axes, tokens: list[str]) -> None:
    surprise.set_xlabel("· is a space, ↵ a newline, and 1/2 a part of a character")
    every = -(-len(tokens) // LABELLED_TOKENS)
    places, tokens = range(0, len(tokens), every), tokens[::every]
    if every > 1:
        head.set_ylabel(f"token (1 in {every} is labelled)")
    texts = [_drawable(token) for token in tokens]
    if texts != tokens:
        log.info("Note: the figure's font lacks some characters, so it has their codes. Try .html.")
    texts = [text.replace("␣", "·") for text in texts]  # This font hangs ␣ into the next line.
    texts = [t if len(t) <= LONGEST_LABEL else t[: LONGEST_LABEL - 1] + "…" for t in texts]
    size = min(10, 380 / len(tokens))
    head.set_yticks(places, texts, fontsize=size)
    for axes in (head, surprise):
        axes.set_xticks(places, texts, fontsize=size, rotation=90)


def _drawable(text: str) -> str:
    """A character that the font lacks is written as its code, and not as an empty box."""
    font = get_font(findfont(FontProperties()))
    return "".join(c if font.get_char_index(ord(c)) else f"⟨U+{ord(c):04X}⟩" for c in text)
