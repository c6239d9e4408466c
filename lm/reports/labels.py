"""Labels for level lines, each put where it covers nothing."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

_ALONG = ((0.99, "right"), (0.02, "left"), (0.5, "center"), (0.7, "center"), (0.3, "center"))
_BESIDE = ((2, "bottom"), (-3, "top"), (13, "bottom"), (-14, "top"))  # in points
_MARKER_RADIUS = 6  # in pixels


def label_levels(axes: Axes, levels: Sequence[tuple[str, float]], **style: Any) -> None:
    """For a layout that is final, since it measures the text."""
    paths = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]
    markers = [
        Bbox([point, point]).padded(_MARKER_RADIUS)
        for line, path in zip(axes.lines, paths, strict=True)
        if line.get_marker() not in ("None", "")
        for point in np.asarray(path.vertices)
    ]
    labels: list[Bbox] = []
    for name, value in levels:
        text = axes.annotate(
            name, (0, value), (0, 0), axes.get_yaxis_transform(), "offset points", **style
        )
        tried = []
        for (up, va), (along, ha) in product(_BESIDE, _ALONG):
            place = {"position": (0, up), "ha": ha, "va": va}
            text.set(**place)
            text.xy = along, value
            box = text.get_window_extent()
            is_inside = axes.bbox.y0 <= box.y0 and box.y1 <= axes.bbox.y1
            cost = 100 * (box.count_overlaps(labels) + (not is_inside))
            cost += 3 * box.count_overlaps(markers)
            cost += sum(path.intersects_bbox(box, filled=False) for path in paths)
            tried.append((cost + (abs(up) > 10) * 1.5, along, place, box))
            if not cost and abs(up) < 10:
                break
        _, along, place, box = min(tried, key=lambda attempt: attempt[0])
        text.set(**place)
        text.xy = along, value
        labels.append(box)
