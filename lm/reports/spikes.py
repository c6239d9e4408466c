"""Finding the steps and layers that stand out among the sizes that `log.layers` recorded."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from lm.errors import some
from lm.runs.layer_log import FIGURES, LayerHistory

WINDOW = 15  # A layer's usual size is its median over so many steps before.
STANDS_OUT = 5  # times the usual size
SETTLING = 30  # In a run's first steps, weights that start at zero grow by any factor.
AFTERMATH = 5  # steps after a spike in which a high loss is put down to it
MOST_TROUBLES = 5  # of each of the two kinds
ACTIVATION = FIGURES.index("activation")

Rises = Float[np.ndarray, "steps figures layers"]
Spike = Int[np.ndarray, " rows"]  # of the history, in which some size stands out


class Trouble(NamedTuple):
    step: int
    figure: int
    layer: int
    text: str


def rises_of(history: LayerHistory) -> Rises:
    """Each size over its usual one. It is NaN where either is unknown, or the usual one is 0."""
    usual = np.full_like(history.sizes, np.nan)
    is_finite = np.isfinite(history.sizes).all(axis=(1, 2)) & np.isfinite(history.loss)
    # The setting may have been off for a while, and what came before that is no guide.
    breaks = np.flatnonzero(np.diff(history.steps) > WINDOW) + 1
    for start, end in pairwise([0, *breaks, len(history.steps)]):
        rows = start + np.flatnonzero(is_finite[start:end])
        for figure in range(len(FIGURES)):
            usual[rows[1:], figure] = _trailing_medians(history.sizes[rows[:-1], figure])
    usual[usual == 0] = np.nan
    np.divide(history.sizes, usual, out=usual)
    return usual


def _trailing_medians(sizes: Float[np.ndarray, "steps layers"]) -> np.ndarray:
    """Of the window that ends at each step. A layer at a time, since each is copied many times."""
    medians = np.empty_like(sizes)
    for end in range(min(WINDOW - 1, len(sizes))):
        medians[end] = np.median(sizes[: end + 1], axis=0)
    for layer in range(sizes.shape[1] if len(sizes) >= WINDOW else 0):
        windows = sliding_window_view(sizes[:, layer], WINDOW)
        medians[WINDOW - 1 :, layer] = np.sort(windows)[:, WINDOW // 2]
    return medians


def troubles_in(history: LayerHistory, rises: Rises) -> list[Trouble]:
    """In the order of their steps."""
    return sorted([*_spikes(history, rises), *_not_finite(history)])


def _spikes(history: LayerHistory, rises: Rises) -> list[Trouble]:
    """The one that cost the most loss, and the highest few. Its aftermath often has higher ones."""
    highest = np.fmax.reduce(rises, axis=(1, 2))
    rows = np.flatnonzero((highest >= STANDS_OUT) & (history.steps > SETTLING))
    if not len(rows):
        return []
    spikes = np.split(rows, np.flatnonzero(np.diff(history.steps[rows]) > WINDOW) + 1)
    worst = max(spikes, key=lambda spike: np.diff(_loss_around(history, spike))[0])
    spikes.sort(key=lambda spike: (spike is not worst, -highest[spike].max()))
    return [_described(history, rises, spike) for spike in spikes[:MOST_TROUBLES]]


def _loss_around(history: LayerHistory, spike: Spike) -> tuple[float, float]:
    """Its median before, and its highest from then on. A bad update shows only in later steps."""
    loss, first = history.loss, spike[0]
    before = loss[np.flatnonzero(np.isfinite(loss[:first]))[-WINDOW:]]
    return float(np.median(before)), float(np.nanmax(loss[first : spike[-1] + AFTERMATH + 1]))


def _described(history: LayerHistory, rises: Rises, spike: Spike) -> Trouble:
    """A spike soon spreads to all layers, so it is named by its first step."""
    first, peak = spike[0], spike[np.fmax.reduce(rises[spike], axis=(1, 2)).argmax()]
    step = int(history.steps[first])
    figure, layer, what = _highest(history, rises[first])
    text = f"At step {step}, {what} rose to {_times(rises[first])} its usual size"
    others = int((rises[first, figure] >= STANDS_OUT).sum()) - 1
    if others:
        text += f", and that of {some(others, 'other layer')} to {STANDS_OUT} times or more."
    else:
        text += ", and no other layer's stood out."
    if peak != first:
        *_, what = _highest(history, rises[peak])
        text += f" The spike peaked at step {history.steps[peak]}, with {what} at "
        text += f"{_times(rises[peak])}."
    usual, most = _loss_around(history, spike)
    text += f" The loss had been about {usual:.2f}, and its highest was {most:.2f}."
    return Trouble(step, figure, layer, text)


def _highest(
    history: LayerHistory, rises: Float[np.ndarray, "figures layers"]
) -> tuple[int, int, str]:
    figure, layer = divmod(int(np.nanargmax(rises)), len(history.layers))
    return figure, layer, f"the {FIGURES[figure]} of {history.layers[layer]}"


def _times(rises: Float[np.ndarray, "figures layers"]) -> str:
    """The highest, to two digits."""
    return f"{float(f'{np.nanmax(rises):.2g}'):,g} times"


def _not_finite(history: LayerHistory) -> list[Trouble]:
    """The earliest few places at which a step first had a value that was not finite."""
    is_bad = ~np.isfinite(history.sizes)
    steps = defaultdict(list)
    for row in np.flatnonzero(is_bad.any(axis=(1, 2)) | np.isnan(history.loss)):
        if is_bad[row, ACTIVATION].any():
            figure, layer = ACTIVATION, int(is_bad[row, ACTIVATION].argmax())
        elif np.isnan(history.loss[row]):
            figure, layer = None, len(history.layers) - 1
        else:  # The backward pass starts at the head.
            figure = int(is_bad[row].any(axis=1).argmax())
            layer = int(np.flatnonzero(is_bad[row, figure])[-1])
        steps[figure, layer].append(int(history.steps[row]))
    found = []
    for (figure, layer), (first, *later) in list(steps.items())[:MOST_TROUBLES]:
        what = "the loss, which comes from the head's logits"
        if figure is not None:
            what = f"the {FIGURES[figure]} of {history.layers[layer]}"
        text = f"At step {first}, the first value that was not finite was {what}."
        if later:
            text += f" So it was at {some(len(later), 'later step')}."
        found.append(Trouble(first, ACTIVATION if figure is None else figure, layer, text))
    return found
