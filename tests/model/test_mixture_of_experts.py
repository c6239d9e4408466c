"""examples/mixture_of_experts.py, against the formula, however the step is divided."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from lm import plugin, registry
from lm.config.schema import Config
from lm.inference.requests import GenerationRequest
from lm.model.folding import fold_norms
from lm.model.stacking import stack_layers, unstack_layers
from lm.optimizers.muon import orthogonalise
from lm.planning.flops import flops_per_token
from lm.planning.memory import memory_needed, state_bytes
from tests import reference
from tests.helpers import (
    GPT2,
    MODERN,
    ROOT,
    causal_batch,
    column,
    in_order,
    make_engine,
    make_parallel,
    parallel_step,
    random_parameters,
)
from tests.model.layer_plugins import check_life_of_a_run, logits_in_training
from tests.test_plugins import forget  # noqa: F401  Each test starts with no plug-in.

pytestmark = pytest.mark.slow

PLUGIN = str(ROOT / "examples/mixture_of_experts.py")
EXPERTS, TOP_K, BALANCE = 4, 2, 0.5
MOE = {"model.feed_forward": "moe", "model.moe.experts": EXPERTS, "model.moe.balance": BALANCE}
MODEL = Config(model=MODERN).changed(MOE | {"model.context": 16}).model
WITH_BIASES = Config(model=GPT2).changed(MOE | {"model.activation": "relu"}).model
IDS = np.random.default_rng(0).integers(257, size=(5, 17)).astype(np.int32)
SCORED = np.arange(16) < np.array([3, 16, 9, 0, 16])[:, None]


@pytest.fixture(autouse=True)
def loaded(forget):  # noqa: F811
    registry.load_plugin(PLUGIN)


def experts(x, p, seen=None):
    """A token at a time, through its own experts alone. `seen` gets the balance loss and load."""

    def linear(x, name, expert):
        bias = p[f"{name}.bias"][expert] if f"{name}.bias" in p else 0
        return x @ p[f"{name}.kernel"][expert] + bias

    result, counts = np.zeros_like(x), np.zeros(EXPERTS)
    probabilities = softmax(x @ p["router"], axis=1)
    for n, token in enumerate(x):
        for expert in np.argsort(-probabilities[n])[:TOP_K]:
            up = linear(token, "up", expert)
            if "gate.kernel" in p:
                gate = linear(token, "gate", expert)
                hidden = gate * expit(gate) * up
            else:
                hidden = np.maximum(up, 0)
            result[n] += probabilities[n, expert] * linear(hidden, "down", expert)
            counts[expert] += 1
    if seen is not None:
        shares = counts / counts.sum()
        loss = BALANCE * EXPERTS * shares @ probabilities.mean(axis=0)
        seen.append((loss, EXPERTS * shares.max()))
    return result


def by_the_formula(parameters):
    """The batch's cross-entropy, its balance loss and its load."""
    sums = np.zeros(3)
    for row, scored in zip(IDS, SCORED, strict=True):
        seen = []
        logprobs = reference.logprobs(MODEL, parameters, row, own_layer=partial(experts, seen=seen))
        losses, loads = np.transpose(seen)
        sums += -logprobs[scored].sum(), scored.sum() * losses.sum(), scored.sum() * loads.mean()
    return sums / SCORED.sum()


@pytest.mark.parametrize("model", [MODEL, WITH_BIASES], ids=["swiglu", "biases"])
@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_training_follows_the_formula(model, precision, error):
    parameters, ids = random_parameters(model), IDS[:, :-1]
    expected = np.array([reference.logits(model, parameters, r, own_layer=experts) for r in ids])
    found = logits_in_training(model, parameters, ids, precision)
    assert np.abs(found - expected).mean() < error * np.abs(expected).mean()


@pytest.mark.parametrize("stacked", [False, True])
def test_the_norm_is_folded_into_the_router_and_every_expert(stacked):
    parameters = random_parameters(MODEL)
    folded = {}
    for item in fold_norms(MODEL, stack_layers(parameters) if stacked else parameters).items():
        folded |= unstack_layers(*item)
    assert (folded["blocks.1.feed_forward_norm.scale"] == 1).all()
    before, after = (
        reference.logits(MODEL, each, IDS[0], own_layer=experts) for each in (parameters, folded)
    )
    np.testing.assert_allclose(after, before, atol=1e-4)


def one_step(devices=1, **settings):
    plain = {"train.batch_size": 5, "optimizer.clip_norm": 0, "optimizer.name": "muon"}
    config = Config(model=MODEL).changed(plain | {"optimizer.weight_decay": 0} | settings)
    parallel = make_parallel(config, devices)
    start, batch = parallel.start(random_parameters(MODEL)), causal_batch(IDS, SCORED)
    state, metrics, _ = parallel_step(parallel)(start, parallel.split(batch), 1)
    return jax.tree.map(float, metrics), parallel.fetch(state), config.optimizer


