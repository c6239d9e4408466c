"""The checks, in order, and how each comes to a verdict."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from lm.checking.decoding import DECODING_CASES, check_decoding
from lm.checking.kernels import ATTENTION_CASES, check_attention, check_float32, check_loss
from lm.checking.measures import Finding, Gap, Inapplicable
from lm.checking.rig import Rig
from lm.checking.speed import DOES_NOT_FIT, check_speed
from lm.checking.steps import check_checkpoint, check_devices, check_precision
from lm.config.base import SamplingPrecision
from lm.errors import log
from lm.model.parameters import FLOAT32
from lm.planning.layout import Layout
from lm.runtime.devices import Device, configure_xla, local_devices
from lm.runtime.machine import has_tpus, nvidia_gpus
from lm.runtime.progress import Activity


class Remedy(NamedTuple):
    """A way around a fast path."""

    text: str  # as the user types it
    apply: Callable[[Rig], Rig]
    changes_something: Callable[[Layout], bool]


def _setting(key: str, value: str, changes_something: Callable[[Layout], bool]) -> Remedy:
    def apply(rig: Rig) -> Rig:
        return replace(rig, settings={**rig.settings, key: value})

    return Remedy(f"{key}={value}", apply, changes_something)


def _sampling_in(precision: SamplingPrecision) -> Remedy:
    apply = partial(replace, sampling_precision=precision)
    return Remedy(f"--precision {precision}", apply, lambda _: True)


def _has_several(layout: Layout) -> bool:
    return len(layout.devices) > 1


PLAIN_ATTENTION = _setting("train.attention", "plain", lambda layout: layout.attention != "plain")
IN_FLOAT32 = _setting("train.precision", "float32", lambda layout: layout.dtype != FLOAT32)
ONE_CHUNK = _setting("train.loss_chunks", "1", lambda _: True)
UNSHARDED = _setting("parallel.shard_optimizer", "false", _has_several)
ON_A_MESH = _setting("parallel.mode", "mesh", _has_several)
ON_ONE = Remedy("--devices 1", lambda rig: replace(rig, devices=rig.devices[:1]), _has_several)
OF_A_STEP = (PLAIN_ATTENTION, IN_FLOAT32)
OF_DECODING = {"auto": (_sampling_in("float32"),), "int8": (_sampling_in("auto"),)}


class Check(NamedTuple):
    run: Callable[[Rig], Finding]
    remedies: tuple[Remedy, ...] = ()  # the cheapest first


# Those on several devices come late, since a broken link between cards may hang.
CHECKS = {
    "float32": Check(check_float32),
    **{
        f"attention, {case}": Check(partial(check_attention, case), OF_A_STEP)
        for case in ATTENTION_CASES
    },
    "loss": Check(partial(check_loss, has_prompts=False), (ONE_CHUNK, IN_FLOAT32)),
    "loss, after prompts": Check(partial(check_loss, has_prompts=True), (ONE_CHUNK, IN_FLOAT32)),
    "bfloat16": Check(check_precision, OF_A_STEP),
    **{
        f"decoding, {name}": Check(partial(check_decoding, name), OF_DECODING[case.precision])
        for name, case in DECODING_CASES.items()
    },
    "all devices": Check(check_devices, (UNSHARDED, *OF_A_STEP, ON_A_MESH, ON_ONE)),
    "checkpoint": Check(check_checkpoint, (UNSHARDED, *OF_A_STEP, ON_ONE)),
    "124M step": Check(check_speed, (*OF_A_STEP, UNSHARDED, ON_ONE)),
}


@dataclass(frozen=True)
class Verdict:
    """It has a finding, an error, or a reason for which it was skipped."""

    name: str
    finding: Finding | None = None
    error: str | None = None
    skipped: str | None = None
    remedy: str | None = None  # with which the check no longer fails

    @property
    def worst(self) -> Gap | None:
        return max(self.finding.gaps, key=lambda gap: gap.severity) if self.finding else None

    @property
    def failed(self) -> bool:
        return self.error is not None or (self.worst is not None and self.worst.severity > 1)


def open_devices(count: int | None = None) -> list[Device]:
    """This host's, with as much of their memory as training takes."""
    configure_xla(deterministic=False)
    return local_devices(count)


def check_machine(count: int | None) -> tuple[list[Device], Iterator[Verdict]]:
    """The devices, and the verdicts. Each check runs when its verdict is asked for."""
    try:
        devices = open_devices(count)
    except RuntimeError as error:  # as when the driver is too old, or another process has the TPU
        return [], iter([_raised("devices", error)])
    return devices, run_checks(Rig(devices))


def run_checks(rig: Rig) -> Iterator[Verdict]:
    if rig.devices[0].platform == "cpu" and nvidia_gpus():  # The rest would pass, on the CPU.
        remedy = 'pip install "jax[cuda12]", or set JAX_PLATFORMS=cpu'
        yield Verdict("devices", error="JAX does not see this machine's GPU.", remedy=remedy)
    elif rig.devices[0].platform == "cpu" and has_tpus():
        remedy = 'pip install "jax[tpu]", or set JAX_PLATFORMS=cpu'
        yield Verdict("devices", error="JAX does not see this machine's TPU.", remedy=remedy)
    for name, check in CHECKS.items():
        yield judge(name, check, rig)


def judge(name: str, check: Check, rig: Rig) -> Verdict:
    """A check that fails is run again under each remedy, so the one that it names is proven."""
    verdict = _attempt(name, check, rig)
    if not verdict.failed:
        return verdict
    layout = rig.layout(rig.config(), len(rig.devices))
    for remedy in check.remedies:
        if remedy.changes_something(layout):
            log.info("%s failed. Trying it with %s.", name, remedy.text)
            again = _attempt(name, check, remedy.apply(rig))
            if not again.failed and again.skipped != DOES_NOT_FIT:
                return replace(verdict, remedy=remedy.text)
    return verdict


def _attempt(name: str, check: Check, rig: Rig) -> Verdict:
    try:
        with Activity(f"checking {name}"):
            return Verdict(name, check.run(rig))
    except Inapplicable as reason:
        return Verdict(name, skipped=str(reason))
    except Exception as error:
        return _raised(name, error)


def _raised(name: str, error: Exception) -> Verdict:
    log.warning("%s", "".join(traceback.format_exception(error)).rstrip())
    return Verdict(name, error=f"{type(error).__name__}: {error}")
