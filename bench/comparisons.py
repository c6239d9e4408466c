"""How often `lm compare`'s intervals hold, and how often it names a winner where there is none.

    python -m bench.comparisons [SWEEP]

Simulated losses go through the code that the command uses. SWEEP is a folder that `lm sweep` filled
with many seeds, whose real losses are resampled too. docs/uncertainty.md has the results.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from jaxtyping import Float

from lm.experiments.histories import by_seed, read_histories
from lm.experiments.laws import Ladder, Rung, compute_multiplier, fit_law, frontier
from lm.experiments.margins import GroupLosses, margins_from_best
from lm.runs.outcome import BLOCKS

LEAST_COVERAGE, MOST_FALSE_WINNERS = 0.93, 0.07
SEEDS = (2, 3, 5, 10)

Losses = Float[np.ndarray, "groups seeds blocks"]
Truths = Float[np.ndarray, " groups"]
Draw = Callable[[np.random.Generator, int], Losses]  # with so many seeds


class Noise(NamedTuple):
    """Standard deviations, in nats."""

    run: float | Sequence[float] = 0.005  # of one run's mean, in each group
    seed: float = 0.01  # that all groups share, as by the order of the data
    text: float = 0.005  # of how well a block suits a group
    rest: float = 0.005  # of one run on one block
    correlation: float = 0.0  # between neighbouring blocks
    is_skewed: bool = False


def draw(truths: Truths, noise: Noise, random: np.random.Generator, seeds: int) -> Losses:
    groups = len(truths)

    def standard(*shape: int) -> np.ndarray:
        return random.exponential(size=shape) - 1 if noise.is_skewed else random.normal(size=shape)

    suits = standard(groups, BLOCKS)
    for n in range(1, BLOCKS):
        fresh = np.sqrt(1 - noise.correlation**2) * suits[:, n]
        suits[:, n] = noise.correlation * suits[:, n - 1] + fresh
    of_runs = np.reshape(noise.run, (-1, 1)) * standard(groups, seeds)
    of_runs += noise.seed * random.normal(size=seeds) + truths[:, None]
    of_blocks = noise.text * suits + 0.15 * random.normal(size=BLOCKS)  # Some text is harder.
    rest = noise.rest * random.normal(size=(groups, seeds, BLOCKS))
    return np.asarray(of_runs[:, :, None] + of_blocks[:, None] + rest)


def as_groups(losses: Losses, are_paired: bool = True) -> list[GroupLosses]:
    """Unless they are paired, each group's seeds have numbers of their own."""
    return [
        GroupLosses.of_blocks(
            {
                seed if are_paired else n * len(runs) + seed: np.column_stack(
                    [run, np.ones(BLOCKS)]
                )
                for seed, run in enumerate(runs)
            }
        )
        for n, runs in enumerate(losses)
    ]


class Ranking(NamedTuple):
    name: str
    truths: Truths
    sample: Draw
    are_paired: bool = True


class Rates(NamedTuple):
    covered: float  # the share of the intervals that held the true difference
    resolved: float  # the share of the trials in which any difference was called real


def rank_many(case: Ranking, seeds: int, trials: int) -> Rates:
    random = np.random.default_rng([seeds, len(case.truths)])
    covered = resolved = 0.0
    for _ in range(trials):
        groups = as_groups(case.sample(random, seeds), case.are_paired)
        order = np.argsort([group.mean for group in groups])
        ranked = [groups[n] for n in order]
        halves = np.array([margin.total for margin in margins_from_best(ranked) if margin])
        found = np.array([group.mean - ranked[0].mean for group in ranked[1:]])
        truths = case.truths[order[1:]] - case.truths[order[0]]
        covered += float(np.mean(abs(found - truths) <= halves))
        resolved += bool((found > halves).any())
    return Rates(covered / trials, resolved / trials)


def simulated(name: str, gaps: Sequence[float], noise: Noise, are_paired: bool = True) -> Ranking:
    truths = 4 + np.array(gaps, float)
    return Ranking(name, truths, partial(draw, truths, noise), are_paired)


SEEDS_ONLY = Noise(text=0, rest=0)
TEXT_ONLY = Noise(run=1e-5, text=0.02, rest=0)
SKEWED = Noise(is_skewed=True)
CLINGING = Noise(run=0.002, text=0.01, correlation=0.4)
STEPS = [0, 0.003, 0.006, 0.01, 0.015, 0.02, 0.1, 0.5]
NO_EFFECT = [
    simulated("2 values", [0] * 2, Noise()),
    simulated("2 values, noise from the seeds alone", [0] * 2, SEEDS_ONLY),
    simulated("2 values, noise from the text alone", [0] * 2, TEXT_ONLY),
    simulated("3 values, noise from the seeds alone", [0] * 3, SEEDS_ONLY),
    simulated("8 values", [0] * 8, Noise()),
    simulated("8 values, noise from the seeds alone", [0] * 8, SEEDS_ONLY),
    simulated("8 values, skewed noise", [0] * 8, SKEWED),
]
SOME_EFFECT = [
    simulated("2 groups", [0, 0.02], Noise()),
    simulated("2 groups, with different seeds", [0, 0.02], Noise(seed=0), are_paired=False),
    simulated("2 groups, one ten times as noisy", [0, 0.02], Noise(run=[0.005, 0.05])),
    simulated("2 groups, skewed noise", [0, 0.02], SKEWED),
    simulated("2 groups, neighbouring blocks correlated by 0.4", [0, 0.02], CLINGING),
    simulated("8 groups", STEPS, Noise()),
    simulated("8 groups, the worst two far noisier", STEPS, Noise(run=[0.005] * 6 + [0.02, 0.1])),
]


