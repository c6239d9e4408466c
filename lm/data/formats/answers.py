"""Prompts with answers, and conversations. Only the answers are scored."""

import math
from typing import ClassVar

import numpy as np

from lm.config.schema import Config
from lm.data.corpus import packed_examples, too_long
from lm.data.formats.base import ExampleFormat, Fitting
from lm.data.packing import MOST_TOO_LONG
from lm.data.store.manifest import Store
from lm.errors import UserError

OUTLIER = 16  # No row grows to more than so many times the length that holds 99% of the examples.


class Answers(ExampleFormat):
    fitted_settings = ("train.sequence_length", "train.batch_size")
    is_packed = True
    share_to_spare: ClassVar[float] = 0  # of the longest examples, for which rows do not grow

    def fit(self, config: Config, store: Store, fitting: Fitting) -> Config:
        if fitting.has_begun:
            return config
        if not fitting.is_branch and "train.sequence_length" not in fitting.asked:
            keeps_batch = "train.batch_size" in fitting.asked
            config = _with_longer_rows(config, store, keeps_batch, self.share_to_spare)
        _check_few_are_lost(config, store)
        return config


def _with_longer_rows(config: Config, store: Store, keeps_batch: bool, to_spare: float) -> Config:
    """A step has about as many tokens as before, in fewer rows."""
    length, context = config.sequence_length, config.model.context
    sizes = np.sort(np.concatenate([rows.sizes for rows in packed_examples(store, config)]))
    usual = np.quantile(sizes, 0.99, method="higher") if len(sizes) else 0
    sizes = sizes[sizes <= min(context, OUTLIER * max(length, usual))]
    spared = int(to_spare * len(sizes))
    needed = int(sizes[: len(sizes) - spared].max(initial=0))
    if needed <= length:
        return config
    longer, rows = min(context, length * math.ceil(needed / length)), config.train.batch_size
    fewer = rows if keeps_batch else max(1, rows * length // longer)
    return config.changed({"train.sequence_length": longer, "train.batch_size": fewer})


def _check_few_are_lost(config: Config, store: Store) -> None:
    sides = packed_examples(store, config)
    lost, count = sum(rows.too_long for rows in sides), sum(len(rows.sizes) for rows in sides)
    if lost > MOST_TOO_LONG * count and not config.data.skip_broken:
        raise UserError(
            f"{too_long(sides, store, config)}\nThat is too many to lose. To train without them "
            "all the same, add --skip-broken."
        )
