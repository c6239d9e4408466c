"""`lm.fill`."""

from typing import Any

from lm.api.model import AnyModel, handle_of
from lm.config.base import Precision
from lm.inference.filling import fill_blanks


def fill(
    model: AnyModel, text: str, *, top_k: int = 5, precision: Precision = "auto"
) -> list[dict[str, Any]]:
    """For each [MASK] in `text`, the `candidates` of a BERT or XLNet: `token` and `probability`.

    Each [MASK] stands for one token, and is predicted with all the others hidden too.
    """
    return fill_blanks(handle_of(model), text, top_k, precision)
