"""`lm.sweep`: a grid of settings, each trained with several seeds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm.api.planning import Plan, check_plan_options
from lm.config.data import Sources
from lm.errors import Caution, UserError
from lm.experiments.cost import plan_sweep
from lm.experiments.grid import Grid
from lm.experiments.sweep import SweepCommand, SweepWorker
from lm.network.downloads import no_downloads
from lm.planning.speed import USUAL_MFU
from lm.runtime.hardware import find_hardware
from lm.training.setup.resolve import as_settings, refuse_address


@dataclass(frozen=True)
class Sweep:
    """Where a call of `lm.sweep` left the runs of its grid."""

    path: Path
    finished: list[Path]
    diverged: list[Path]
    elsewhere: list[Path]
    """Those that another command is training."""
    failed: dict[Path, str]
    """Those that could not be trained, with the reason."""


def sweep(
    preset: str | Path | None = None,
    grid: Grid | None = None,
    *,
    out: str | Path,
    seeds: int | None = None,
    data: Sources | None = None,
    init: str | Path | None = None,
    branch: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    devices: int | None = None,
) -> Sweep:
    """Trains every combination of the grid's values with each seed, but for what `out` has.

    `grid` maps settings to lists, as in `{"model.qk_norm": [True, False]}`. Settings that change
    together are a tuple, with a list of tuples. All runs share the `overrides`.
    """
    command = _command(preset, out, data, init, branch, overrides)
    worker = SweepWorker(command, command.trials(grid or {}, seeds, record=True), devices)
    worker.work()

    def paths(state: str) -> list[Path]:
        return [path for path, found in worker.states.items() if found == state]

    names = {trial.run.path: trial.variant.name for trial in worker.trials}
    failed = {path: worker.errors[names[path]] for path in paths("failed")}
    return Sweep(command.out, paths("finished"), paths("diverged"), paths("elsewhere"), failed)


def plan_of_sweep(
    preset: str | Path | None,
    grid: Grid,
    *,
    out: str | Path,
    seeds: int | None,
    init: str | Path | None,
    branch: str | Path | None,
    overrides: Mapping[str, Any],
    devices: int | None,
    hardware: str | None = None,
    price: float | None = None,
    mfu: float = USUAL_MFU,
) -> Plan:
    """For `lm sweep --dry-run`. Nothing is downloaded or written."""
    check_plan_options(hardware, devices, None, price, mfu)
    rented = None if hardware is None else find_hardware(hardware, None)
    if rented and rented.hosts > 1:
        raise UserError(f"A sweep's runs take one host each, and {hardware} has {rented.hosts}.")
    with no_downloads():
        command = _command(preset, out, None, init, branch, overrides)
        trials = replace(command, is_rented=bool(rented)).trials(grid, seeds, record=False)
    lines, figures, fits = plan_sweep(trials, devices, rented, mfu, price)
    warnings = [line for line in lines if isinstance(line, Caution)]
    return Plan("\n".join(lines), figures, fits, warnings)


def _command(
    preset: str | Path | None,
    out: str | Path,
    data: Sources | None,
    init: str | Path | None,
    branch: str | Path | None,
    overrides: Mapping[str, Any] | None,
) -> SweepCommand:
    refuse_address(out)
    return SweepCommand(preset, as_settings(data, init, overrides), branch, Path(out).expanduser())
