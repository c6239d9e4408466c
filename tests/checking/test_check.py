"""`lm check` passes what is right, and fails each path that is broken, with a remedy that works."""

import json
import platform
from dataclasses import replace
from functools import partial, partialmethod
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm.checking import report, speed, suite
from lm.checking.kernels import ATTENTION_CASES
from lm.checking.measures import Finding, Gap, Inapplicable, Speed, relative_error
from lm.checking.rig import Rig
from lm.checking.suite import CHECKS, Check, judge
from lm.inference.int8 import Int8Matrix
from lm.model import kernels
from lm.model.attention import attend
from lm.model.kernels import cudnn, paged, splash
from lm.objectives import cross_entropy
from lm.optimizers import muon
from lm.planning.flops import flops_per_token
from lm.runs.placement import Placement
from lm.runtime import machine
from lm.runtime.devices import stand_in_devices
from lm.runtime.hardware import find_hardware
from lm.training import forward
from lm.training.parallel.pmap import PmapCollectives
from tests.helpers import write

TINY = {"model.layers": 1, "model.width": 32, "model.heads": 4, "model.hidden": 32}
TINY |= {"model.context": 64, "model.vocab_size": 257, "train.precision": "bfloat16"}
FLOAT32 = {"train.precision": "float32"}
slow = pytest.mark.slow


def verdict_of(name, settings=None):
    return judge(name, CHECKS[name], Rig(jax.devices()[:1], TINY | (settings or {})))


def assert_passes(verdict):
    assert verdict.finding and not verdict.failed, report.describe_verdict(verdict)


def assert_fails(verdict, remedy):
    """By its figure, and not because the test's own patch raised."""
    assert verdict.finding and verdict.failed, report.describe_verdict(verdict)
    assert verdict.remedy == remedy


@pytest.fixture
def choose(monkeypatch, on_a_cpu):
    """Has the plan choose a fused kernel on this CPU, as it would in bfloat16 on its own device."""

    def use(name):
        monkeypatch.setitem(kernels.BY_PLATFORM, "cpu", name)
        monkeypatch.setattr(
            kernels.FUSED[name], "needs", lambda *given: {"bfloat16": given[3] == jnp.bfloat16}
        )

    return use


def test_one_wrong_token_among_many_shows():
    expected = np.random.default_rng(0).normal(size=(4096, 64))
    found = expected.copy()
    found[7] *= 1.5
    assert relative_error(found, expected) == pytest.approx(0.5, rel=0.2)


def test_a_matmul_that_rounds_as_tensor_cores_do_is_not_float32(monkeypatch):
    assert_passes(verdict_of("float32"))
    to_tf32 = partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=10)
    monkeypatch.setattr(jnp, "matmul", lambda a, b: to_tf32(a) @ to_tf32(b))
    assert_fails(verdict_of("float32"), None)


def ignoring(**rules):
    return lambda q, k, v, mask, *rest: attend(q, k, v, replace(mask, **rules), *rest)


BROKEN_KERNELS = {
    "causal": ignoring(causal=False),
    "documents": ignoring(segment_ids=None),
    "padding": ignoring(segment_ids=None),
    "dense": ignoring(dense=None),
    "cross": ignoring(key_segment_ids=None),
    "grouped heads": lambda q, k, v, *rest: attend(
        q, *(jnp.tile(x, (1, 2, 1, 1)) for x in (k, v)), *rest
    ),
}


@slow
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention_under_each_mask(choose, monkeypatch, case):
    choose("cudnn")
    assert_passes(verdict := verdict_of(f"attention, {case}"))
    assert verdict.finding.path == "cudnn in bfloat16"
    monkeypatch.setattr(cudnn, "attend", BROKEN_KERNELS[case])
    assert_fails(verdict_of(f"attention, {case}"), "train.attention=plain")


@slow
@pytest.mark.parametrize("case", ["documents", "grouped heads"])
def test_interpreted_splash_is_within_the_limit(choose, case):
    choose("splash")
    verdict = verdict_of(f"attention, {case}", {"model.width": 256, "model.context": splash.BLOCK})
    assert_passes(verdict)
    assert verdict.finding.path == "splash in bfloat16"


@slow
def test_attention_with_only_a_gradient_a_tenth_out_fails(choose, monkeypatch):
    def kernel(q, k, v, *rest):
        return attend(q, k + 0.1 * (k - jax.lax.stop_gradient(k)), v, *rest)

    choose("cudnn")
    monkeypatch.setattr(cudnn, "attend", kernel)
    assert_fails(verdict := verdict_of("attention, causal"), "train.attention=plain")
    assert verdict.worst.quantity == "the keys' gradient"


