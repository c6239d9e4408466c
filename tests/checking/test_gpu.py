"""`lm check`'s own checks on a real GPU, and its steps under the settings that it leaves out."""

import jax
import pytest

from lm.checking.report import describe_verdict
from lm.checking.rig import Rig
from lm.checking.suite import CHECKS, judge

pytestmark = pytest.mark.gpu
STEPS = {}  # that are compiled


def assert_does_not_fail(name, settings):
    rig = Rig(jax.devices(), settings, steps=STEPS)
    verdict = judge(name, CHECKS[name], rig)
    print(describe_verdict(verdict))
    assert not verdict.failed, describe_verdict(verdict)
    may_skip = ("all devices",) if jax.device_count() == 1 else ()
    if rig.layout(rig.config()).dtype == "float32":  # as on a T4
        may_skip += ("attention", "bfloat16")
    assert verdict.finding or name.startswith(may_skip)


@pytest.mark.parametrize("name", CHECKS)
def test_a_check(gpu, name):
    assert_does_not_fail(name, {})


@pytest.mark.parametrize("name", ["bfloat16", "all devices", "checkpoint"])
@pytest.mark.parametrize(
    "settings",
    [
        {"train.remat": True},
        {"train.scan": True},
        {"parallel.mode": "mesh", "train.remat": True},
    ],
    ids=",".join,
)
def test_another_layout(gpu, settings, name):
    assert_does_not_fail(name, settings)
