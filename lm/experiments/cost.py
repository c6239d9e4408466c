"""What is left of a sweep to train, and what that would cost."""

from collections.abc import Sequence
from typing import Any

from rich.filesize import decimal

from lm.config.portable import portable_settings
from lm.errors import Caution, some
from lm.experiments.sweep import Trial, cautions
from lm.planning.disk import checkpoints_at_once, free_bytes
from lm.planning.memory import checkpoint_bytes
from lm.planning.speed import PROBED
from lm.runs.metrics import read_metrics, seconds_by_step
from lm.runtime.devices import peak_flops
from lm.runtime.hardware import Hardware
from lm.runtime.progress import duration
from lm.training import dry_run

Costs = dict[str, Any]


def plan_sweep(
    trials: Sequence[Trial],
    devices: int | None,
    rented: Hardware | None,
    mfu: float,
    price: float | None,
) -> tuple[list[str], Costs, bool]:
    """The plan's lines, its figures, and whether it fits in memory and on the disk."""
    by_variant: dict[str, list[Trial]] = {}
    for trial in trials:
        by_variant.setdefault(trial.variant.name, []).append(trial)
    planned = [_plan_variant(each, devices, rented, mfu) for each in by_variant.values()]
    variants = [figures for figures, _ in planned]
    summed = ("runs", "runs_left", "tokens", "flops", "disk_bytes")
    totals: Costs = {key: sum(each[key] for each in variants) for key in summed}
    hours = [each["hours"] for each in variants]
    totals["hours"] = None if None in hours else sum(hours)
    totals["cost"] = None if totals["hours"] is None or price is None else totals["hours"] * price

    warnings = list(dict.fromkeys(line for _, lines in planned for line in lines))
    warnings += cautions(trials)
    free = free_bytes(trials[0].run.path)
    has_room = rented is not None or totals["disk_bytes"] <= free
    if not has_room:
        advice = "Make room, or lower checkpoint.keep."
        warnings.append(Caution(f"the disk has only {decimal(free)} free. {advice}"))
    totals["fits"] = has_room and all(each["fits"] for each in variants)
    lines = [*_summary(totals, variants, mfu, price), *map(_line, variants), *warnings]
    return lines, totals | {"variants": variants}, totals["fits"]


def _plan_variant(
    trials: Sequence[Trial], devices: int | None, rented: Hardware | None, mfu: float
) -> tuple[Costs, list[str]]:
    """Its figures, summed over the seeds that are left, and its warnings."""
    variant = trials[0].variant
    machine = dry_run.machine_for(variant.launch, rented, devices, 1, mfu)
    launch = dry_run.with_the_dial(variant.launch, machine)
    config, corpus, notes = dry_run.size_up(launch)
    layout = machine.layout_for(config, real_ids=corpus.vocab_size)
    # Rented hardware has its own disk. This one's room is checked for the whole sweep.
    lines, whole, fits = dry_run.describe(launch, config, layout, corpus, mfu, None, rented)

    left = [trial.run for trial in trials if not trial.ended()]
    done = [max(run.steps(), default=launch.first_step) for run in left]
    steps = sum(config.train.steps - step for step in done)
    share = steps / (config.train.steps - launch.first_step)
    measured = None if rented else _seconds_a_step(trials, config.tokens_per_step)
    if not left:
        hours = 0.0
    elif measured:
        hours = steps * measured / 3600
    else:
        hours = whole["hours"] and share * (whole["hours"] - whole["overhead_hours"])
    [settings] = portable_settings([config.flat()])
    figures = {
        "name": variant.name,
        "settings": {key: settings[key] for key in variant.swept},
        "runs": len(trials),
        "runs_left": len(left),
        "parameters": whole["parameters"],
        "tokens": round(share * whole["tokens"]),
        "flops": share * whole["flops"],
        "disk_bytes": len(left) * checkpoints_at_once(config) * checkpoint_bytes(config),
        "hours": hours,
        "is_measured": bool(measured) or not left,
        "is_modelled": peak_flops(layout.devices, layout.dtype) is not None,
        "fits": fits,
    }
    warnings: list[str] = [line for line in (*notes, *lines) if isinstance(line, Caution)]
    return figures, warnings


def _seconds_a_step(trials: Sequence[Trial], tokens_per_step: int) -> float | None:
    """Of a run with the same settings that has begun."""
    for trial in trials:
        speeds = [row.get("tokens_per_second") for row in read_metrics(trial.run.metrics)]
        if len(speeds) > 1:  # The first includes compiling.
            return float(seconds_by_step(speeds[1:], tokens_per_step).mean())
    return None


def _summary(
    totals: Costs, variants: Sequence[Costs], mfu: float, price: float | None
) -> list[str]:
    seeds = some(variants[0]["runs"], "seed")
    lines = [
        f"Sweep: {some(len(variants), 'variant')} x {seeds} = {some(totals['runs'], 'run')}, "
        f"with {totals['runs_left']:,} left to train.",
        f"Work: {totals['tokens']:,} tokens; {totals['flops']:.2e} FLOPs.",
        f"Disk: up to {decimal(totals['disk_bytes'])} for checkpoints.",
    ]
    if totals["hours"] is None:
        unknown = "Time: unknown for this hardware, except under train.precision=auto."
        return [*lines, unknown if price is None else f"{unknown} So is the cost."]
    basis = f"if it reaches {100 * mfu:.3g}% of the peak (MFU)"
    if all(each["is_measured"] for each in variants):
        basis = "at the speed of the runs so far"
    elif not any(each["is_modelled"] for each in variants):
        basis = PROBED
    time = f"Time: {duration(3600 * totals['hours'])} in training steps, {basis}"
    cost = "" if price is None else f"; ${totals['cost']:,.2f} at ${price:,.2f} an hour"
    return [*lines, f"{time}{cost}."]


def _line(variant: Costs) -> str:
    return (
        f"  {variant['name'] or 'The one variant'}: {variant['parameters']:,} parameters; "
        f"{some(variant['runs_left'], 'run')} left, {variant['flops']:.2e} FLOPs."
    )
