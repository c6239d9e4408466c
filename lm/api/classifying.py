"""`lm.classify`."""

from collections.abc import Iterable, Sequence
from typing import Any

from lm.api.model import AnyModel, handle_of
from lm.config.base import Precision
from lm.errors import UserError
from lm.inference.classifying import Labeller


def classify(
    model: AnyModel,
    texts: str | Iterable[str | Sequence[str]],
    *,
    batch_size: int | None = None,
    precision: Precision = "auto",
) -> list[dict[str, Any]]:
    """For each text, or pair of texts, the likeliest `label` and its `probability`.

    `probabilities` has every label's. A long text is cut, as it was in training.
    """
    examples = map(_example, [texts] if isinstance(texts, str) else texts)
    return Labeller(handle_of(model)).classify(examples, batch_size, precision)


def _example(given: Any) -> list[str]:
    texts = list(given) if isinstance(given, tuple | list) else [given]
    if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
        raise UserError("classify takes a list of texts, or of pairs of texts.")
    return texts
