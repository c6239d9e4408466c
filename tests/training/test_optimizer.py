import jax
import numpy as np
import optax
import pytest

from lm.config.schema import Config
from lm.config.training import OptimizerConfig
from lm.model.parameters import FLOAT32
from lm.objectives.settings import load_config
from lm.optimizers.muon import Muon, orthogonalise
from lm.training.optimizer import build_optimizer
from lm.training.parallel.collectives import ONE_DEVICE
from lm.training.schedule import build_schedule, rate_scale
from tests.helpers import MODERN, random_parameters

MODEL = MODERN.model_copy(update={"layers": 1})
PARAMETERS = random_parameters(MODEL)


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
    optimizer = build_optimizer(Config(model=MODEL, optimizer=OptimizerConfig(**settings)))
    return jax.jit(optimizer.update)(gradient, optimizer.init(PARAMETERS), PARAMETERS)


def test_adamw_decays_only_the_blocks_matrices():
    gradient = {name: np.sign(value) for name, value in random_parameters(MODEL, seed=1).items()}
    multipliers = {"embedding_multiplier": 3, "vector_multiplier": 2}
    updates, _ = first_update(gradient, learning_rate=0.1, weight_decay=0.5, **multipliers)
    for name, update in updates.items():
        decay = 0.5 * PARAMETERS[name] * name.endswith("kernel")
        rate = 0.3 if name == "tokens.embedding" else 0.2 if update.ndim == 1 else 0.1
        np.testing.assert_allclose(update, -rate * (gradient[name] + decay), atol=1e-5)


def test_muon_takes_the_matrices_as_optax_does_and_leaves_the_embeddings():
    gradient = random_parameters(MODEL, seed=1)
    updates, _ = first_update(gradient, name="muon")
    matrices = {name: value for name, value in PARAMETERS.items() if name.endswith("kernel")}
    theirs = optax.contrib.muon(0.02, beta=0.9, weight_decay=0.1)
    expected, _ = jax.jit(theirs.update)(
        {n: gradient[n] for n in matrices}, theirs.init(matrices), matrices
    )
    for name in matrices:
        np.testing.assert_allclose(updates[name], expected[name], atol=1e-6)
    np.testing.assert_allclose(np.abs(updates["head.embedding"]), 6e-4, rtol=0.01)


def muon_on_one_matrix(**settings):
    muon = Muon(OptimizerConfig(name="muon", muon_learning_rate=1, **settings))
    return muon.for_matrices(ONE_DEVICE.map_matrices, FLOAT32)


def test_muons_momentum_rises_with_the_steps_and_falls_with_the_rates():
    muon = muon_on_one_matrix(muon_low_momentum=0.8, muon_momentum=0.96)
    ones = {"matrix": np.ones((2, 3), "f4")}
    state = jax.tree.map(np.ones_like, muon.init(ones))
    update = jax.jit(muon.update)
    for step, scale, momentum in [(100, 1.0, 0.84), (900, 1.0, 0.96), (900, 0.25, 0.84)]:
        _, after = update(ones, state, ones, step=step, rate_scale=scale)
        np.testing.assert_allclose(jax.tree.leaves(after)[0], 1 + momentum, rtol=1e-6)


def test_cautious_decay_spares_the_weights_that_the_update_makes_larger():
    gradient = {"matrix": np.array([[1, 1], [1, -1]], "f4")}
    weights = {"matrix": np.array([[2, -2], [4, 4]], "f4")}

    def moves(decay):
        muon = muon_on_one_matrix(muon_cautious_decay=True, weight_decay=decay)
        return jax.jit(muon.update)(gradient, muon.init(weights), weights, rate_scale=0.5)[0]

    decayed = moves(0.2)["matrix"] - moves(0)["matrix"]
    np.testing.assert_allclose(decayed, [[-0.2, 0], [-0.4, 0]], atol=1e-6)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_three_newton_schulz_steps_keep_the_directions_and_even_out_their_lengths(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    update = (left * np.geomspace(100, 4, 8) @ right).astype("f4")
    found = left.T @ orthogonalise(update, steps=3) @ right.T / max(1, shape[1] / shape[0]) ** 0.5
    np.testing.assert_allclose(found, np.diag(np.diag(found)), atol=1e-4)
    assert np.diag(found).min() > 0.65 and np.diag(found).max() < 1.25


def test_the_2017_schedule_is_the_papers_formula():
    settings = load_config("transformer-base").optimizer
    steps = np.array([1, 2, 3999, 4000, 4001, 100_000])
    rates = settings.learning_rate * build_schedule(settings, 100_000)(steps - 1)
    np.testing.assert_allclose(rates, 512**-0.5 * np.minimum(steps**-0.5, steps / 4000**1.5), 1e-5)


@pytest.mark.parametrize("schedule", ["cosine", "wsd", "inverse_sqrt"])
def test_the_rate_that_a_step_is_handed_rounds_as_if_the_step_had_computed_it(schedule):
    settings = {"optimizer.schedule": schedule, "optimizer.warmup_steps": 7, "train.steps": 4321}
    config = Config().changed(settings | {"optimizer.final_fraction": 0.1})
    inside = jax.jit(lambda step: build_schedule(config.optimizer, 4321)(step - 1))
    steps = [*range(1, 4321, 13), 4096, 4097, 4321]
    assert [rate_scale(config, n) for n in steps] == [float(inside(np.int32(n))) for n in steps]
