"""Sliding-window attention (Beltagy et al. 2020), as a plug-in: a token sees only its neighbours.

    lm --plugin examples/sliding_window.py train tiny --data notes/ --out runs/window \\
        model.mask=window model.window.size=32
    lm --plugin examples/sliding_window.py sample runs/window "Once upon a time"

The window is a part of the model, so it holds in training, sampling and scoring alike. Each block
reaches one window further back, so a deep model still learns of tokens that are far away. This
changes what the model computes, and not what that costs: the hidden scores are still made.
"""

from jaxtyping import Array, Bool, Int
from pydantic import PositiveInt

from lm import plugin


class WindowSettings(plugin.Settings):
    size: PositiveInt = 32
    """How many tokens each sees, counting itself. In BERT, it sees as far ahead too."""


@plugin.mask("window", WindowSettings)
class SlidingWindow(plugin.MaskRule):
    def sees(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        return abs(query - key) < self.config.settings_of("window", WindowSettings).size
