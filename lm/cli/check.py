"""`lm check`."""

import json
import os
import tempfile
from typing import Annotated

from typer import Exit, Option

from lm.cli.process import show
from lm.errors import log
from lm.runtime.machine import use_own_tpus_only
from lm.runtime.tuning import tune_process


def check(
    as_json: Annotated[bool, Option("--json", help="Print the verdicts as JSON.")] = False,
    devices: Annotated[
        int | None, Option(metavar="N", help="Use N of this host's devices. A CPU simulates them.")
    ] = None,
) -> None:
    """Check that this machine's fast paths are right, and time it. Run it first on a rented one."""
    # Several GPUs share compiled programs through the cache, so there is one, but it is not kept.
    with tempfile.TemporaryDirectory(prefix="lm-check-") as cache:
        os.environ["LM_CACHE"] = cache
        tune_process()
        use_own_tpus_only()
        has_passed = _check_and_show(devices, as_json)
    if not has_passed:
        raise Exit(1)


def _check_and_show(count: int | None, as_json: bool) -> bool:
    from lm.checking import report
    from lm.checking.suite import check_machine

    # Each verdict is shown at once, so that a driver's crash or hang does not lose the others.
    say = log.info if as_json else show
    devices, coming = check_machine(count)
    say(f"Checking {report.describe_devices(devices)}.")
    verdicts = []
    for verdict in coming:
        verdicts.append(verdict)
        say(report.describe_verdict(verdict))
    show(json.dumps(report.as_json(devices, verdicts)) if as_json else report.conclusion(verdicts))
    return not any(verdict.failed for verdict in verdicts)
