"""A store as a run uses it: the examples to train on, and the sets to validate on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lm.config.schema import Config
from lm.data.datasets import Dataset, Windows, windows_of
from lm.data.mixture import Mixture, check_weights
from lm.data.packing import Packed
from lm.data.store.manifest import SourceTokens, Store
from lm.data.store.summary import Places
from lm.data.store.tokens import Tokens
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


def datasets_of(store: Store, config: Config) -> Datasets:
    length, weights, sources = config.sequence_length, config.data.weights, store.by_source()
    trained = [source for source in sources if not source.is_held_out]
    check_weights(weights, [source.name for source in trained])
    everything = SourceTokens("all", store.train, store.validation, marks=store.marks)

    def rows(source: SourceTokens, side: int) -> Windows | Packed:
        tokens: Tokens = (source.train, source.validation)[side]
        identity = f"{store.fingerprint}/{side}/{len(tokens)}"
        if source.marks:
            return Packed(tokens, source.marks[side], length, identity)
        return Windows(tokens, length, identity, keep_remainder=side == 1)

    def validation_set(source: SourceTokens) -> ValidationSet:
        if isinstance(dataset := rows(source, 1), Packed):
            tokens, a_row = dataset.scored, dataset.scored / max(1, len(dataset))
        else:
            tokens, a_row = len(source.validation) - 1, length
        return ValidationSet(source.name, dataset, tokens, a_row, tokens)

    training, whole, notes = rows(everything, 0), validation_set(everything), []
    if isinstance(training, Packed) and isinstance(whole.dataset, Packed):
        notes = _check_examples(training, whole.dataset, store, config)
    else:
        windows_of(store, length)  # which refuses too little text

    sets = [each for each in map(validation_set, sources) if each.tokens > 0]
    shares = dict(zip((source.name for source in trained), weights, strict=False))
    if all(each.name in shares for each in sets) and any(shares[each.name] for each in sets):
        sets = [each._replace(weight=shares[each.name]) for each in sets]
    elif not sets or len(sets) > MAX_VALIDATED_APART:
        sets = [whole]
    each = [rows(source, 0) for source in trained] if trained[1:] else [training]
    sizes = {
        source.name: len(own) * length if source.marks else len(source.train)
        for source, own in zip(trained, each, strict=True)
    }
    if len(weights) < 2:
        return Datasets(training, sets, sizes, notes)
    for source, weight in zip(trained, weights, strict=True):
        if weight and sizes[source.name] < length + (not source.marks):
            raise _too_small(source, store, length)
    return Datasets(Mixture(each, weights), sets, sizes, notes)


def _check_examples(
    training: Packed, validation: Packed, store: Store, config: Config
) -> list[str]:
    length, notes = training.length, []
    if count := training.too_long + validation.too_long:
        longest = store.summary.longest
        places = [f"{place}, with {size:,}" for size, place in longest if size > length + 1]
        needed = longest[0][0] - 1
        notes.append(
            f"Warning: examples of more than {length + 1:,} tokens are left out, and not cut "
            f"{Places(count=count, places=places)}. "
            + (
                f"train.sequence_length={needed} would hold them all."
                if needed <= config.model.context
                else f"train.sequence_length may go up to the context, {config.model.context:,}."
            )
        )
    if not (len(training) and len(validation)):
        side = "validation" if len(training) else "training"
        advice = notes[0] if notes else "Add one with another prompt, or name a set with --val."
        raise UserError(f"No example is left for {side}. {advice.removeprefix('Warning: ')}")
    examples, rows = len(training.fitting), len(training)
    return [
        f"Examples: {examples:,} for training and {len(validation.fitting):,} for validation; "
        f"about {examples / rows * config.train.batch_size:,.1f} a step. Sequences are "
        f"{training.filled / rows / length:.0%} full, and {training.scored / training.filled:.0%} "
        "of their tokens are scored.",
        *notes,
    ]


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
