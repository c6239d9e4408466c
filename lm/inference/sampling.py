"""Drawing the next token. It runs on the host, so a new temperature compiles nothing."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from lm.inference.requests import Sampling


def penalised(
    logits: Float[np.ndarray, " vocab"], seen: Sequence[int], penalty: float
) -> Float[np.ndarray, " vocab"]:
    """As in Transformers: a seen token's logit shrinks, or if negative, grows more so."""
    logits, ids = logits.astype(np.float64), np.unique(seen)
    logits[ids] *= np.where(logits[ids] > 0, 1 / penalty, penalty)
    return logits


def distribution(
    logits: Float[np.ndarray, " vocab"], sampling: Sampling
) -> Float[np.ndarray, " vocab"]:
    """The probabilities left after temperature, then top-k, then top-p, then min-p."""
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    kept = np.arange(len(weights))
    if 0 < sampling.top_k < len(kept):
        kept = np.argpartition(-logits, sampling.top_k - 1)[: sampling.top_k]
    if sampling.top_p < 1:
        kept = kept[np.argsort(-logits[kept], kind="stable")]
        total = np.cumsum(weights[kept])
        kept = kept[: np.searchsorted(total, sampling.top_p * total[-1]) + 1]
    if sampling.min_p > 0:
        kept = kept[weights[kept] >= sampling.min_p]  # The likeliest has weight 1.
    probabilities = np.zeros(len(weights))
    probabilities[kept] = weights[kept] / weights[kept].sum()
    return probabilities


def draw(
    logits: Float[np.ndarray, " vocab"], sampling: Sampling, random: np.random.Generator
) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    total = np.cumsum(distribution(logits, sampling))
    return int(np.searchsorted(total, random.random() * total[-1], side="right"))
