"""Attention maps as a page to explore, or as a static figure."""

import hashlib
import math
import re
import unicodedata
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from lm.errors import log, some
from lm.inference.maps import AttentionMap, TextMaps
from lm.reports.rendering import COLOURS, TEMPLATES, clipped, page

LABELLED_TOKENS = 64  # Beyond this, a figure labels only some.
LONGEST_LABEL = 22
TILE_PIXELS = 1000  # across the grid of all heads
_BLUES = colormaps["Blues"].with_extremes(bad="white")


def attention_page(found: TextMaps, layer: int, head: int) -> str:
    own = found.maps["self"]
    layers, heads, count, _ = own.weights.shape
    visible = own.weights[..., *np.tril_indices(count)] if own.is_triangular else own.weights
    written = "".join(own.rows)
    kinds = [unicodedata.bidirectional(character) for character in written]
    shared = {"tokens": own.rows, "causal": own.is_triangular, **found.expected._asdict()}
    return page(
        "attention.html",
        maps={"model": found.model, **shared},
        text=found.text,
        layers=layers,
        heads=heads,
        some=some,
        predicts=any(found.expected.predictions),
        has_parts=any(re.search(r" \d+/\d+$|\\x", token) for token in own.rows),
        has_pieces=any(token.startswith("##") for token in own.rows) and "␣" not in written,
        direction="rtl" if kinds.count("R") + kinds.count("AL") > kinds.count("L") else "ltr",
        data={**shared, "heads": heads, "head": layer * heads + head},
        weights=packed(visible),
        **scripted("attention.js"),
    )


def packed(weights: Float[np.ndarray, "..."]) -> bytes:
    return bytes(np.rint(np.iinfo(np.uint16).max * weights.clip(0, 1)).astype("<u2").tobytes())


def scripted(name: str) -> dict[str, object]:
    """A page's script, and the hash by which it alone may run."""
    script = "".join((TEMPLATES / each).read_text("utf-8") for each in ("weights.js", name))
    return {"script": script, "script_hash": hashlib.sha256(script.encode()).digest()}


def draw_attention(found: TextMaps, layer: int, head: int) -> Figure:
    """Every head, one of them enlarged, and each token's surprise."""
    own = found.maps["self"]
    layers, heads, count, _ = own.weights.shape
    height = float(np.clip(8 * layers / heads, 8, 20))
    figure = Figure(figsize=(17, height + 2), layout="constrained")
    axes = figure.subplot_mosaic([["all", "one"], ["all", "surprise"]], height_ratios=[3, 1])
    shown = visible_weights(own)
    show_heads(axes["all"], shown, layer, head)
    axes["all"].set_title(
        f"Attention in {drawable(clipped(found.model, 50))}: a map for every head"
    )

    image = show_map(axes["one"], shown[layer, head])
    axes["one"].set_title(f"Layer {layer}, head {head}: each row shows where a token looks")
    axes["one"].set(xlabel="the token that it looks at", ylabel="token")
    figure.colorbar(image, ax=axes["one"], label="share of its attention", shrink=0.7)
    axes["surprise"].bar(
        range(count), [bits or 0 for bits in found.expected.surprise], color=COLOURS[1]
    )
    axes["surprise"].set(xlim=(-0.5, count - 0.5), ylim=(0, None), ylabel="surprise, in bits")
    what = "each token" if own.is_triangular else "each token when it was hidden"
    title = f"How unlikely the model found {what}: n bits is 1 in 2ⁿ"
    axes["surprise"].set_title(title)
    axes["surprise"].set_visible(any(found.expected.predictions))
    _label(axes["one"], axes["surprise"], own.rows)
    note_missing_glyphs(own.rows)
    for each in axes.values():
        each.spines[["top", "right"]].set_visible(False)
    return figure


def visible_weights(shown: AttentionMap) -> Float[np.ndarray, "layers heads rows columns"]:
    """NaN, which is drawn white, stands for a later token that a row cannot see."""
    if not shown.is_triangular:
        return shown.weights
    return np.where(np.tri(len(shown.rows), dtype=bool), shown.weights, np.nan)


def show_map(axes: Axes, weights: Float[np.ndarray, "rows columns"], **more: Any) -> AxesImage:
    more.setdefault("aspect", "auto")
    return axes.imshow(weights, _BLUES, PowerNorm(0.5, 0, 1), interpolation="nearest", **more)


def show_heads(
    axes: Axes, tiles: Float[np.ndarray, "layers heads rows columns"], layer: int, head: int
) -> None:
    """All in small, with a frame around one."""
    layers, heads = tiles.shape[:2]
    for axis in (2, 3):  # A pixel shows its largest weight, or thin diagonals would be lost.
        count = tiles.shape[axis]
        starts = np.arange(0, count, math.ceil(count * max(heads, layers) / TILE_PIXELS))
        tiles = np.fmax.reduceat(tiles, starts, axis=axis)
    gaps = [(max(1, size // 12),) * 2 for size in tiles.shape[2:]]
    tiles = np.pad(tiles, [(0, 0), (0, 0), *gaps], constant_values=np.nan)
    grid = tiles.swapaxes(1, 2).reshape(layers * tiles.shape[2], -1)
    show_map(axes, grid, aspect="equal", extent=(-0.5, heads - 0.5, layers - 0.5, -0.5))
    axes.set(xticks=range(heads), yticks=range(layers), xlabel="head", ylabel="layer")
    axes.add_patch(Rectangle((head - 0.5, layer - 0.5), 1, 1, fill=False, clip_on=False))


def _label(head: Axes, surprise: Axes, tokens: list[str]) -> None:
    surprise.set_xlabel("· is a space, ↵ a newline, and 1/2 a part of a character")
    places, texts = tick_labels(tokens)
    if places.step > 1:
        head.set_ylabel(f"token (1 in {places.step} is labelled)")
    size = min(10, 380 / len(texts))
    head.set_yticks(places, texts, fontsize=size)
    for axes in (head, surprise):
        axes.set_xticks(places, texts, fontsize=size, rotation=90)


def tick_labels(tokens: list[str]) -> tuple[range, list[str]]:
    places = range(0, len(tokens), math.ceil(len(tokens) / LABELLED_TOKENS))
    texts = [drawable(tokens[n]).replace("␣", "·") for n in places]  # ␣ hangs into the next line.
    return places, [t if len(t) <= LONGEST_LABEL else t[: LONGEST_LABEL - 1] + "…" for t in texts]


def note_missing_glyphs(tokens: list[str]) -> None:
    text = "".join(tokens)
    if drawable(text) != text:
        log.info("Note: the figure's font lacks some characters, so it has their codes. Try .html.")


def drawable(text: str) -> str:
    """A character that the font lacks is written as its code, and not as an empty box."""
    font = get_font(findfont(FontProperties()))
    return "".join(c if font.get_char_index(ord(c)) else f"⟨U+{ord(c):04X}⟩" for c in text)
