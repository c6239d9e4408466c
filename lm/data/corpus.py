"""A store as a run uses it: the examples to train on, and the sets to validate on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lm.config.schema import Config
from lm.data.datasets import Dataset, Windows, windows_of
from lm.data.labelled import LabelledRows, cut_warning
from lm.data.mixture import Mixture, check_weights, shares
from lm.data.packing import Packed
from lm.data.store.manifest import SourceTokens, Store
from lm.errors import UserError, some

MAX_VALIDATED_APART = 16  # Each source costs a batch at every validation, unless it has a weight.


class ValidationSet(NamedTuple):
    name: str
    dataset: Dataset
    tokens: int  # that it scores
    tokens_a_row: float
    weight: float  # in the mean over all sets


@dataclass(frozen=True)
class Datasets:
    training: Dataset | Mixture
    validation: Sequence[ValidationSet]
    sizes: dict[str, int]  # the tokens of each source's epoch, with any padding
    notes: Sequence[str] = ()

    def after(self, drawn: Sequence[int]) -> "Datasets":
        """For a branch, whose parent drew so many from each source."""
        if not isinstance(self.training, Mixture):
            return self
        return replace(self, training=replace(self.training, drawn_before=drawn))


def datasets_of(store: Store, config: Config, length: int) -> Datasets:
    """`length` is how many of the store's tokens a row holds."""
    weights = config.data.weights
    trained = [source for source in store.by_source() if not source.is_held_out]
    check_weights(weights, [source.name for source in trained])
    everything = SourceTokens("all", store.train, store.validation, marks=store.marks)
    training, held_out = (
        _training(everything, store, config, length),
        _validation(everything, store, config, length),
    )
    if isinstance(training, Packed) and isinstance(held_out.dataset, Packed):
        notes = _check_examples(training, held_out.dataset, store, config)
    elif isinstance(training, LabelledRows) and isinstance(held_out.dataset, LabelledRows):
        notes = _check_labelled(training, held_out.dataset, config)
    else:
        windows_of(store, length)  # which refuses too little text
        notes = []

    apart = (
        [_training(source, store, config, length) for source in trained]
        if trained[1:]
        else [training]
    )
    sizes = {
        source.name: len(rows) * length if source.marks else len(source.train)
        for source, rows in zip(trained, apart, strict=True)
    }
    sets = _validation_sets(
        store, config, length, dict(zip(sizes, shares(weights), strict=False))
    ) or [held_out]
    if len(weights) < 2:
        return Datasets(training, sets, sizes, notes)
    for source, rows, weight in zip(trained, apart, weights, strict=True):
        if weight and not (source.train and len(rows)):
            raise _too_small(source, store, length)
    return Datasets(Mixture(apart, weights), sets, sizes, notes)


def _training(source: SourceTokens, store: Store, config: Config, length: int) -> Dataset:
    identity = f"{store.fingerprint}/{len(source.train)}"
    if source.marks and store.labels:
        return LabelledRows(source.train, source.marks.train, store, config, identity)
    if source.marks:
        # PEFT stops an adapter at its base's end id alone. Where a template ends a turn with a
        # token of its own, the model therefore learns to write that id next.
        last = store.tokenizer.eos if config.lora.tokens else None
        two_sided = config.data.for_encoder
        return Packed(source.train, source.marks.train, length, identity, two_sided, last)
    return Windows(source.train, length, identity)


def _validation(source: SourceTokens, store: Store, config: Config, length: int) -> ValidationSet:
    identity, tokens = f"{store.fingerprint}/validation", len(source.validation) - 1
    two_sided = config.data.for_encoder
    if not source.marks:
        windows = Windows(source.validation, length, identity, keep_remainder=True)
        return ValidationSet(source.name, windows, tokens, length, tokens)
    if store.labels:
        texts = LabelledRows(source.validation, source.marks.validation, store, config, identity)
        count = len(texts.sizes)
        return ValidationSet(source.name, texts, count, count / max(1, len(texts)), count)
    rows = Packed(source.validation, source.marks.validation, length, identity, two_sided)
    return ValidationSet(
        source.name, rows, rows.scored, rows.scored / max(1, len(rows)), rows.scored
    )


def _validation_sets(
    store: Store, config: Config, length: int, weights: dict[str, float]
) -> list[ValidationSet]:
    """One for each source, or none if they are too many."""
    sets = [_validation(source, store, config, length) for source in store.by_source()]
    sets = [each for each in sets if each.tokens > 0]
    if all(each.name in weights for each in sets) and any(weights[each.name] for each in sets):
        return [each._replace(weight=weights[each.name]) for each in sets]
    return sets if len(sets) <= MAX_VALIDATED_APART else []


def packed_examples(store: Store, config: Config) -> tuple[Packed, Packed]:
    """Those for training, and those for validation."""
    everything = SourceTokens("all", store.train, store.validation, marks=store.marks)
    training = _training(everything, store, config, config.sequence_length)
    held_out = _validation(everything, store, config, config.sequence_length).dataset
    assert isinstance(training, Packed) and isinstance(held_out, Packed)
    return training, held_out


