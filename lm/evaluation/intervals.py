"""The formulas of 95% intervals. docs/uncertainty.md says where each is used, and how it covers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import betaincinv, stdtrit

Interval = tuple[float, float]
Statistics = Float[np.ndarray, "rows numbers"]
Totals = Float[np.ndarray, "*samples numbers"]  # sums of rows
Scores = Float[np.ndarray, "*samples"]
Statistic = Callable[[Totals], Scores]
Influence = Float[np.ndarray, " rows"]

NO_INTERVAL: Interval = (math.nan, math.nan)
TAIL = 0.025
MOST_NATS = 700  # The exponential of much more overflows a float.
FEWEST_FOR_LOSS = 30
FEWEST_EFFECTIVE = 8
DRAWS = 1000
_WEIGHTS_AT_ONCE = 1 << 20
# A model that is nearly always right has its loss from rare mistakes, and a sample may hold none.
# The rule of three allows for three, here of 10 nats: about that of a token guessed at random.
UNSEEN_LOSS = 3 * 10.0


def listed(interval: Interval) -> list[float] | None:
    """As JSON holds it."""
    return list(interval) if all(map(math.isfinite, interval)) else None


def clopper_pearson(hits: float, trials: int) -> Interval:
    """In percent. Wilson's interval is narrower, but covers as little as 84% near 0 and 100."""
    misses = trials - hits
    low = betaincinv(hits, misses + 1, TAIL) if hits else 0
    high = betaincinv(hits + 1, misses, 1 - TAIL) if misses else 1
    return 100 * float(low), 100 * float(high)


def bounded_bootstrap(
    rows: Any, repeats: Int[np.ndarray, " rows"], extremes: Statistics, score: Statistic
) -> Interval:
    """Rubin's Bayesian bootstrap, with one more row: the worst of `extremes`, and then the best.

    That row stands for what the sample missed, so rows that all agree claim no certainty. For a
    mean this is Gaffke's interval, and for a share, Clopper and Pearson's. `rows` may be sparse.
    """
    random = np.random.default_rng(0)
    step = max(1, _WEIGHTS_AT_ONCE // len(repeats))
    sizes = [min(step, DRAWS - start) for start in range(0, DRAWS, step)]
    totals = np.vstack([random.standard_gamma(repeats, (n, len(repeats))) @ rows for n in sizes])
    totals = np.asfortranarray(totals)  # Scores sum over the short axis.
    whole = repeats @ rows
    worst, best = extremes[np.argsort(score(whole + extremes))[[0, -1]]]
    # Evenly spaced quantiles of the exponential: this weight can decide an end alone.
    weight = -np.log((np.arange(DRAWS) + 0.5) / DRAWS)
    beyond = round(TAIL * DRAWS)
    low = np.sort(score(totals + np.outer(worst, weight).T))[beyond - 1]
    high = np.sort(score(totals + np.outer(best, weight).T))[-beyond]
    # The draws of a biased score, such as a mean F1 over many labels, are biased twice over.
    bias = 2 * (score(totals).mean() - score(whole))
    return float(low - max(0, bias)), float(high - min(0, bias))


def effective_count(sizes: Float[np.ndarray, " rows"]) -> float:
    """One long document among short ones counts as little more than one (Kish)."""
    return float(sizes.sum() ** 2 / (sizes @ sizes)) if sizes.any() else 0.0


def jackknife(left_out: Float[np.ndarray, " rows"]) -> Influence:
    """From the scores without each row. The squares of the result sum to the score's variance."""
    return np.asarray((left_out.mean() - left_out) * math.sqrt(1 - 1 / len(left_out)))


def student_margins(strata: Sequence[Influence], counts: Sequence[float]) -> tuple[float, float]:
    """Below and above a score, from each stratum's jackknife and effective number of rows.

    On the side of the longer tail, Student's margin is widened by Hall's transformation (1992).
    """
    variances = np.array([influence @ influence for influence in strata])
    if not (error := math.sqrt(variances.sum())):
        return 0.0, 0.0
    # A few rows may have most of the size, or most of the variance (Welch and Satterthwaite).
    by_size = (variances**2 / (np.array(counts) - 1)).sum()
    by_kurtosis = sum(len(each) * np.var(each**2) for each in strata) / 2
    freedom = variances.sum() ** 2 / max(by_size, by_kurtosis)
    plain = float(stdtrit(freedom, 1 - TAIL))
    skew = sum(float(((influence / error) ** 3).sum()) for influence in strata)
    lean = abs(skew) / 6
    root = math.cbrt(1 - 6 * lean * (plain + lean))
    longer = 3 * (plain + lean) / (1 + root + root**2)
    return (error * plain, error * longer) if skew > 0 else (error * longer, error * plain)


def is_enough_for_loss(sizes: Float[np.ndarray, " rows"]) -> bool:
    return len(sizes) >= FEWEST_FOR_LOSS and effective_count(sizes) >= FEWEST_EFFECTIVE


def around_loss(loss: float, margins: tuple[float, float], size: float) -> Interval:
    """For a loss in nats a unit, over `size` units. It has a floor but no ceiling."""
    below, above = margins
    if loss > 0:  # the same margin for the loss's logarithm
        above = loss * math.expm1(min(above / loss, MOST_NATS))
    return max(0.0, loss - below), loss + max(above, UNSEEN_LOSS / size)


def mover(values: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """Of the first value minus the second, from their own intervals (Zou and Donner 2008)."""
    first, second = values
    (low, high), (other_low, other_high) = intervals
    below = math.hypot(first - low, other_high - second)
    above = math.hypot(high - first, second - other_low)
    return first - second - below, first - second + above
