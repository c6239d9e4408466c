"""The intervals against SciPy's, and by simulation."""

import numpy as np
import pytest
from scipy import stats

from bench import comparisons
from lm.experiments.laws import Ladder, Rung, compute_multiplier, fit_law, frontier
from lm.experiments.margins import GroupLosses, margin_of_sum, margins_from_best
from lm.experiments.recipes import find_recipes

ZIGZAG = np.resize([1.0, -1.0], 16)  # No block is like its neighbour.


def group(losses, text=0.0, seeds=None):
    runs = zip(seeds or range(len(losses)), losses, strict=True)
    return GroupLosses.of_blocks(
        {seed: np.column_stack([(loss + text) * np.ones(16), np.ones(16)]) for seed, loss in runs}
    )


def half_width(test):
    return np.ptp(test.confidence_interval()) / 2


def test_the_seeds_part_is_the_paired_t_tests():
    a, b = [5.05, 4.9, 5.2], [5.0, 4.86, 5.14]
    [margin] = margins_from_best([group(b), group(a)])
    assert margin.total == pytest.approx(half_width(stats.ttest_rel(a, b)))
    assert margin.total < 0.05 < half_width(stats.ttest_ind(a, b))


def test_the_texts_part_is_the_paired_t_tests_and_a_hard_block_costs_nothing():
    hard, suits = np.linspace(0, 3, 16), 0.01 * ZIGZAG * np.linspace(1, 2, 16)
    margin = margin_of_sum([group([4, 4], hard + suits), group([4, 4], hard)], [1, -1])
    assert margin == pytest.approx((0, half_width(stats.ttest_1samp(suits, 0))), abs=1e-9)


def test_two_long_books_count_for_less_than_sixteen_blocks():
    mixed, books = (
        margin_of_sum([group([4, 4], 0.01 * text), group([4, 4])], [1, -1]).text
        for text in (ZIGZAG, np.sort(ZIGZAG))
    )
    assert books == pytest.approx(3 * mixed * stats.t.ppf(0.975, 3) / stats.t.ppf(0.975, 15))


def test_other_seeds_are_not_paired():
    a, b = [5.05, 4.9, 5.2], [5.0, 4.86, 5.14]
    [margin] = margins_from_best([group(b), group(a, seeds=[3, 4, 5])])
    assert margin.total == pytest.approx(
        stats.t.ppf(0.975, 2) * np.hypot(stats.sem(a), stats.sem(b))
    )


def test_one_seed_or_a_few_blocks_give_no_interval():
    assert margins_from_best([group([4]), group([5, 5.1])]) == [None]
    sums = np.zeros((16, 2))
    sums[:3] = 40, 10
    assert margins_from_best([GroupLosses.of_blocks({0: sums, 1: sums})] * 2) == [None]


def test_a_noisy_loser_does_not_blur_the_two_best():
    close = [group([4, 4.01, 4.02]), group([4.02, 4.031, 4.039])]
    assert margins_from_best([*close, group([6, 6.3, 5.8])])[0] == margins_from_best(close)[0]


@pytest.mark.slow
@pytest.mark.parametrize("case", comparisons.NO_EFFECT[::4], ids=lambda case: case.name)
def test_a_setting_that_changes_nothing_seldom_wins(case):
    rates = comparisons.rank_many(case, seeds=3, trials=600)
    assert rates.resolved <= 0.07 and rates.covered >= 0.93


@pytest.mark.slow
def test_a_real_gap_and_a_multiplier_are_covered_and_found():
    rates = comparisons.rank_many(comparisons.SOME_EFFECT[0], seeds=5, trials=600)
    assert rates.covered >= 0.93 and rates.resolved > 0.9
    assert min(comparisons.climb_many(comparisons.LADDERS[2], seeds=3, trials=300)) >= 0.93


FLOPS = np.geomspace(1e12, 1e14, 5)


def rungs(flops, multiplier=1.0):
    losses = 2.5 + 9000 * (flops / multiplier) ** -0.3
    return [Rung(c, group([x - 0.001, x + 0.001])) for c, x in zip(flops, losses, strict=True)]


def test_the_fit_recovers_a_known_law():
    assert fit_law(FLOPS, 2.5 + 9000 * FLOPS**-0.3) == pytest.approx((2.5, 9000, 0.3), rel=1e-4)
    assert fit_law(FLOPS[:3], 20 * FLOPS[:3] ** -0.05) == pytest.approx((0, 20, 0.05), rel=1e-4)


@pytest.mark.parametrize("sizes", [FLOPS, FLOPS * 2, FLOPS[2:3]], ids=["same", "other", "one"])
def test_the_multiplier_is_the_shift_along_the_compute_axis(sizes):
    found = compute_multiplier(Ladder(rungs(sizes, 1.5)), Ladder(rungs(FLOPS)))
    assert found.value == pytest.approx(1.5, rel=0.01)


def test_no_curve_is_extended_beyond_its_runs():
    assert compute_multiplier(Ladder(rungs(FLOPS * 1000)), Ladder(rungs(FLOPS))) is None


def test_a_size_that_a_cheaper_one_beats_is_left_off_the_ladder():
    good = rungs(FLOPS)
    assert frontier([Rung(1e15, group([9, 9])), *good[::-1]]) == good


def test_a_rate_that_follows_the_size_is_no_recipe():
    variants = [
        (
            {"model.width": 32 << n, "optimizer.learning_rate": 0.1 / (n + 1), "model.norm": norm},
            rung,
        )
        for norm, multiplier in (("layer", 1.3), ("rms", 1))
        for n, rung in enumerate(rungs(FLOPS, multiplier))
    ]
    best, other = find_recipes(variants)
    assert (best.settings, other.settings) == ({"model.norm": "rms"}, {"model.norm": "layer"})
    assert other.multiplier.value == pytest.approx(1.3, rel=0.01)