def too_long(sides: Sequence[Packed], store: Store, config: Config) -> str:
    """Of the examples that fit no row, if there are any. Lengths leave out the end token."""
    length, context = config.sequence_length, config.model.context
    count, examples = sum(rows.too_long for rows in sides), sum(len(rows.sizes) for rows in sides)
    if not count:
        return ""
    needed = max(rows.sizes.max(initial=0) for rows in sides)
    if needed <= context:
        advice = f"train.sequence_length={needed} would hold them all."
    elif not config.train.init:
        advice = f"model.context={needed} would hold them all."
    elif length < context:
        advice = f"train.sequence_length={context}, the model's context, would hold more."
    else:
        advice = "That is the model's context, so only shorter examples would fit."
    longest = [(size - 1, place) for size, place in store.summary.longest if size - 1 > length]
    places = "; ".join(f"{place}, with {size:,}" for size, place in longest[: min(count, 3)])
    return (
        f"{count:,} of the {examples:,} examples ({count / examples:.1%}) have more than "
        f"{length:,} tokens, and are left out, not cut. {advice} The longest: {places}."
    )


def _check_examples(training: Packed, held_out: Packed, store: Store, config: Config) -> list[str]:
    """Lines for the plan."""
    length, lost = training.length, too_long([training, held_out], store, config)
    if not (len(training) and len(held_out)):
        side = "validation" if len(training) else "training"
        why = lost or "Add one with another prompt, or name a set with --val."
        raise UserError(f"No example is left for {side}. {why}")
    examples, rows, filled = len(training.fitting), len(training), training.filled
    scored = f"{training.scored / filled:.0%} of their tokens are scored"
    full = f"{filled / rows / length:.0%} full, and {scored}"
    if config.data.for_encoder:
        sources, targets = (n / rows / length for n in (filled - training.scored, training.scored))
        full = f"{sources:.0%} full of sources, and {targets:.0%} of targets"
    return [
        f"Examples: {examples:,} for training and {len(held_out.fitting):,} for validation; about "
        f"{examples / rows * config.train.batch_size:,.1f} a step. Sequences are {full}.",
        *filter(None, [lost, _faster_rows(training)]),
    ]


def _faster_rows(training: Packed) -> str:
    """Attention's cost grows with a row's length, which a few long examples may have set."""
    enough = 512 * math.ceil(np.quantile(training.sizes, 0.99, method="higher") / 512)
    if 2 * enough > training.length or not (longer := int((training.sizes > enough).sum())):
        return ""
    return (
        f"Note: train.sequence_length={enough} would be faster, and would leave out "
        f"{some(longer, 'training example')}."
    )


def _check_labelled(training: LabelledRows, held_out: LabelledRows, config: Config) -> list[str]:
    if not len(held_out):
        raise UserError("No example is left for validation. Add more, or name a set with --val.")
    labels, filled = config.model.labels, training.sizes.sum() / len(training)
    trained, validated = training.label_counts(), held_out.label_counts()
    counted = ", ".join(f"{label!r} ({trained[label]:,})" for label in labels)
    notes = [
        f"Labels, {len(labels):,} in all, with their training examples: {counted:.300}.",
        f"Examples: {len(training.sizes):,} for training and {len(held_out.sizes):,} for "
        f"validation; {config.train.batch_size:,} a step, and {config.train.row_examples} in each "
        f"sequence, which they fill to {filled / config.sequence_length:.0%}.",
    ]
    if unscored := [repr(label) for label in labels if trained[label] and not validated[label]]:
        notes.append(
            f"Note: validation has no example of {', '.join(unscored):.300}, so its scores say "
            "nothing of those. --val names a table of your own."
        )
    if cut := training.cut + held_out.cut:
        limits = {config.sequence_length: "as train.row_length says"}
        limits[config.longest_input] = "as train.sequence_length says"
        how = (limits | {config.model.context: "the model's context"})[training.limit]
        notes.append(
            cut_warning(cut, len(training.sizes) + len(held_out.sizes), training.limit, how)
        )
    return notes


def _too_small(source: SourceTokens, store: Store, length: int) -> UserError:
    advice = "Add text to it, or give it the weight 0."
    if store.summary.reached_max_tokens:
        advice = (
            "Earlier sources used up --max-tokens. Make a store of each with `lm prepare`, each "
            "with its own budget, and mix the stores."
        )
    return UserError(
        f"{source.name} has {some(len(source.train), 'training token')}, and a weighted source "
        f"needs at least {length + 1:,} for one sequence. {advice}"
    )


def share_budget(sets: Sequence[ValidationSet], max_tokens: int) -> list[int]:
    """The tokens to score of each: equal shares, and what a small one leaves goes to the others."""
    budgets = [0] * len(sets)
    for done, n in enumerate(sorted(range(len(sets)), key=lambda n: sets[n].tokens)):
        budgets[n] = min(sets[n].tokens, max(1, -(-max_tokens // (len(sets) - done))))
        max_tokens -= budgets[n]
    return budgets
