"""A store as a run uses it: the examples to train on, and the sets to validate on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from lm.config.schema import Config
from lm.data.datasets import Dataset
from lm.data.mixture import Mixture, check_weights, shares
from lm.data.store.manifest import SourceTokens, Store
from lm.errors import UserError, some

MAX_VALIDATED_APART = 16  # Each source costs a batch at every validation, unless it has a weight.


class ValidationSet(NamedTuple):
    name: str
    dataset: Dataset
    tokens: int  # that it scores
    tokens_a_row: float
    weight: float  # in the mean over all sets
    is_aside: bool = False  # It has a curve of its own, and no part in the run's loss or counts.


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


class RowMaker(Protocol):
    """The part of an example format that makes rows. `ExampleFormat` explains each method."""

    def training_rows(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> Dataset: ...

    def validation_set(
        self, source: SourceTokens, store: Store, config: Config, window: int
    ) -> ValidationSet: ...

    def check_rows(
        self, training: Any, held_out: Any, store: Store, config: Config
    ) -> list[str]: ...

    def epoch_tokens(self, source: SourceTokens, rows: Dataset, window: int) -> int: ...


def datasets_of(maker: RowMaker, store: Store, config: Config, window: int) -> Datasets:
    weights = config.data.weights
    trained = [source for source in store.by_source() if not source.is_held_out]
    check_weights(weights, [source.name for source in trained])
    training = maker.training_rows(store.as_one_source(), store, config, window)
    held_out = maker.validation_set(store.as_one_source(), store, config, window)
    notes = maker.check_rows(training, held_out.dataset, store, config)

    apart = [training]
    if len(trained) > 1:
        apart = [maker.training_rows(source, store, config, window) for source in trained]
    sizes = {
        source.name: maker.epoch_tokens(source, rows, window)
        for source, rows in zip(trained, apart, strict=True)
    }
    of_each = [maker.validation_set(source, store, config, window) for source in store.by_source()]
    sets = _weighted(of_each, dict(zip(sizes, shares(weights), strict=False))) or [held_out]
    if len(weights) < 2:
        return Datasets(training, sets, sizes, notes)
    for source, rows, weight in zip(trained, apart, weights, strict=True):
        if weight and not (source.train and len(rows)):
            raise too_small(source, store, window)
    return Datasets(Mixture(apart, weights), sets, sizes, notes)


def _weighted(sets: Sequence[ValidationSet], weights: dict[str, float]) -> list[ValidationSet]:
    """Those that score anything, or none if they are too many."""
    sets = [each for each in sets if each.tokens > 0]
    if all(each.name in weights for each in sets) and any(weights[each.name] for each in sets):
        return [each._replace(weight=weights[each.name]) for each in sets]
    return sets if len(sets) <= MAX_VALIDATED_APART else []


def too_small(source: SourceTokens, store: Store, length: int) -> UserError:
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
    """The tokens to score of each: equal shares, and what a small one leaves goes to the others.

    The sets that stand aside share as many tokens again.
    """
    budgets = [0] * len(sets)
    for is_aside in (False, True):
        group, left = [n for n, each in enumerate(sets) if each.is_aside == is_aside], max_tokens
        for done, n in enumerate(sorted(group, key=lambda n: sets[n].tokens)):
            budgets[n] = min(sets[n].tokens, max(1, math.ceil(left / (len(group) - done))))
            left -= budgets[n]
    return budgets
