import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lm.config import Config, OptimizerConfig
from lm.data.batches import Batch
from lm.training.optimizer import build_optimizer, build_schedule, named_state, restore_state
from lm.training.parallel import AXIS, DataParallel
from lm.training.step import Step, TrainState
from tests import reference
from tests.helpers import MODERN, random_parameters

MODEL = MODERN.model_copy(update={"layers": 1})
PARAMETERS = random_parameters(MODEL)
FLOAT32 = jnp.dtype("float32")
IDS = np.random.default_rng(0).integers(257, size=(5, 65)).astype(np.int32)
SCORED = np.arange(64) < np.array([3, 60, 17, 0, 64])[:, None]
BATCH = Batch(IDS[:, :-1], IDS[:, 1:], SCORED, np.arange(5, dtype=np.int32))


def set_up(devices=1, **settings):
    config = Config(model=MODEL).changed({"train.batch_size": 5} | settings)
    return config, DataParallel(config, FLOAT32, jax.devices()[:devices])


def gradients(devices, **settings):
    """Each device's own copy, so that a missing sum would show."""
    config, parallel = set_up(devices, **settings)
    step = Step(config, FLOAT32, AXIS)
    run = jax.pmap(step.gradients, AXIS, in_axes=(None, 0, None), devices=parallel.devices)
    return jax.device_get(run(PARAMETERS, parallel.split(BATCH), np.int32(1)))


def reference_loss(parameters):
    return -np.array([reference.logprobs(MODEL, parameters, row) for row in IDS])[SCORED].mean()


@pytest.fixture(scope="module")
def with_dropout():
    return gradients(1, **{"model.dropout": 0.1})


def test_the_gradient_is_the_slope_of_the_mean_loss(with_dropout):
    [loss], found = gradients(1)
    assert loss == pytest.approx(reference_loss(PARAMETERS), abs=1e-5)
    assert abs(loss - with_dropout[0][0]) > 1e-3
    direction = random_parameters(MODEL, seed=1)
    ahead, behind = (
        reference_loss(
            {n: p.astype(float) + h * direction[n].astype(float) for n, p in PARAMETERS.items()}
        )
        for h in (1e-6, -1e-6)
    )
    slope = sum((found[name][0] * direction[name]).sum() for name in found)
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-3)


@pytest.mark.parametrize(("devices", "microbatches"), [(2, 1), (4, 1), (1, 5), (2, 2)])
def test_gradients_do_not_depend_on_how_the_batch_is_divided(with_dropout, devices, microbatches):
    found = gradients(devices, **{"train.microbatches": microbatches, "model.dropout": 0.1})
    for ours, expected in zip(jax.tree.leaves(found), jax.tree.leaves(with_dropout), strict=True):
        np.testing.assert_allclose(ours, np.broadcast_to(expected, ours.shape), atol=1e-5, rtol=0)


def test_the_state_is_donated_and_a_non_finite_step_is_skipped():
    config, parallel = set_up(2)
    parameters = PARAMETERS | {"tokens.embedding": PARAMETERS["tokens.embedding"].copy()}
    parameters["tokens.embedding"][IDS[4, 0]] = np.inf
    harmless = BATCH._replace(inputs=np.where(BATCH.inputs == IDS[4, 0], 1, BATCH.inputs))
    start = parallel.replicate(
        TrainState(parameters, build_optimizer(config.optimizer).init(parameters))
    )

    moved, metrics = parallel.train(start, parallel.split(harmless), np.int32(1))
    assert metrics.applied and start.parameters["head.embedding"].is_deleted()
    before = jax.tree.map(np.array, moved)
    after, metrics = parallel.train(moved, parallel.split(BATCH), np.int32(2))
    assert not metrics.applied
    jax.tree.map(np.testing.assert_array_equal, before, jax.device_get(after))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "cosine"}, [1, 0.854, 0.5, 0.146]),
        ({"schedule": "cosine", "warmup_steps": 2, "final_fraction": 0.2}, [1 / 3, 2 / 3, 1, 0.6]),
        ({"schedule": "cosine", "warmup_steps": 100}, [0.25, 0.5, 0.75, 1]),
        ({"schedule": "wsd", "decay_fraction": 0.5}, [1, 1, 1, 0.5]),
        ({"schedule": "wsd", "decay_fraction": 0}, [1, 1, 1, 1]),
        ({"schedule": "wsd", "decay_fraction": 1, "warmup_steps": 1}, [0.5, 1, 2 / 3, 1 / 3]),
    ],
)
def test_schedules(settings, expected):
    schedule = build_schedule(OptimizerConfig(**settings), steps=4)
    assert [float(schedule(n)) for n in range(4)] == pytest.approx(expected, abs=1e-3)


def first_update(gradient, **settings):
    optimizer = build_optimizer(OptimizerConfig(**settings))
    return jax.jit(optimizer.update)(gradient, optimizer.init(PARAMETERS), PARAMETERS)


def test_adamw_decays_only_the_blocks_matrices():
    gradient = {name: np.sign(value) for name, value in random_parameters(MODEL, seed=1).items()}
    updates, _ = first_update(gradient, learning_rate=0.1, embedding_multiplier=3, weight_decay=0.5)
    for name, update in updates.items():
        decay = 0.5 * PARAMETERS[name] * name.endswith("kernel")
        rate = 0.3 if name == "tokens.embedding" else 0.1
        np.testing.assert_allclose(update, -rate * (gradient[name] + decay), atol=1e-5)


def test_muon_takes_the_matrices_as_optax_does_and_leaves_the_embeddings():
    gradient = random_parameters(MODEL, seed=1)
    updates, _ = first_update(gradient, name="muon", clip_norm=0)
    matrices = {name: value for name, value in PARAMETERS.items() if name.endswith("kernel")}
    theirs = optax.contrib.muon(0.02, beta=0.9, weight_decay=0.1)
    expected, _ = jax.jit(theirs.update)(
        {n: gradient[n] for n in matrices}, theirs.init(matrices), matrices
    )
    for name in matrices:
        np.testing.assert_allclose(updates[name], expected[name], atol=1e-6)
    np.testing.assert_allclose(np.abs(updates["head.embedding"]), 6e-4, rtol=0.01)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_clipping_and_the_named_state(name):
    _, state = first_update(random_parameters(MODEL, seed=1), name=name, clip_norm=2)
    named = named_state(state)
    averages = [value for key, value in named.items() if key.startswith("mu.")]
    assert optax.tree.norm(averages) == pytest.approx(2 * 0.1, rel=1e-4)
    fresh = build_optimizer(OptimizerConfig(name=name)).init(PARAMETERS)
    jax.tree.map(np.testing.assert_array_equal, restore_state(fresh, named), state)