@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        (1, {"train.microbatches": 2}),
        (4, {"parallel.shard_optimizer": True, "train.scan": True, "train.remat": True}),
        (4, {"parallel.mode": "mesh", "parallel.tensor": 2, "train.microbatches": 2}),
    ],
    ids=["micro-batches", "pmap", "mesh"],
)
def test_a_step_minimises_both_losses_and_logs_them_apart(devices, settings):
    """Each of these pads the batch with rows of zeros."""
    metrics, state, optimizer = one_step(devices, **settings)
    parameters = random_parameters(MODEL)
    logged = metrics.loss, metrics.statistics["auxiliary_loss"], metrics.statistics["load"]
    np.testing.assert_allclose(logged, by_the_formula(parameters), rtol=1e-5)

    # After one step, Muon's momentum is the gradient, and Adam's a tenth of it.
    averages = state["optimizer"]
    gradients = {n: averages[f"mu.{n}"] * (10 if f"nu.{n}" in averages else 1) for n in parameters}
    direction = random_parameters(MODEL, seed=1)

    def minimised(step):
        moved = {
            n: p.astype(float) + step * direction[n].astype(float) for n, p in parameters.items()
        }
        return by_the_formula(moved)[:2].sum()

    slope = sum((gradients[name] * direction[name]).sum() for name in parameters)
    assert slope == pytest.approx((minimised(1e-6) - minimised(-1e-6)) / 2e-6, rel=1e-3)

    assert "nu.blocks.0.feed_forward.router" in averages
    for name in ("blocks.1.feed_forward.up.kernel", "blocks.0.feed_forward.down.kernel"):
        each_alone = [orthogonalise(matrix, optimizer.muon_steps) for matrix in gradients[name]]
        moved = (parameters[name] - state["parameters"][name]) / optimizer.muon_learning_rate
        np.testing.assert_allclose(moved, each_alone, atol=1e-3)


def test_a_mesh_splits_each_experts_matrix():
    config = Config(model=MODEL).changed({"parallel.mode": "mesh", "parallel.tensor": 2})
    placed = make_parallel(config, devices=4).placement.wanted
    for name in ("blocks.0.feed_forward.up.kernel", "mu.blocks.0.feed_forward.up.kernel"):
        assert placed[name].sharding.shard_shape(placed[name].shape) == (EXPERTS, 16, 24)


def test_decoding_with_the_cache_follows_the_formula():
    parameters = random_parameters(MODEL)
    requests = [GenerationRequest(tuple(row[:8].tolist()), 6) for row in IDS[:2]]
    answers = in_order(make_engine(MODEL).generate(requests))
    for request, answer in zip(requests, answers, strict=True):
        prompt = request.prompt
        assert answer.tokens == reference.greedy(MODEL, parameters, prompt, 6, own_layer=experts)
        whole = [*prompt, *answer.tokens]
        expected = reference.logprobs(MODEL, parameters, whole, own_layer=experts)
        np.testing.assert_allclose(answer.logprobs, expected[-6:], atol=2e-4)


def test_the_plan_counts_every_expert_since_each_is_computed():
    def dense(experts):
        hidden = experts * MODERN.hidden
        return Config(model=MODERN).changed({"model.context": 16, "model.hidden": hidden})

    def memory(config):
        return memory_needed(config, make_parallel(config).layout)

    moe, routers = Config(model=MODEL), MODEL.layers * MODEL.width * EXPERTS
    assert flops_per_token(moe) == flops_per_token(dense(EXPERTS))
    assert state_bytes(moe)[0] == state_bytes(dense(EXPERTS))[0] + 4 * routers
    assert memory(moe) == pytest.approx(memory(dense(EXPERTS)), rel=0.01)


def test_a_sparse_layer_can_state_the_share_that_it_computes():
    @plugin.feed_forward("half")
    class Half(plugin.FeedForward):
        def __init__(self, config, dtype):
            role = replace(plugin.TO_STREAM, used_share=0.5)
            self.kernel = plugin.parameter((6, config.hidden_width, config.width), role)

    dense = Config(model=MODERN)  # Its SwiGLU has three such matrices.
    assert flops_per_token(dense.changed({"model.feed_forward": "half"})) == flops_per_token(dense)


def test_the_life_of_a_run(run_here, forget):  # noqa: F811
    check_life_of_a_run(PLUGIN, MOE, run_here, forget)
    assert column("run", "moe/load") == column("whole", "moe/load")
    assert all(1 <= load <= EXPERTS / TOP_K for load in column("run", "moe/load"))
    assert all(loss > 0 for loss in column("run", "moe/auxiliary_loss"))
