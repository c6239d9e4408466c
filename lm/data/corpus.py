"""A store as a run uses it: the examples to train on, and the sets to validate on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lm.config.schema import Config
from lm.data.datasets import Dataset, Windows, windows_of
from lm.data.mixture import Mixture, check_weights
from lm.data.store.manifest import SourceTokens, Store
from lm.errors import UserError, some

MAX_VALIDATED_APART = 16  # Each source costs a batch at every validation, unless it has a weight.


class ValidationSet(NamedTuple):
    name: str
    dataset: Dataset
    tokens: int  # that it scores
    weight: float  # in the mean over all sets


@dataclass(frozen=True)
class Datasets:
    training: Dataset | Mixture
    validation: Sequence[ValidationSet]


def datasets_of(store: Store, config: Config, drawn_before: Sequence[int] = ()) -> Datasets:
    length, weights = config.sequence_length, config.data.weights
    training, validation = windows_of(store, length)
    sources = store.by_source()
    trained = [source for source in sources if not source.is_held_out]
    check_weights(weights, [source.name for source in trained])

    sets = [
        ValidationSet(
            name, Windows(tokens, length, f"{validation.fingerprint}/{n}", True), size, size
        )
        for n, (name, _, tokens, _) in enumerate(sources)
        if (size := len(tokens) - 1) > 0
    ]
    shares = dict(zip((source.name for source in trained), weights, strict=False))
    if all(each.name in shares for each in sets) and any(shares[each.name] for each in sets):
        sets = [each._replace(weight=shares[each.name]) for each in sets]
    elif not sets or len(sets) > MAX_VALIDATED_APART:
        sets = [ValidationSet("all", validation, len(store.validation) - 1, 1)]
    if len(weights) < 2:
        return Datasets(training, sets)
    for source, weight in zip(trained, weights, strict=True):
        if weight and len(source.train) <= length:
            raise _too_small(source, store, length)
    each = [Windows(s.train, length, f"{store.fingerprint}/{len(s.train)}") for s in trained]
    return Datasets(Mixture(each, weights, drawn_before), sets)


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