@slow
def test_a_loss_that_leaves_out_a_chunk_fails(monkeypatch):
    def without_the_last(settings, x, table, targets, scored):
        if settings.chunks > 1:
            scored = scored.at[-1, x.shape[1] // 2 :].set(False)
        return cross_entropy.cross_entropy(settings, x, table, targets, scored)

    assert_passes(verdict_of("loss"))
    monkeypatch.setattr(forward, "cross_entropy", without_the_last)
    assert_fails(verdict_of("loss"), "train.loss_chunks=1")


@slow
def test_a_loss_that_skips_a_scored_token_after_a_prompt_fails(monkeypatch):
    assert_passes(verdict_of("loss, after prompts", FLOAT32))
    monkeypatch.setattr(
        cross_entropy, "_on_scored", lambda chunk, _, x, ids, w: chunk(x, ids, w.at[0].set(False))
    )
    assert_fails(verdict_of("loss, after prompts", FLOAT32), None)


@slow
def test_bfloat16_steps_that_differ_fail(monkeypatch):
    rig, orthogonalise = Rig(jax.devices()[:1], TINY), muon.orthogonalise
    assert_passes(judge("bfloat16", CHECKS["bfloat16"], rig))

    def again():  # The step in float32 is not compiled again.
        steps = {key: each for key, each in rig.steps.items() if "bfloat16" not in key[0]}
        check = CHECKS["bfloat16"]
        return judge("bfloat16", check, replace(rig, steps=steps))

    def without_a_gain(context, given, prepare=forward._prepared_decoder):
        lost = {"blocks.0.attention_norm.scale": jnp.ones(32)}
        return prepare(context, given | lost if context.layout.dtype == jnp.bfloat16 else given)

    with monkeypatch.context() as patch:
        patch.setattr(forward, "_prepared_decoder", without_a_gain)
        assert_fails(again(), "train.precision=float32")
    monkeypatch.setattr(
        muon,
        "orthogonalise",
        lambda x, steps: orthogonalise(x, steps if x.dtype == jnp.float32 else 1),
    )
    assert_fails(verdict := again(), "train.precision=float32")
    assert verdict.worst.quantity.startswith("the update")


@slow
@pytest.mark.parametrize(
    ("case", "table"),
    [("one sequence", None), ("a batch", paged.PageTable), ("a shared prefix", paged.SlotTable)],
)
def test_decoding_that_misreads_its_cache_fails(monkeypatch, case, table):
    """Only the steps of decoding, with that kind of table, miss the newest key."""

    def broken(self, attend, positions, q, *rest):
        is_broken = q.dtype == jnp.bfloat16 and q.shape[2] <= 16
        return attend(self, positions - 1 if is_broken else positions, q, *rest)

    for kind in [table] if table else [paged.PageTable, paged.SlotTable]:
        monkeypatch.setattr(kind, "attend", partialmethod(broken, kind.attend))
    own_programs = {"model.norm_eps": 1e-7 * len(case)}  # No other test may find them compiled.
    rig, name = Rig(jax.devices()[:1], TINY | own_programs, "bfloat16"), f"decoding, {case}"
    assert_fails(judge(name, CHECKS[name], rig), "--precision float32")


@slow
def test_int8_weights_with_the_wrong_scales_fail(monkeypatch):
    def of(*given, right=Int8Matrix.of):
        matrix = right(*given)
        return replace(matrix, row_scales=np.roll(matrix.row_scales, 1))

    assert_passes(verdict := verdict_of("decoding, int8"))
    assert "int8" in verdict.finding.path
    monkeypatch.setattr(Int8Matrix, "of", of)
    assert_fails(verdict_of("decoding, int8"), "--precision auto")


@slow
def test_devices_that_sum_their_gradients_wrongly_fail(monkeypatch):
    rig, check = Rig(jax.devices()[:2], TINY), CHECKS["all devices"]
    assert_passes(judge("all devices", check, rig))
    assert_passes(judge("checkpoint", CHECKS["checkpoint"], rig))

    with monkeypatch.context() as patch:
        fit = Placement.fit
        patch.setattr(
            Placement,
            "fit",
            lambda *given: {n: 0 * x if n.startswith("nu.") else x for n, x in fit(*given).items()},
        )
        assert_fails(judge("checkpoint", Check(CHECKS["checkpoint"].run), rig), None)

    def own_share_only(self, name, x):
        return self.shard(name, x) if name in self._sharded else self.all_reduce(x)

    monkeypatch.setattr(PmapCollectives, "reduce_scatter", own_share_only)
    on_one = {key: each for key, each in rig.steps.items() if key[1] == 1}
    verdict = judge("all devices", check, replace(rig, steps=on_one))
    assert_fails(verdict, "parallel.shard_optimizer=false")


@slow
def test_the_timed_step_must_fit_and_learn(monkeypatch):
    settings = FLOAT32 | {"optimizer.learning_rate": 1e-2}
    assert "fit" in verdict_of("124M step", settings | {"train.memory_gb": 1e-6}).skipped

    monkeypatch.setattr(speed, "peak_flops", lambda *_: 1e12)
    assert_passes(verdict := verdict_of("124M step", settings))
    tokens_per_second, mfu = verdict.finding.speed
    config = speed._config(Rig(jax.devices()[:1], TINY), "gpt2-124m")
    assert mfu == pytest.approx(tokens_per_second * flops_per_token(config) / 1e12)

    monkeypatch.setattr("lm.training.parallel.base.rate_scale", lambda *_: np.float32(0))
    assert_fails(verdict := verdict_of("124M step", settings), None)
    assert "tokens a second" not in report.conclusion([verdict])


@pytest.mark.parametrize(("hardware", "rows"), [("h100x8", 512), ("t4x4", 32), ("v5e-4", 256)])
def test_a_slow_card_is_timed_on_a_small_batch(monkeypatch, hardware, rows):
    monkeypatch.setattr("lm.checking.rig.memory_bytes", lambda _: 14 * 10**9)
    rented = find_hardware(hardware)
    rig = Rig(stand_in_devices(1, rented.devices, rented))
    assert speed._config(rig, "gpt2-124m").batch_rows == rows


@slow
def test_the_command_says_what_it_did_not_compare(run_here, monkeypatch):
    names = ("float32", "attention, causal", "bfloat16", "all devices", "checkpoint")
    monkeypatch.setattr(suite, "CHECKS", {name: CHECKS[name] for name in names})
    monkeypatch.setattr(suite, "Rig", partial(Rig, settings=TINY | FLOAT32))
    status, out, err = run_here("check", "--json", "--devices", 1)
    found = json.loads(out)
    assert (status, found["passed"], found["device"]) == (0, True, "1 x cpu")
    assert [(each["name"], each["passed"]) for each in found["checks"]] == [
        ("float32", True),
        ("checkpoint", True),
    ]
    assert [each["name"] for each in found["skipped"]] == list(names[1:4])
    assert "only one device" in err and not list(Path.cwd().iterdir())


def crashing(rig):
    if rig.settings.get("train.loss_chunks"):
        raise Inapplicable("it is avoided")
    raise RuntimeError(
        f"{platform.node()} at 10.1.2.3 cannot open '/home/zoe lee/x.so'\nor C:\\zoe"
    )


STAND_INS = {
    "raises": Check(crashing, (suite.ONE_CHUNK,)),
    "gives NaN": Check(lambda _: Finding("x", [Gap("a", 0.1, 1), Gap("b", np.nan, 1)])),
    "is right": Check(lambda _: Finding("x", [Gap("a", 0.1, 1)], Speed(1234.5, None))),
}


def test_the_others_still_run_after_an_error_or_a_nan(run_here, monkeypatch):
    monkeypatch.setattr(suite, "CHECKS", STAND_INS)
    status, out, err = run_here("check")
    assert status == 1 and "Traceback" in err and "Traceback" not in out
    assert "RuntimeError: *** at *** cannot open *** or ***\n" in out
    assert "To avoid it: train.loss_chunks=1" in out and "No single setting avoids it." in out
    assert "1 check passed, 2 failed" in out and "1,234 tokens a second.\n" in out
    assert f"jax {jax.__version__}" in out

    status, out, _ = run_here("check", "--json")
    found = json.loads(out, parse_constant=pytest.fail)
    assert status == 1 and found["passed"] is False and found["mfu"] is None and "zoe" not in out
    figures = [(each["passed"], each["figure"]) for each in found["checks"]]
    assert figures == [(False, None), (False, None), (True, 0.1)]


def test_a_gpu_that_jax_cannot_use_fails(run_here, monkeypatch):
    monkeypatch.setattr(suite, "CHECKS", {"is right": STAND_INS["is right"]})
    assert run_here("check")[0] == 0
    assert run_here("check", "--devices", 0)[0] == 2
    monkeypatch.setattr(suite, "nvidia_gpus", lambda: 8)
    status, out, _ = run_here("check")
    assert status == 1 and "jax[cuda12]" in out

    monkeypatch.setattr(suite, "nvidia_gpus", lambda: 0)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(machine, "_TPU_CHIPS", (str(write("accel0", "")),))
    for vendor, expected in (("0x8086\n", 0), ("0x1ae0\n", 1)):
        monkeypatch.setattr(machine, "_PCI_VENDORS", str(write("vendor", vendor)))
        status, out, _ = run_here("check")
        assert status == expected == ("jax[tpu]" in out)

    def old_driver():
        raise RuntimeError("Unable to initialize backend 'cuda'")

    monkeypatch.setattr(jax, "local_devices", old_driver)
    status, out, _ = run_here("check")
    assert status == 1 and "Unable to initialize" in out and "Versions:" in out
