"""A comparison in words and tables, for the terminal and the page alike, and as JSON."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from lm.errors import some
from lm.experiments.comparison import Comparison, Standing, name_of
from lm.experiments.grid import spelled
from lm.experiments.recipes import Recipe
from lm.experiments.yardstick import validate_again
from lm.reports.rendering import clipped
from lm.runtime.progress import duration

TextTable = list[list[str]]  # The first row has the headings.
UNEQUAL_COMPUTE = 1.1
MOST_NAMED = 3
WIDTH = 100


def as_text(comparison: Comparison) -> str:
    def wrapped(paragraphs: Sequence[str]) -> list[str]:
        return [textwrap.fill(each, WIDTH, break_on_hyphens=False) for each in paragraphs]

    lines = [*wrapped([caption(comparison)]), "", *_aligned(ranking(comparison)), ""]
    lines += wrapped([verdict(comparison), *notes(comparison)])
    if comparison.recipes:
        lines += ["", "Loss against compute:", "", *_aligned(recipe_table(comparison)), ""]
        lines += wrapped(recipe_verdicts(comparison))
    return "\n".join(lines).rstrip()


def _aligned(cells: TextTable) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def caption(comparison: Comparison) -> str:
    return f"Validation loss in {comparison.unit}, as the mean over the seeds:"


def ranking(comparison: Comparison) -> TextTable:
    settings = comparison.standings[0].settings
    keys = list(settings) if name_of(settings) else []
    shows_flops = _compute_ratio(comparison) > UNEQUAL_COMPUTE
    costs = ["FLOPs", "Time"] if shows_flops else ["Time"]
    rows = [[*(keys or ["Runs"]), "Seeds", *costs, "Loss", "Difference", "95% interval", ""]]
    for each in comparison.standings:
        row = [clipped(spelled(each.settings[key]), 40) for key in keys] or [each.group.name]
        row.append(str(len(each.group.runs)))
        if shows_flops:
            row.append(f"{each.flops:.2e}" if each.flops else "")
        row += [duration(each.seconds), f"{each.losses.mean:.4f}"]
        if each.difference is None:
            row += ["", "", "best" if comparison.has_winner else "lowest"]
        else:
            interval = "{:+.4f} to {:+.4f}".format(*each.interval) if each.interval else "n/a"
            row += [f"{each.difference:+.4f}", interval]
            row.append("worse" if each.is_worse else "not resolved")
        rows.append(row)
    return rows


def verdict(comparison: Comparison) -> str:
    best, *others = comparison.standings
    if not others:
        return f"Only {best.name} can be ranked, so there is nothing to compare it with."
    if comparison.has_winner:
        beyond = "by more than the seeds and the held-out text can explain"
        return f"Verdict: {best.name} has the lowest loss, {beyond}."
    close = [each for each in others if not each.is_worse]
    names = ", ".join(each.name for each in close[:MOST_NAMED])
    if len(close) > MOST_NAMED:
        names += f" and {len(close) - MOST_NAMED} more"
    return f"Not resolved: {best.name} cannot be told from {names}. {_advice(best, close[0])}"


def _advice(best: Standing, rival: Standing) -> str:
    runs = [*best.group.runs, *rival.group.runs]
    if best.losses.by_seed == rival.losses.by_seed:
        return "The first two have the very same loss with each seed."
    if min(len(best.group.runs), len(rival.group.runs)) < 2:
        return "One seed cannot show how much is luck. Train each with three or more."
    if old := next((run for run in runs if not run.outcome), None):
        return validate_again(old)
    if rival.margin is None:
        return "The held-out text is too short for an interval. Give a longer one with --val."
    if rival.margin.seeds >= rival.margin.text:
        return "Most of the doubt comes from the seeds, so more of them would narrow it."
    return (
        "Most of the doubt comes from the held-out text, so more of that would narrow it. Raise "
        "train.final_eval_tokens, or if all is scored already, train with a longer --val."
    )


def notes(comparison: Comparison) -> list[str]:
    lines = [
        f"Left out of {each.name}: {some(len(each.runs), 'run')}, since {each.reason}."
        for each in comparison.left_out
    ]
    lines += comparison.yardstick.notes
    if (ratio := _compute_ratio(comparison)) > UNEQUAL_COMPUTE and not comparison.recipes:
        lines.append(f"The costs are not equal: the most FLOPs are {ratio:.2f} times the fewest.")
    return lines


def _compute_ratio(comparison: Comparison) -> float:
    flops = [each.flops for each in comparison.standings if each.flops]
    return max(flops) / min(flops) if flops else 1


def recipe_name(recipe: Recipe) -> str:
    return " ".join(f"{k}={spelled(v)}" for k, v in recipe.settings.items()) or "all runs"


def recipe_table(comparison: Comparison) -> TextTable:
    rows = [["Recipe", "Sizes", "Loss at C FLOPs", "95% interval of the exponent"]]
    for recipe in comparison.recipes:
        ladder, formula, interval = recipe.ladder, "too few sizes", None
        if law := ladder.law:
            floor = f"{law.floor:.3f} + " if law.floor else ""
            formula = f"{floor}{law.scale:.4g} / C^{law.exponent:.4f}"
            interval = ladder.exponent_interval()
        spread = "{:.3f} to {:.3f}".format(*interval) if interval else "n/a"
        rows.append([recipe_name(recipe), str(len(ladder.rungs)), formula, spread])
    return rows


def recipe_verdicts(comparison: Comparison) -> list[str]:
    reference, *others = comparison.recipes
    lines = [_multiplier(recipe, recipe_name(reference)) for recipe in others]
    if beaten := sum(len(recipe.beaten) for recipe in comparison.recipes):
        lines.append(
            f"The fit leaves out {some(beaten, 'size')}, since another of the same recipe does "
            "better at about the same cost or less."
        )
    return lines


def _multiplier(recipe: Recipe, reference: str) -> str:
    name, found = recipe_name(recipe), recipe.multiplier
    if found is None:
        return f"{name} has no compute multiplier: {reference} was not run to the same losses."
    low, high = (f"{loss:.3f}" for loss in found.losses)
    where = f"a loss of {low}" if low == high else f"the same loss, from {high} down to {low}"
    line = f"Compute multiplier: {name} needs {found.value:.2f} times the FLOPs of {reference}"
    if found.interval is None:
        return f"{line} for {where}. It is not resolved, since not all sizes have an interval."
    line += f" for {where} (95% interval {found.interval[0]:.2f} to {found.interval[1]:.2f})."
    return line if _is_resolved(recipe) else f"{line} It is not resolved: 1 is in that interval."


def _is_resolved(recipe: Recipe) -> bool:
    interval = recipe.multiplier and recipe.multiplier.interval
    return interval is not None and not interval[0] <= 1 <= interval[1]


def as_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "metric": comparison.yardstick.column,
        "groups": [_group_json(comparison, each) for each in comparison.standings],
        "resolved": comparison.has_winner,
        "verdict": verdict(comparison),
        "notes": notes(comparison),
        "left_out": [
            {
                "settings": each.settings,
                "runs": [run.name for run in each.runs],
                "diverged": each.has_diverged,
                "reason": each.reason,
            }
            for each in comparison.left_out
        ],
        "recipes": list(map(_recipe_json, comparison.recipes)),
    }


def _group_json(comparison: Comparison, standing: Standing) -> dict[str, Any]:
    group, measure = standing.group, comparison.yardstick.measure
    has_bits = all(math.isfinite(run.final("val_bits_per_byte")) for run in group.runs)
    seeds = [run.config.train.seed for run in group.runs]
    entry = {
        "settings": standing.settings,
        "runs": [run.name for run in group.runs],
        "seeds": seeds,
        "val_loss": measure(group, "val_loss").mean,
        "val_bits_per_byte": measure(group, "val_bits_per_byte").mean if has_bits else None,
        "by_seed": [standing.losses.by_seed[seed] for seed in seeds],
        "flops": standing.flops,
        "seconds": standing.seconds,
    }
    if standing.difference is None:
        return entry
    return entry | {
        "difference": standing.difference,
        "interval": _listed(standing.interval),
        "resolved": standing.is_worse,
    }


def _recipe_json(recipe: Recipe) -> dict[str, Any]:
    ladder, found = recipe.ladder, recipe.multiplier
    entry: dict[str, Any] = {
        "settings": recipe.settings,
        "flops": ladder.flops.tolist(),
        "losses": ladder.means.tolist(),
        "law": None,
        "multiplier": None,
    }
    if ladder.law:
        interval = _listed(ladder.exponent_interval())
        entry["law"] = ladder.law._asdict() | {"exponent_interval": interval}
    if found:
        entry["multiplier"] = {
            "value": found.value,
            "interval": _listed(found.interval),
            "losses": list(found.losses),
            "resolved": _is_resolved(recipe),
        }
    return entry


def _listed(interval: tuple[float, float] | None) -> list[float] | None:
    return list(interval) if interval else None
