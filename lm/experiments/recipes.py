"""Telling a recipe from a size, where the runs that are compared span several sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from lm.experiments.grid import FlatSettings, spelled
from lm.experiments.laws import FEWEST_SIZES, Ladder, Multiplier, Rung, compute_multiplier, frontier
from lm.experiments.margins import tail_among

SIZE_SETTINGS = (
    "dial.depth",
    "dial.minutes",
    "dial.budget",
    "dial.flops",
    "dial.tokens",
    "model.layers",
    "model.encoder_layers",
    "model.width",
    "train.steps",
    "train.epochs",
)


@dataclass(frozen=True)
class Recipe:
    settings: FlatSettings  # in which it differs from the other recipes
    ladder: Ladder
    beaten: Sequence[Rung]  # its sizes that are not on the ladder
    multiplier: Multiplier | None = None  # against the first recipe


def find_recipes(variants: Sequence[tuple[FlatSettings, Rung]]) -> list[Recipe]:
    """The one whose law needs the least compute comes first. Without any law, there are none."""
    keys = _recipe_keys([settings for settings, _ in variants])
    by_recipe: dict[tuple[str, ...], list[tuple[FlatSettings, Rung]]] = {}
    for settings, rung in variants:
        by_recipe.setdefault(_values(settings, keys), []).append((settings, rung))
    recipes = []
    for sizes in by_recipe.values():
        kept = frontier([rung for _, rung in sizes])
        beaten = [rung for _, rung in sizes if not any(rung is each for each in kept)]
        recipes.append(Recipe({key: sizes[0][0][key] for key in keys}, Ladder(kept), beaten))

    if not (with_laws := [recipe for recipe in recipes if recipe.ladder.law]):
        return []
    best = with_laws[0]
    for recipe in with_laws[1:]:
        if (found := compute_multiplier(recipe.ladder, best.ladder)) and found.value < 1:
            best = recipe
    tail = tail_among(len(recipes))
    others = [
        Recipe(
            each.settings,
            each.ladder,
            each.beaten,
            compute_multiplier(each.ladder, best.ladder, tail),
        )
        for each in recipes
        if each is not best
    ]
    others.sort(key=lambda each: each.multiplier.value if each.multiplier else float("inf"))
    return [best, *others]


def _recipe_keys(variants: Sequence[FlatSettings]) -> list[str]:
    """A setting that only follows the size, as a rate tuned for each does, is part of it."""
    sizes = [_values(settings, SIZE_SETTINGS) for settings in variants]

    def is_of_a_recipe(key: str) -> bool:
        pairs = {(size, spelled(each[key])) for size, each in zip(sizes, variants, strict=True)}
        varies_at_one_size = len(pairs) > len(set(sizes))
        values = [value for _, value in pairs]
        lasts_for_a_ladder = max(map(values.count, values)) >= FEWEST_SIZES
        return varies_at_one_size or lasts_for_a_ladder

    return [key for key in variants[0] if key not in SIZE_SETTINGS and is_of_a_recipe(key)]


def _values(settings: FlatSettings, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(spelled(settings.get(key)) for key in keys)
