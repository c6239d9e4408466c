"""Choosing the tokens to predict, for the objectives that predict only some of a row."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from lm.config.schema import Config
from lm.data.batches import Seeds
from lm.data.shuffling import mix
from lm.tokenizer.base import Tokenizer


class Choice(NamedTuple):
    places: Int[np.ndarray, "rows predictions"]  # in a random order
    is_used: Bool[np.ndarray, "rows predictions"]  # The used ones come first.


def uniform(seeds: Seeds, purpose: int, count: int) -> Float[np.ndarray, "rows count"]:
    """Numbers from 0 up to 1, which depend on a row's seed and their purpose alone."""
    bits = mix(mix(seeds + np.uint64(purpose))[:, None] + np.arange(count, dtype=np.uint64))
    return np.asarray((bits >> np.uint64(11)) / 2**53)


def choose(
    config: Config,
    ids: Int[np.ndarray, "rows time"],
    is_text: Bool[np.ndarray, "rows time"],
    seeds: Seeds,
    tokenizer: Tokenizer,
) -> Choice:
    """`train.predicted_share` of each row's ordinary tokens, and at least one."""
    eligible = is_text & ~np.isin(ids, list(tokenizer.special_ids))
    available, most = eligible.sum(axis=1), config.predictions
    # Rounding up or down at random keeps the share exact on average.
    count = np.floor(config.train.predicted_share * available + uniform(seeds, 0, 1)[:, 0])
    order = np.where(eligible, uniform(seeds, 1, ids.shape[1]), 1).argsort(axis=1, kind="stable")
    is_used = np.arange(most) < np.minimum(np.maximum(count, 1), available)[:, None]
    places = np.pad(order, ((0, 0), (0, most)))[:, :most]
    return Choice((places * is_used).astype(np.int32), is_used)
