"""`lm.plan`: what a run would do and cost, here or on hardware that is not attached."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from lm.config.data import Sources
from lm.errors import Caution, UserError, require_at_least
from lm.files import write_text
from lm.network.downloads import no_downloads
from lm.planning.speed import USUAL_MFU
from lm.runtime.hardware import MAX_DEVICES, find_hardware
from lm.training import dry_run
from lm.training.setup.dial import dial_settings
from lm.training.setup.resolve import resolve_run


class Plan(str):
    """The text of a plan."""

    figures: dict[str, Any]
    """The same as numbers, as `--json` prints them."""
    fits: bool
    """Whether a step fits in memory, and the checkpoints on the disk."""
    warnings: list[str]
    """Those of its lines that warn."""

    def __new__(
        cls,
        text: str,
        figures: Mapping[str, Any] | None = None,
        fits: bool = True,
        warnings: Sequence[str] = (),
    ) -> Self:
        plan = super().__new__(cls, text)
        plan.figures = dict(figures or {})
        plan.fits = fits
        plan.warnings = [str(line) for line in warnings]
        return plan


def plan(
    preset: str | Path | None = None,
    *,
    data: Sources | None = None,
    out: str | Path | None = None,
    init: str | Path | None = None,
    branch: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    depth: int | None = None,
    minutes: float | None = None,
    budget: float | None = None,
    fastest: bool = False,
    devices: int | None = None,
    hosts: int | None = None,
    hardware: str | None = None,
    compile: bool = False,
    save_hlo: str | Path | None = None,
    price: float | None = None,
    mfu: float = USUAL_MFU,
) -> Plan:
    """What `train` would do on this host, on `hosts` like it, or on `hardware` such as `h100x8`.

    With `compile`, the memory is the compiler's count, and `save_hlo` keeps the compiled program.
    `price` is in dollars an hour, for all of the hardware. No model is allocated, and nothing else
    is downloaded or written.
    """
    compile = compile or save_hlo is not None
    hlo_file = Path(save_hlo or "").expanduser()
    check_plan_options(hardware, devices, hosts, price, mfu)
    if compile and hardware is None and (hosts or 1) > 1:
        raise UserError("To compile for several hosts, name them, as in --hardware h100x16.")
    if save_hlo is not None and (hlo_file.is_dir() or not hlo_file.parent.is_dir()):
        raise UserError(f"--save-hlo needs a file in a folder that exists, not {save_hlo}.")
    rented = None if hardware is None else find_hardware(hardware, hosts)

    asked = {**(overrides or {}), **dial_settings(depth, minutes, budget, price, fastest)}
    with no_downloads():
        launch = resolve_run(preset, data, out, init, asked, branch, is_rented=bool(rented))
    stand_ins = None if compile else hosts or 1  # Only real devices can be compiled for.
    machine = dry_run.machine_for(launch, rented, devices, stand_ins, mfu)
    launch = dry_run.with_the_dial(launch, machine)
    config, corpus, notes = dry_run.size_up(launch)
    layout = machine.layout_for(config, real_ids=corpus.vocab_size)
    price = config.dial.price if price is None else price
    if compile:
        layout, hlo = dry_run.compiled(config, layout, rented, save_hlo is not None)
        if save_hlo is not None:
            write_text(hlo_file, hlo)

    lines, figures, fits = dry_run.describe(launch, config, layout, corpus, mfu, price, rented)
    lines = [*notes, *lines]
    warnings = [line for line in lines if isinstance(line, Caution)]
    return Plan("\n".join(lines), figures, fits, warnings)


def check_plan_options(
    hardware: str | None, devices: int | None, hosts: int | None, price: float | None, mfu: float
) -> None:
    require_at_least("--hosts", hosts, 1)
    if hosts is not None and hosts > MAX_DEVICES:
        raise UserError(f"--hosts can be {MAX_DEVICES:,} at most, not {hosts:,}.")
    if price is not None and not 0 <= price < math.inf:
        raise UserError(f"--price is in dollars an hour, from 0 up, not {price:g}.")
    if not 0.001 <= mfu <= 1:
        raise UserError(f"--mfu is a share of the peak, from 0.001 to 1, such as 0.4, not {mfu:g}.")
    if hardware is not None and devices is not None:
        raise UserError("--hardware has its own number of devices. Leave out --devices.")
