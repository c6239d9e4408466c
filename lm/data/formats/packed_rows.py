"""How long a run's rows must be to hold its examples, and what the plan says of them."""

import math
from collections.abc import Sequence

import numpy as np

from lm.config.base import MAX_SIZE
from lm.config.schema import Config
from lm.data.formats.base import Fitting
from lm.data.packing import MOST_TOO_LONG, Packed
from lm.data.store.manifest import Store
from lm.errors import UserError, some

OUTLIER = 16  # No row grows to more than so many times the length that holds 99% of the examples.
_USUAL_SHARE = 0.99
_ROUND_LENGTH = 512  # A length that is suggested is a multiple of this.
_LONGEST_NAMED = 3


def with_longer_rows(
    config: Config, sides: Sequence[Packed], fitting: Fitting, share_to_spare: float
) -> Config:
    """A step has about as many tokens as before, in fewer rows. The context may grow too."""
    length = config.sequence_length
    context = MAX_SIZE if _may_lengthen_context(config, fitting) else config.model.context
    sizes = np.sort(np.concatenate([rows.sizes for rows in sides]))
    usual = np.quantile(sizes, _USUAL_SHARE, method="higher") if len(sizes) else 0
    sizes = sizes[sizes <= min(context, OUTLIER * max(length, usual))]
    spared = int(share_to_spare * len(sizes))
    needed = int(sizes[: len(sizes) - spared].max(initial=0))
    if needed <= length:
        return config
    longer = min(context, length * math.ceil(needed / length))
    if needed <= config.model.context:
        longer = min(longer, config.model.context)
    rows = config.train.batch_size
    if "train.batch_size" not in fitting.asked:
        rows = max(1, rows * length // longer)
    settings = {"train.sequence_length": longer, "train.batch_size": rows}
    return config.changed(settings | {"model.context": max(config.model.context, longer)})


def _may_lengthen_context(config: Config, fitting: Fitting) -> bool:
    """A new model's context is for its user to choose, and a scaling is made for one length."""
    is_chosen = "model.context" in fitting.asked or "model.rope_scaling" in fitting.asked
    return fitting.start is not None and config.model.can_lengthen_context and not is_chosen


def check_few_are_lost(sides: Sequence[Packed], store: Store, config: Config) -> None:
    lost = sum(rows.too_long for rows in sides)
    examples = sum(len(rows.sizes) for rows in sides)
    if lost > MOST_TOO_LONG * examples and not config.data.skip_broken:
        raise UserError(
            f"{too_long(sides, store, config)}\nThat is too many to lose. To train without them "
            "all the same, add --skip-broken."
        )


def too_long(sides: Sequence[Packed], store: Store, config: Config) -> str:
    """Of the examples that fit no row, if there are any. Lengths leave out the end token."""
    length = config.sequence_length
    context = config.model.context
    count = sum(rows.too_long for rows in sides)
    examples = sum(len(rows.sizes) for rows in sides)
    if not count:
        return ""
    needed = max(rows.sizes.max(initial=0) for rows in sides)
    if needed <= context:
        advice = f"train.sequence_length={needed} would hold them all."
    elif not config.train.init:
        advice = f"model.context={needed} would hold them all."
    elif config.model.can_lengthen_context:
        advice = f"train.sequence_length={needed} and model.context={needed} would hold them all."
    elif length < context:
        advice = f"train.sequence_length={context}, the model's context, would hold more."
    else:
        advice = (
            "That is the model's context, which cannot grow under "
            f"model.positions={config.model.positions}, so only shorter examples would fit."
        )
    longest = [(size - 1, place) for size, place in store.summary.longest if size - 1 > length]
    places = "; ".join(
        f"{place}, with {size:,}" for size, place in longest[: min(count, _LONGEST_NAMED)]
    )
    return (
        f"{count:,} of the {examples:,} examples ({count / examples:.1%}) have more than "
        f"{length:,} tokens, and are left out, not cut. {advice} The longest: {places}."
    )


def faster_rows(training: Packed) -> str:
    """Attention's cost grows with a row's length, which a few long examples may have set."""
    usual = np.quantile(training.sizes, _USUAL_SHARE, method="higher")
    enough = _ROUND_LENGTH * math.ceil(usual / _ROUND_LENGTH)
    longer = int((training.sizes > enough).sum())
    if 2 * enough > training.length or not longer:
        return ""
    return (
        f"Note: train.sequence_length={enough} would be faster, and would leave out "
        f"{some(longer, 'training example')}."
    )
