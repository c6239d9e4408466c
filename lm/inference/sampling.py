"""Drawing the next token. It runs on the host, so a new temperature compiles nothing."""

import numpy as np
from jaxtyping import Float

from lm.inference.requests import Sampling


def distribution(
    logprobs: Float[np.ndarray, " vocab"], sampling: Sampling
) -> Float[np.ndarray, " vocab"]:
    """The probabilities left after temperature, then top-k, then top-p."""
    with np.errstate(over="ignore"):
        weights = np.exp((logprobs.astype(np.float64) - logprobs.max()) / sampling.temperature)
    kept = np.arange(len(weights))
    if 0 < sampling.top_k < len(kept):
        kept = np.argpartition(-logprobs, sampling.top_k - 1)[: sampling.top_k]
    if sampling.top_p < 1:
        kept = kept[np.argsort(-logprobs[kept], kind="stable")]
        total = np.cumsum(weights[kept])
        kept = kept[: np.searchsorted(total, sampling.top_p * total[-1]) + 1]
    probabilities = np.zeros(len(weights))
    probabilities[kept] = weights[kept] / weights[kept].sum()
    return probabilities


def draw(
    logprobs: Float[np.ndarray, " vocab"], sampling: Sampling, random: np.random.Generator
) -> int:
    total = np.cumsum(distribution(logprobs, sampling))
    return int(np.searchsorted(total, random.random() * total[-1], side="right"))
