"""The verdicts as text or JSON. Both are meant for a bug report, so they hold nothing private."""

import math
import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

from lm.checking.measures import Speed
from lm.checking.suite import CHECKS, Verdict
from lm.errors import some
from lm.runtime.devices import Device

LONGEST_ERROR = 300  # characters
_PACKAGES = re.compile(
    r"jaxlm|jax|jaxlib|flax|optax|orbax-checkpoint|numpy|libtpu|jax-\w+-plugin"
    r"|nvidia-(cuda-runtime|cublas|cudnn|nccl)(-cu\d+)?"
)
_NVIDIA_DRIVER = Path("/sys/module/nvidia/version")
_PATH_OR_ADDRESS = re.compile(
    r"""(['"])[^'"]*[/\\][^'"]*\1|[^\s=]*[/\\]\S*|\b\d+(\.\d+){3}\b|\b[\da-f]*(:[\da-f]*){3,}"""
)


def describe_devices(devices: Sequence[Device]) -> str:
    return f"{len(devices)} x {devices[0].device_kind}" if devices else "no device"


def describe_verdict(verdict: Verdict) -> str:
    if verdict.finding and (gap := verdict.worst):
        figure = f"{gap.quantity}: {gap.figure:.2g} (limit {gap.limit:.2g})"
        status, text = "passed", f"{verdict.finding.path}; {figure}"
    elif verdict.error:
        status, text = "FAILED", without_private(verdict.error)
    else:
        status, text = "skipped", f"does not apply: {verdict.skipped}"
    name = verdict.name.ljust(max(map(len, CHECKS)))
    if not verdict.failed:
        return f"{status:7}  {name}  {text}"
    advice = f"To avoid it: {verdict.remedy}" if verdict.remedy else "No single setting avoids it."
    return f"FAILED   {name}  {text}\n         {advice}"


def conclusion(verdicts: Sequence[Verdict]) -> str:
    failed = sum(verdict.failed for verdict in verdicts)
    skipped = sum(verdict.skipped is not None for verdict in verdicts)
    passed = some(len(verdicts) - failed - skipped, "check")
    lines = [f"{passed} passed, {failed} failed, and {skipped} did not apply."]
    if speed := _speed(verdicts):
        mfu = "" if speed.mfu is None else f", {speed.mfu:.1%} MFU"
        lines.append(f"Speed of GPT-2 124M: {speed.tokens_per_second:,.0f} tokens a second{mfu}.")
    listed = ", ".join(f"{name} {value}" for name, value in versions().items())
    return "\n".join([*lines, f"Versions: {listed}"])


def as_json(devices: Sequence[Device], verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """`checks` has only those that were made, so that none seems to have passed without being."""
    speed = _speed(verdicts)
    return {
        "device": describe_devices(devices),
        "passed": not any(verdict.failed for verdict in verdicts),
        "checks": [_entry(verdict) for verdict in verdicts if not verdict.skipped],
        "skipped": [{"name": v.name, "reason": v.skipped} for v in verdicts if v.skipped],
        "tokens_per_second": speed and speed.tokens_per_second,
        "mfu": speed and speed.mfu,
        "versions": versions(),
    }


def _entry(verdict: Verdict) -> dict[str, Any]:
    gap = verdict.worst
    return {
        "name": verdict.name,
        "passed": not verdict.failed,
        "figure": gap.figure if gap and math.isfinite(gap.figure) else None,  # JSON has no NaN.
        "limit": gap and gap.limit,
        "quantity": gap and gap.quantity,
        "path": verdict.finding and verdict.finding.path,
        "error": verdict.error and without_private(verdict.error),
        "avoid_with": verdict.remedy,
    }


def _speed(verdicts: Sequence[Verdict]) -> Speed | None:
    """That of a step which failed would mean nothing."""
    speeds = (v.finding.speed for v in verdicts if v.finding and not v.failed)
    return next(filter(None, speeds), None)


def versions() -> dict[str, str]:
    found = {platform.system(): platform.machine(), "Python": platform.python_version()}
    installed = {str(each.name).lower().replace("_", "-") for each in distributions()}
    found |= {name: version(name) for name in sorted(filter(_PACKAGES.fullmatch, installed))}
    with suppress(OSError):
        found["NVIDIA driver"] = _NVIDIA_DRIVER.read_text("ascii").strip()
    if flags := os.environ.get("XLA_FLAGS"):
        found["XLA_FLAGS"] = without_private(flags)
    return found


def without_private(message: str) -> str:
    """On one short line, without paths, network addresses, or the user's and the host's names."""
    text = _PATH_OR_ADDRESS.sub("***", " ".join(message.split()))
    host = platform.node()
    names = (host, host.partition(".")[0], os.environ.get("USER"), os.environ.get("USERNAME"))
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", "***", text)
    return text if len(text) <= LONGEST_ERROR else f"{text[:LONGEST_ERROR]}..."
