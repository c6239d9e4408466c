"""Every way to run a step gives the gradients and the update of one plain device."""

import re
from functools import cache

import jax
import numpy as np
import optax
import pytest

from lm.config.schema import Config
from lm.objectives.settings import load_config
from lm.training.compilation.lowering import lower_step
from tests import reference
from tests.helpers import (
    GPT2,
    MODERN,
    QUICK,
    causal_batch,
    make_parallel,
    parallel_step,
    random_parameters,
)

MODEL = MODERN.model_copy(update={"layers": 1})
MODELS = {"muon": MODEL, "adamw": GPT2.model_copy(update={"layers": 1})}
PARAMETERS = random_parameters(MODEL)
IDS = np.random.default_rng(0).integers(257, size=(5, 65)).astype(np.int32)
SCORED = np.arange(64) < np.array([3, 60, 17, 0, 64])[:, None]
BATCH = causal_batch(IDS, SCORED)
MESH = {"parallel.mode": "mesh"}


def one_step(optimizer, devices=1, layout=None, **settings):
    """The loss, the whole state afterwards, and the bytes of state on the last device."""
    plain = {"train.batch_size": 5, "model.dropout": 0.1, "optimizer.clip_norm": 0}
    config = Config(model=MODELS[optimizer]).changed(
        plain | {"optimizer.name": optimizer} | settings
    )
    parallel = make_parallel(config, devices, **(layout or {}))
    start = parallel.start(random_parameters(config.model))
    state, metrics, _ = parallel_step(parallel)(start, parallel.split(BATCH), 1)
    for leaf in jax.tree.leaves(state):  # pmap does not check that copies agree.
        copies = [s.data for s in leaf.addressable_shards] if leaf.is_fully_replicated else []
        assert all(np.array_equal(copy, copies[0]) for copy in copies)
    held = [
        sum(x.addressable_shards[-1].data.nbytes for x in jax.tree.leaves(g)) for g in state[:2]
    ]
    return jax.tree.map(float, metrics), parallel.fetch(state), np.array(held)


alone = cache(one_step)


def gradients_of(state):
    """After one step, Muon's momentum is the gradient, and Adam's a tenth of it."""
    averages = state["optimizer"]
    return {
        n: averages[f"mu.{n}"] * (10 if f"nu.{n}" in averages else 1) for n in state["parameters"]
    }


def reference_loss(parameters):
    return -np.array([reference.logprobs(MODEL, parameters, row) for row in IDS])[SCORED].mean()


def test_the_gradient_is_the_slope_of_the_mean_loss():
    metrics, state, _ = one_step("muon", **{"model.dropout": 0})
    assert metrics.loss == pytest.approx(reference_loss(PARAMETERS), abs=1e-5)
    assert abs(metrics.loss - alone("muon")[0].loss) > 1e-3
    direction, found = random_parameters(MODEL, seed=1), gradients_of(state)
    ahead, behind = (
        reference_loss(
            {n: p.astype(float) + h * direction[n].astype(float) for n, p in PARAMETERS.items()}
        )
        for h in (1e-6, -1e-6)
    )
    slope = sum((found[name] * direction[name]).sum() for name in found)
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("optimizer", "devices", "settings", "shrinks"),
    [
        ("muon", 2, {}, (1, 1)),
        slow("muon", 4, {}, (1, 1)),
        slow("muon", 1, {"train.microbatches": 5, "train.remat": True}, (1, 1)),
        slow("adamw", 2, {"train.microbatches": 2, "train.loss_chunks": 3}, (1, 1)),
        ("muon", 4, {"parallel.shard_optimizer": True}, (1, 4)),
        slow("adamw", 4, {"parallel.shard_optimizer": True}, (1, 4)),
        slow("muon", 4, MESH | {"train.microbatches": 2, "train.loss_chunks": 4}, (4, 4)),
        ("muon", 4, MESH | {"parallel.tensor": 2, "train.remat": True}, (4, 4)),
        slow("adamw", 4, MESH | {"parallel.tensor": 2, "parallel.fsdp": 1}, (2, 2)),
        slow("muon", 4, MESH | {"parallel.fsdp": 2}, (2, 2)),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_a_step_does_not_depend_on_how_it_is_divided(optimizer, devices, settings, shrinks):
    metrics, state, held = one_step(optimizer, devices, **settings)
    expected_metrics, expected, held_alone = alone(optimizer)
    np.testing.assert_allclose(jax.tree.leaves(metrics), jax.tree.leaves(expected_metrics), 1e-5)
    wanted = gradients_of(expected)
    for name, gradient in gradients_of(state).items():
        np.testing.assert_allclose(gradient, wanted[name], atol=1e-5, rtol=0, err_msg=name)
        # Adam's first update is the gradient's sign, which near zero is rounding.
        sure = np.abs(wanted[name]) > 1e-6
        ours, theirs = state["parameters"][name][sure], expected["parameters"][name][sure]
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0, err_msg=name)
    np.testing.assert_allclose(held_alone / held, shrinks, rtol=0.05)


@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        (1, {"train.microbatches": 2}),
        (2, {"parallel.shard_optimizer": True}),
        (3, {"parallel.shard_optimizer": True}),  # cut between layers
        (4, MESH | {"train.remat": True, "parallel.tensor": 2}),
    ],
)
@pytest.mark.slow
def test_a_scan_over_layers_changes_nothing_with_dropout_on(devices, settings):
    deep = {"model.layers": 3}
    metrics, state, _ = one_step("muon", devices, **deep, **settings, **{"train.scan": True})
    expected_metrics, expected, _ = alone("muon", **deep)
    assert metrics.loss == pytest.approx(expected_metrics.loss, abs=1e-5)
    assert jax.tree.structure(state) == jax.tree.structure(expected)
    for name, gradient in gradients_of(expected).items():
        np.testing.assert_allclose(gradients_of(state)[name], gradient, atol=2e-5, err_msg=name)
        if name.endswith("kernel"):
            ours, theirs = state["parameters"][name], expected["parameters"][name]
            np.testing.assert_allclose(ours, theirs, atol=2e-5, err_msg=name)


