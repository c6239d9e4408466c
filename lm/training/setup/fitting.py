"""The settings that follow from a run's tokens: the length of its rows, and the tokens to teach."""

import math

import numpy as np

from lm.config.schema import Config
from lm.data.corpus import packed_examples, too_long
from lm.data.packing import MOST_TOO_LONG
from lm.data.store.manifest import Store
from lm.errors import UserError
from lm.runtime.progress import Activity
from lm.training.setup.resolve import Launch

# A translator has pairs to spare, and every step would pay for the length of its longest.
PAIRS_TO_SPARE = 0.002
OUTLIER = 16  # No row grows to more than so many times the length that holds 99% of the examples.


def fit_to_corpus(launch: Launch, store: Store) -> Config:
    """A run that has begun keeps its settings, and a branch its parent's."""
    config, asked = launch.config, launch.request.keys
    if launch.run.has_begun():
        return config
    key = "lora.tokens" if config.lora.rank else "optimizer.fast_tokens"
    if launch.origin and config.train.objective == "causal" and key not in asked:
        config = config.changed({key: _added_tokens_in(store, config)})
    if store.marks and not store.labels:
        if not launch.fork and "train.sequence_length" not in asked:
            config = _with_longer_rows(config, store, "train.batch_size" in asked)
        _check_few_are_lost(config, store)
    return config


def _added_tokens_in(store: Store, config: Config) -> list[int]:
    """Pretraining may never have shown the model these, as with the tokens that end a turn."""
    tokenizer = store.tokenizer
    added = set(tokenizer.added_tokens.values()) - {tokenizer.end_of_text, *tokenizer.prefix}
    unseen = np.array([i for i in added if i < (config.model.vocab_size or 0)], np.int64)
    found: list[int] = []
    with Activity("looking for added tokens"):
        for block in store.train.blocks() if added else ():
            is_here = np.isin(unseen, block)
            found += unseen[is_here].tolist()
            unseen = unseen[~is_here]
    return sorted(found)


def _with_longer_rows(config: Config, store: Store, keeps_batch: bool) -> Config:
    """A step has about as many tokens as before, in fewer rows."""
    length, context = config.sequence_length, config.model.context
    sizes = np.sort(np.concatenate([rows.sizes for rows in packed_examples(store, config)]))
    usual = np.quantile(sizes, 0.99, method="higher") if len(sizes) else 0
    sizes = sizes[sizes <= min(context, OUTLIER * max(length, usual))]
    spared = int(PAIRS_TO_SPARE * len(sizes)) if config.data.for_encoder else 0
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
