"""`lm.train`: from settings and text to a run folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lm.api.model import Model, load
from lm.api.planning import check_plan_options
from lm.config.data import Sources
from lm.errors import refuse_plan_options, require_at_least
from lm.evaluation.callbacks import callbacks, check_tasks
from lm.network.buckets import storage_at
from lm.planning.speed import USUAL_MFU
from lm.runtime.hardware import find_hardware
from lm.training.control.mirroring import NO_MIRROR, ToMirror
from lm.training.launching import Cluster, Evaluations, set_up
from lm.training.loop import train_loop
from lm.training.setup.dial import dial_settings
from lm.training.setup.resolve import resolve_run


@dataclass(frozen=True)
class Run:
    """Where a call of `lm.train` left its run."""

    path: Path
    step: int
    val_loss: float
    """In nats a token, or for a classifier an example, of the model that `load` gives."""
    best_step: int | None = None
    """If the run stopped early, the step that `load` gives."""

    def load(self) -> Model:
        return load(self.path)


def train(
    preset: str | Path | None = None,
    *,
    data: Sources | None = None,
    out: str | Path | None = None,
    init: str | Path | None = None,
    branch: str | Path | None = None,
    mirror: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    depth: int | None = None,
    minutes: float | None = None,
    budget: float | None = None,
    fastest: bool = False,
    price: float | None = None,
    hardware: str | None = None,
    mfu: float | None = None,
    stop_at: int | None = None,
    devices: int | None = None,
    coordinator: str | None = None,
    hosts: int | None = None,
    host_id: int | None = None,
) -> Run:
    """Trains a preset or a TOML file's settings, or resumes the run that `out` holds.

    The preset is `tiny` by default, or with `init`, `finetune` for text and `instruct` for
    examples; with labels, it is `classify`. `overrides` changes settings by their dotted names, as
    in `{"train.steps": 100}`. With `branch`, another run's checkpoint, a new run goes on from
    there, and the settings that are changed are that run's.

    `mirror` is a bucket's address, or a folder on another disk, that gets a copy of each
    checkpoint. If `out` lacks the run, or is behind, it resumes from there.

    `depth` gives the whole run from the dial's laws. `minutes` chooses the depth and the length so
    that this call ends on time, and `budget` does so for the hours that it buys at `price`. With
    either, `hardware` must be what is attached, and `mfu` is the first guess at its speed.
    """
    require_at_least("--stop-at", stop_at, 1)
    asked = {**(overrides or {}), **dial_settings(depth, minutes, budget, price, fastest)}
    if budget is None:
        refuse_plan_options(price=price)
        if minutes is None:
            refuse_plan_options(hardware=hardware, mfu=mfu)
    mfu = USUAL_MFU if mfu is None else mfu
    check_plan_options(hardware, devices, None, price, mfu)
    rented = None if hardware is None else find_hardware(hardware, hosts)
    mirroring = NO_MIRROR if mirror is None else ToMirror(storage_at(mirror, "--mirror"))
    resolve = partial(
        resolve_run, preset, data, out, init, asked, branch, bool(rented), mirroring.restore
    )
    cluster = Cluster(devices, coordinator, hosts, host_id, rented, mfu)
    evaluations = Evaluations(check_tasks, callbacks)
    with (
        mirroring.explaining(),
        set_up(resolve, cluster, stop_at, evaluations, mirroring) as trainer,
    ):
        train_loop(trainer)
    val_loss, best_step = trainer.outcome()
    return Run(trainer.run.path, trainer.step, val_loss, best_step)
