"""The same work by us and by peers, in interleaved rounds, and the table of how it went."""

import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.limits import Limits
from lm.errors import UserError

GIB = 1 << 30
# Rounding can tip a near tie between two tokens, after which a greedy text goes its own way.
TEXTS_PER_DIFFERENCE = 50


class Disagreement(Exception):
    """The contestants did not do the same work, so their times say nothing."""


@dataclass(frozen=True)
class Lap:
    """One contestant's result in one round."""

    seconds: float
    peak_bytes: int
    output: Any  # None for a peer's own benchmark program, which has no output to compare
    tokens: float | None = None  # If given, the table has tokens a second in place of seconds.
    # The least arithmetic and reading that the work needs, for the roofline.
    flops: float = 0
    bytes_read: float = 0
    note: str = ""
    in_bfloat16: bool = False  # which has a roofline of its own

    @property
    def speed(self) -> float:
        return (self.tokens or 1) / self.seconds


@dataclass(frozen=True)
class Contest:
    title: str
    contestants: Mapping[str, Callable[[int], Lap]]  # Each takes the round. The first is ours.
    check: Callable[[list[Any], list[Any]], str]  # It compares our outputs with a peer's.
    unit: str = "Tokens a second"  # The heading for the speed, if the laps count tokens.
    # It takes the place of `check` for a peer that multiplies in another precision than ours.
    check_across_precisions: Callable[[list[Any], list[Any]], str] | None = None

    def run(self, rounds: int, failures: list[str] | None = None) -> dict[str, list[Lap]]:
        """Every other round runs backwards, so that a machine's drift favours nobody.

        Given a list of `failures`, a contestant that fails is noted there, and the others go on.
        """
        laps: dict[str, list[Lap]] = {name: [] for name in self.contestants}
        for number in range(rounds):
            order = list(laps)
            if number % 2 == 1:
                order.reverse()
            for name in order:
                try:
                    lap = self.contestants[name](number)
                    laps[name].append(lap)
                    print(f"Round {number + 1}, {name}: {lap.seconds:.3g} s", file=sys.stderr)
                except UserError as error:
                    if failures is None or len(laps) == 1:
                        raise
                    failures.append(f"{name} failed: {str(error).strip().splitlines()[-1]}")
                    del laps[name]
        return laps

    def report(self, laps: Mapping[str, Sequence[Lap]], limits: Limits | None) -> str:
        first, *others = laps
        ours = laps[first]
        rows = []
        for name, theirs in laps.items():
            ratios = [a.speed / b.speed for a, b in zip(ours, theirs, strict=True)]
            shares = []
            if limits:
                shares = [
                    limits.seconds(lap.flops, lap.bytes_read, lap.in_bfloat16) / lap.seconds
                    for lap in theirs
                ]
            rows.append(
                [
                    name + theirs[0].note,
                    spread(lap.speed if lap.tokens else lap.seconds for lap in theirs),
                    f"{max(lap.peak_bytes for lap in theirs) / GIB:.2f}",
                    f"{statistics.median(shares):.0%}" if any(shares) else "",
                    spread(ratios) if name != first else "",
                ]
            )
        unit = self.unit if ours[0].tokens else "Seconds"
        headings = ["", unit, "Peak GiB", "Share of the roofline", f"Speed-up of {first}"]
        outputs = {name: [lap.output for lap in theirs] for name, theirs in laps.items()}
        try:
            checks = []
            for name in others:
                if outputs[name][0] is not None:
                    check = self._check_for(ours[0], laps[name][0])
                    checks.append(f"- {name}: {check(outputs[first], outputs[name])}")
        except Disagreement as error:
            raise Disagreement(f"{error} So these do not count:\n{table(headings, rows)}") from None
        return "\n".join([table(headings, rows), "", *checks])

    def _check_for(self, ours: Lap, theirs: Lap) -> Callable[[list[Any], list[Any]], str]:
        if ours.in_bfloat16 != theirs.in_bfloat16 and self.check_across_precisions:
            return self.check_across_precisions
        return self.check


def spread(values: Iterable[float]) -> str:
    """The median, and the range."""
    ordered = sorted(values)

    def short(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    ends = f" ({short(ordered[0])} to {short(ordered[-1])})" if len(ordered) > 1 else ""
    return short(statistics.median(ordered)) + ends


def with_interval(value: float, interval: Sequence[float]) -> str:
    low, high = interval
    return f"{value:.1f} ({low:.1f} to {high:.1f})"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def within(tolerance: float, what: str) -> Callable[[list[Any], list[Any]], str]:
    """A check that numbers agree."""

    def check(ours: list[list[float]], theirs: list[list[float]]) -> str:
        gaps = [abs(a - b) for a, b in _pairs(ours, theirs)]
        if not all(gap <= tolerance for gap in gaps):
            raise Disagreement(f"The {what} differ by up to {max(gaps):.2g}.")
        return f"{len(ours[0]):,} {what} agree within {max(gaps):.1g}"

    return check


def same_texts(ours: list[list[str]], theirs: list[list[str]]) -> str:
    """A check that nearly all the texts are the same."""
    same = [a == b for a, b in _pairs(ours, theirs)]
    if same.count(False) > len(same) / TEXTS_PER_DIFFERENCE:
        raise Disagreement(f"{same.count(False)} of {len(same)} texts differ.")
    return f"{sum(same):,} of {len(same):,} texts are the same"


def _pairs(ours: list[list[Any]], theirs: list[list[Any]]) -> list[tuple[Any, Any]]:
    if list(map(len, ours)) != list(map(len, theirs)) or not all(ours):
        raise Disagreement("Some outputs are missing.")
    return [pair for a, b in zip(ours, theirs, strict=True) for pair in zip(a, b, strict=True)]
