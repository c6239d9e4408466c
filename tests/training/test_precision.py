"""bfloat16 on CPUs: when `auto` takes it, that it is really used, and what stays float32."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.planning.layout import choose_layout
from lm.planning.precision import Float32Reasons
from lm.runs.folder import RunFolder
from lm.runtime import machine
from lm.training.compilation.lowering import lower_step
from tests.helpers import (
    MODERN,
    QUICK,
    column,
    edit_json,
    make_parallel,
    prose,
    saved,
    write,
)

WIDE = QUICK | {"model.width": 128, "train.steps": 4, "checkpoint.every": 2}
ZEN_4 = "vendor_id\t: AuthenticAMD\nflags\t\t: avx2 avx512f avx512_bf16 avx512_vnni\n"
ZEN_3 = "vendor_id\t: AuthenticAMD\nflags\t\t: avx2 fma\n"
SAPPHIRE_RAPIDS = "vendor_id\t: GenuineIntel\nflags\t\t: avx512_bf16 amx_bf16 amx_tile\n"
COOPER_LAKE = "vendor_id\t: GenuineIntel\nflags\t\t: avx512f avx512_bf16\n"


@pytest.fixture
def be_on(monkeypatch):
    write("corpus.txt", prose(600))

    def pretend(cpuinfo):
        path = Path("no-such-file") if cpuinfo is None else write("cpuinfo", cpuinfo)
        monkeypatch.setattr(machine, "_CPU_INFO", path)

    return pretend


def plan(**changes):
    return lm.plan(data="corpus.txt", out="run", overrides=WIDE | changes, devices=1)


def train(out="run", **options):
    return lm.train(data="corpus.txt", out=out, overrides=WIDE, devices=1, **options)


def precisions(run):
    return [start["precision"] for start in RunFolder(Path(run)).record().starts]


@pytest.mark.parametrize(
    ("cpuinfo", "changes", "expected"),
    [
        (ZEN_4, {}, "bfloat16 matmuls, and the rest in float32, because this CPU has"),
        (SAPPHIRE_RAPIDS, {}, "bfloat16 matmuls"),
        (ZEN_3, {}, "float32, because lm knows of no fast bfloat16"),
        (COOPER_LAKE, {}, "float32, because lm knows of no fast bfloat16"),
        (None, {}, "float32, because lm knows of no fast bfloat16"),
        (ZEN_4, {"model.width": 64}, "float32, because so narrow a model"),
        (ZEN_4, {"model.width": 64, "model.vocab_size": 4096}, "bfloat16 matmuls"),
        (ZEN_4, {"train.precision": "float32"}, "float32, because train.precision asks"),
        (ZEN_3, {"train.precision": "bfloat16"}, "bfloat16 matmuls"),
    ],
    ids=range(9),
)
def test_the_plan_says_which_precision_a_cpu_gets_and_why(be_on, cpuinfo, changes, expected):
    be_on(cpuinfo)
    found = plan(**changes)
    assert f"Precision: {expected}" in found
    assert expected.startswith(found.figures["precision"])


def test_hosts_take_bfloat16_only_if_all_of_them_gain(be_on):
    be_on(ZEN_4)
    config = Config(model=MODERN).changed({"model.width": 128})
    for needs_float32, expected in ((False, "bfloat16"), (True, "float32")):
        reasons = Float32Reasons(another_host_needs_it=needs_float32)
        assert choose_layout(config, jax.devices()[:1], float32_reasons=reasons).dtype == expected


@pytest.mark.slow
def test_a_run_that_began_in_float32_resumes_and_branches_in_it(be_on):
    be_on(ZEN_3)
    train("whole")
    train(stop_at=2)
    be_on(ZEN_4)
    assert "float32, because the run began in it" in plan()
    lm.train(branch="run/checkpoints/2", out="branch", devices=1)
    train()
    assert precisions("run") + precisions("branch") == ["float32"] * 3
    np.testing.assert_equal(saved("run"), saved("whole"))
    np.testing.assert_equal(saved("branch"), saved("whole"))

    edit_json("run/config.json", "starts", [])  # as the first releases left it
    assert plan().figures["precision"] == "float32"
    assert plan(**{"train.precision": "bfloat16"}).figures["precision"] == "bfloat16"


@pytest.mark.slow
@pytest.mark.both_jaxes
def test_a_run_in_bfloat16_resumes_exactly_and_is_validated_in_float32(be_on):
    be_on(ZEN_4)
    whole = train("whole")
    train(stop_at=2)
    train()
    assert precisions("run") == ["bfloat16"] * 2
    assert column("run", "loss") == column("whole", "loss")
    np.testing.assert_equal(saved("run"), saved("whole"))

    # A run with no steps left only validates again, here with float32 for everything.
    metrics = Path("run/metrics.jsonl")
    metrics.write_text(re.sub(r'"val_tokens": ?\d+', '"val_tokens": 0', metrics.read_text()))
    again = lm.train(
        data="corpus.txt", out="run", overrides=WIDE | {"train.precision": "float32"}, devices=1
    )
    assert column("run", "val_tokens")[-1] > 0 and again.val_loss == whole.val_loss


@pytest.mark.slow
@pytest.mark.both_jaxes
@pytest.mark.parametrize("settings", [{}, {"train.scan": True, "train.remat": True}], ids=str)
def test_the_compiler_widens_no_matmul_and_copies_no_state(settings):
    """Either would give the right values, and silently cost the speed."""
    sizes = {"model.context": 256, "model.hidden": 96, "train.batch_size": 2}
    asked = {"train.precision": "bfloat16", "optimizer.name": "muon"}
    config = Config(model=MODERN).changed(sizes | asked | settings)
    program = lower_step(config, make_parallel(config).layout).compile().as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", program))
    operands = [types[name] for name in re.findall(r" dot\((%[^,]+),", program)]
    assert len(operands) > 40 and set(operands) == {"bf16"}
    assert not re.findall(r"f32\[257,32\]\S* copy\(%flat_args", program)
