"""What `lm score` gives back, for any example format."""

from typing import Any, TypedDict, cast

_COUNTS = ("tokens", "bytes", "documents", "examples")
_LISTS = ("sources", "generations")


class Figures(TypedDict, total=False):
    """Each scorer fills in its own keys."""

    name: str  # of a source
    loss: float
    intervals: dict[str, Any]  # for a score, its two ends or None
    examples: int
    sources: list["Figures"]
    # Of text, and of answers
    perplexity: float | None
    bits_per_byte: float
    tokens: int
    bytes: int
    documents: int
    # Of the model's own answers
    bleu: float
    chrf: float
    exact_match: float
    ended: float
    signatures: dict[str, str]
    generations: list[dict[str, Any]]
    # Of labels
    accuracy: float
    f1: float
    matthews: float
    commonest: dict[str, Any]


def score_result(
    model: str, unseen: Figures | None, seen: Figures | None, protocol: dict[str, Any]
) -> dict[str, Any]:
    """The main figures are of what the model has not seen."""
    if unseen is None:
        assert seen is not None
        unseen = _blank(seen)
    return {"model": model, **unseen, "seen": seen, "protocol": protocol}


def _blank(like: Figures) -> Figures:
    """With the same keys, so that a script can read the result of a text that was all seen."""
    blank: dict[str, Any] = dict.fromkeys(like)
    blank |= {key: 0 for key in _COUNTS if key in like}
    blank |= {key: [] for key in _LISTS if key in like}
    blank["intervals"] = dict.fromkeys(like["intervals"])
    return cast(Figures, blank)