def real(sweep: Path) -> Iterator[Ranking]:
    """The sweep's own means are the truth. No seed is drawn twice, since no sweep repeats one."""
    tables = []
    for group in by_seed(read_histories(sweep)):
        runs = sorted(group.runs, key=lambda run: run.config.train.seed)
        blocks = np.array([run.outcome.sources[0].blocks for run in runs if run.outcome])
        tables.append(blocks[..., 0] / blocks[..., 1])
    losses = np.array(tables)

    def resampled(random: np.random.Generator, seeds: int) -> Losses:
        some_seeds = losses[:, random.choice(losses.shape[1], seeds, replace=False)]
        return some_seeds[:, :, random.integers(BLOCKS, size=BLOCKS)]

    def of_one_group(random: np.random.Generator, seeds: int) -> Losses:
        """Runs of one variant pose as two, which differ by luck alone."""
        runs = losses[random.integers(len(losses))]
        return np.asarray(runs[random.integers(len(runs), size=(2, seeds))])

    yield Ranking("Real runs of one variant, posing as two", np.zeros(2), of_one_group)
    yield Ranking("Real runs", losses.mean(axis=(1, 2)), resampled)


class Ladders(NamedTuple):
    name: str
    sizes: int
    multiplier: float
    bend: float = 0.0  # by which the true curve departs from a power law, in nats
    is_one_size: bool = False  # whether the second recipe is run at one size only


LADDERS = [
    Ladders("5 sizes, no effect", 5, 1.0),
    Ladders("3 sizes", 3, 1.5),
    Ladders("5 sizes", 5, 1.5),
    Ladders("5 sizes, not a power law", 5, 1.5, bend=0.03),
    Ladders("One size against 5", 5, 1.5, is_one_size=True),
]


def climb_many(case: Ladders, seeds: int, trials: int) -> tuple[float, float]:
    """The coverage of the compute multiplier, and of the first recipe's exponent."""

    def true_loss(flops: np.ndarray) -> np.ndarray:
        return np.asarray(3.5 + 1.5 * flops**-0.25 + case.bend * np.cos(np.log(flops) / 1.5))

    flops = 3.0 ** np.arange(case.sizes)
    others = flops[2:3] if case.is_one_size else flops
    truths = np.concatenate([true_loss(flops), true_loss(others / case.multiplier)])
    exponent = fit_law(flops, true_loss(flops)).exponent
    random, held = np.random.default_rng([seeds, case.sizes]), np.zeros(2)
    for _ in range(trials):
        groups = as_groups(draw(truths, Noise(), random, seeds))
        rungs = list(map(Rung, [*flops, *others], groups))
        first, second = Ladder(frontier(rungs[: case.sizes])), Ladder(frontier(rungs[case.sizes :]))
        found, spread = compute_multiplier(second, first), first.exponent_interval()
        assert found and found.interval and spread
        held[0] += found.interval[0] <= case.multiplier <= found.interval[1]
        held[1] += spread[0] <= exponent <= spread[1]
    return held[0] / trials, held[1] / trials


def _print_table(title: str, rows: dict[str, list[float]]) -> list[float]:
    print(f"\n| {title} | {' | '.join(f'{seeds} seeds' for seeds in SEEDS)} |")
    print("|---" * (len(SEEDS) + 1) + "|")
    for name, shares in rows.items():
        print(f"| {name} | {' | '.join(f'{100 * share:.1f}' for share in shares)} |", flush=True)
    return [share for shares in rows.values() for share in shares]


def main(
    sweep: Annotated[Path | None, typer.Argument(help="A sweep with ten seeds or more.")] = None,
    trials: Annotated[int, typer.Option(min=20, help="Ladders get a quarter as many.")] = 4000,
) -> None:
    cases = [*NO_EFFECT, *SOME_EFFECT, *(real(sweep) if sweep else ())]
    rates = {case.name: [rank_many(case, seeds, trials) for seeds in SEEDS] for case in cases}
    no_effect = [case.name for case in cases if not np.ptp(case.truths)]
    false = _print_table(
        "False winners, %", {name: [each.resolved for each in rates[name]] for name in no_effect}
    )
    covered = _print_table(
        "Coverage, %", {name: [each.covered for each in found] for name, found in rates.items()}
    )
    climbed = {c.name: [climb_many(c, seeds, trials // 4) for seeds in SEEDS] for c in LADDERS}
    for n, title in enumerate(["Coverage of the multiplier, %", "Coverage of the exponent, %"]):
        rows = {name: [each[n] for each in found] for name, found in climbed.items()}
        covered += _print_table(title, rows)
    found_real = {name: [each.resolved for each in rates[name]] for name in ["2 groups"]}
    _print_table("A true gap of 0.02 is resolved, %", found_real)
    print(f"\nThe least coverage is {min(covered):.1%}; the most false winners, {max(false):.1%}.")
    if min(covered) < LEAST_COVERAGE or max(false) > MOST_FALSE_WINNERS:
        raise SystemExit(f"They must be {LEAST_COVERAGE:.0%} and {MOST_FALSE_WINNERS:.0%}.")


if __name__ == "__main__":
    typer.run(main)