@pytest.mark.slow
def test_a_z_loss_moves_the_gradient_and_stays_out_of_the_logged_loss():
    metrics = one_step("muon", **{"train.z_loss": 0.1})[0]
    assert metrics.loss == pytest.approx(alone("muon")[0].loss, abs=1e-6)
    assert metrics.gradient_norm > 1.1 * alone("muon")[0].gradient_norm


@pytest.mark.parametrize("settings", [{}, {"parallel.shard_optimizer": True}, MESH], ids=str)
def test_muon_gives_each_device_its_own_matrices_in_the_steps_type(settings):
    sizes = {"model.layers": 4, "model.hidden": 40, "train.batch_size": 4}
    muon = {"optimizer.name": "muon", "optimizer.muon_steps": 1, "train.precision": "bfloat16"}
    parallel = make_parallel(Config(model=MODEL).changed(sizes | muon | settings), devices=4)
    products = re.findall(
        r"dot_general.*, tensor<(\w+)>\) -> tensor<\w+x32x40x",
        lower_step(parallel.config, parallel.layout).as_text(),
    )
    # Of 8 matrices of 32 x 40 and 4 of 40 x 32, a device finishes 2 and 1.
    assert sorted(products) == ["1x32x40xbf16", "2x32x40xbf16"]


def test_padding_ids_change_no_loss_and_clipping_bounds_the_gradient():
    expected = alone("muon")[0]
    metrics, state, _ = one_step("muon", layout={"padded_ids": 384}, **{"optimizer.clip_norm": 0.5})
    assert metrics.loss == pytest.approx(expected.loss, abs=1e-6)
    assert (
        metrics.gradient_norm == pytest.approx(expected.gradient_norm) and metrics.gradient_norm > 1
    )
    assert optax.tree.norm(gradients_of(state)) == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("optimizer", MODELS)
@pytest.mark.slow
@pytest.mark.both_jaxes
@pytest.mark.parametrize("activations", ["float32", "bfloat16"], ids=["cpu", "accelerator"])
def test_bfloat16_stays_near_float32_and_the_state_is_float32(optimizer, activations):
    settings = {"train.precision": "bfloat16", "train.loss_chunks": 2}
    layout = {"activation_dtype": jax.numpy.dtype(activations)}
    metrics, state, _ = one_step(optimizer, layout=layout, **settings)
    expected, found = gradients_of(alone(optimizer)[1]), gradients_of(state)
    assert {str(x.dtype) for x in jax.tree.leaves(state)} == {"float32", "int32"}
    assert 0 < optax.tree.norm(optax.tree.sub(found, expected)) < 0.05 * metrics.gradient_norm


def test_a_mesh_starts_sharded_from_the_same_weights():
    meshed = make_parallel(Config(model=MODEL).changed(MESH), devices=4)
    plain = make_parallel(Config(model=MODEL))
    made = meshed.start().parameters
    assert made["tokens.embedding"].addressable_shards[0].data.shape == (257, 8)
    for name, expected in plain.fetch(plain.start())["parameters"].items():
        np.testing.assert_allclose(made[name], expected, atol=1e-6)


def test_the_state_is_donated_and_a_non_finite_step_is_skipped():
    parallel = make_parallel(Config(model=MODEL).changed({"train.batch_size": 5}), devices=2)
    parameters = PARAMETERS | {"tokens.embedding": PARAMETERS["tokens.embedding"].copy()}
    parameters["tokens.embedding"][IDS[4, 0]] = np.inf
    harmless = BATCH | {"inputs": np.where(IDS[:, :-1] == IDS[4, 0], 1, IDS[:, :-1])}
    start, step = parallel.start(parameters), parallel_step(parallel)

    moved, metrics, _ = step(start, parallel.split(harmless), 1)
    assert metrics.applied and start.parameters["head.embedding"].is_deleted()
    before = parallel.fetch(moved)
    after, metrics, _ = step(moved, parallel.split(BATCH), 2)
    assert not metrics.applied
    np.testing.assert_equal(parallel.fetch(after), before)


def test_fast_tokens_move_ten_times_as_far_and_no_others_do():
    chosen = sorted({int(IDS[1, 3]), int(IDS[1, 4])})
    settings = {"optimizer.fast_tokens": chosen, "parallel.shard_optimizer": True}
    fast, plain = one_step("muon", 2, **settings)[1], alone("muon")[1]
    for name in ("tokens.embedding", "head.embedding"):
        moved, usual = (state["parameters"][name] - PARAMETERS[name] for state in (fast, plain))
        ratios = np.abs(moved[chosen]).sum(1) / np.abs(usual[chosen]).sum(1)
        np.testing.assert_allclose(ratios, 10, rtol=0.02)
        rest = [np.abs(np.delete(each, chosen, axis=0)).sum() for each in (moved, usual)]
        assert rest[0] == pytest.approx(rest[1], rel=0.02)


@pytest.mark.slow
def test_one_compiled_step_serves_a_run_of_any_length():
    """`--minutes` compiles the step before it knows the length."""

    def program(steps):
        config = load_config("tiny", QUICK | {"model.vocab_size": 257, "train.steps": steps})
        step = parallel_step(make_parallel(config))
        return step.transformed.lower(*step.arguments()).as_text()

    assert program(100) == program(777)
