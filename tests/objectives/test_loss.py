"""The hand-written loss and the folded norms, against the plain formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

from lm.model.attention import MASKED
from lm.model.folding import fold_norms
from lm.objectives.cross_entropy import LossSettings, cross_entropy, online_log_sum_exp
from tests import reference
from tests.helpers import LAYOUTS, random_parameters

RANDOM = np.random.default_rng(0)
X, TABLE = RANDOM.normal(size=(3, 8, 16)), RANDOM.normal(size=(40, 16))
REAL_IDS = 37
TARGETS, SCORED = RANDOM.integers(REAL_IDS, size=(3, 8)), RANDOM.random((3, 8)) < 0.7


def plain(x, table, z_loss, weights=SCORED, smoothing=0):
    logits = x @ table[:REAL_IDS].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, TARGETS)
    penalty = z_loss * jax.nn.logsumexp(logits, axis=-1) ** 2
    wanted = optax.smooth_labels(jax.nn.one_hot(TARGETS, REAL_IDS, dtype=logits.dtype), smoothing)
    smoothed = optax.softmax_cross_entropy(logits, wanted)
    return 0.3 * jnp.sum((smoothed + penalty) * weights), jnp.sum(losses * weights)


def ours(x, table, settings, weights=SCORED):
    loss = cross_entropy(settings, x, table, TARGETS, weights)
    return 0.3 * loss.total, loss.logged


def with_gradients(function, *arguments):
    return jax.tree.leaves(jax.value_and_grad(function, (0, 1), has_aux=True)(*arguments))


@pytest.mark.parametrize(("z_loss", "smoothing"), [(0, 0), (0.05, 0), (0.05, 0.1)])
@pytest.mark.parametrize(
    ("padded_ids", "chunks", "weights"),
    [(40, 1, SCORED), (128, 4, SCORED), (40, 2, SCORED * RANDOM.random(SCORED.shape))],
    ids=["whole", "padded chunks", "weighted"],
)
def test_the_value_and_gradients_are_autodiffs_in_float64(
    padded_ids, chunks, weights, z_loss, smoothing
):
    with jax.enable_x64():
        x, table = jnp.asarray(X), jnp.asarray(TABLE)
        found = with_gradients(
            ours,
            x,
            table,
            LossSettings(REAL_IDS, padded_ids, chunks, z_loss, smoothing=smoothing),
            weights,
        )
        for value, expected in zip(
            found, with_gradients(plain, x, table, z_loss, weights, smoothing), strict=True
        ):
            assert value.dtype == jnp.float64
            np.testing.assert_allclose(value, expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(("z_loss", "smoothing"), [(0, 0), (1e-4, 0), (0, 0.1)])
def test_bfloat16_keeps_its_digits_when_all_logits_are_near_minus_100_as_gpt2s_are(
    z_loss, smoothing
):
    x, table = jnp.asarray(0.3 * X, "bfloat16").at[..., 0].set(10), TABLE.astype("f4")
    table[:, 0] = -10
    found = with_gradients(
        ours, x, table, LossSettings(REAL_IDS, 128, 2, z_loss, smoothing=smoothing)
    )
    with jax.enable_x64():
        exact = with_gradients(
            plain, np.asarray(x, float), table.astype(float), z_loss, SCORED, smoothing
        )
    for value, expected in zip(found, map(np.asarray, exact), strict=True):
        assert np.linalg.norm(np.asarray(value, float) - expected) < 0.01 * np.linalg.norm(expected)


def test_the_gpus_one_pass_log_sum_exp_is_scipys():
    logits = (np.random.default_rng(1).normal(size=(4, 300)) * [[0], [1], [30], [1e4]]).astype("f4")
    logits[:, 257:] = MASKED
    np.testing.assert_allclose(online_log_sum_exp(logits), logsumexp(logits, axis=1), rtol=1e-6)
    logits[0, 3] = np.nan  # It must show, so that the step is skipped.
    assert np.isnan(online_log_sum_exp(logits)[0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folding_the_norms_into_the_matrices_changes_no_logit(layout):
    model = LAYOUTS[layout]
    parameters = random_parameters(model)
    folded = fold_norms(model, parameters)
    assert (folded["blocks.1.attention_norm.scale"] == 1).all()
    before, after = (reference.logits(model, p, range(9)) for p in (parameters, folded))
    np.testing.assert_allclose(after, before, atol=1e-5)


@pytest.mark.parametrize("key", ["qkv_bias", "mlp_bias"])
def test_a_norms_bias_is_not_folded_into_a_layer_that_has_none(key):
    model = LAYOUTS["gpt2"].model_copy(update={key: False})
    parameters = random_parameters(model)
    before, after = (
        reference.logits(model, p, range(9)) for p in (parameters, fold_norms(model, parameters))
    )
    np.testing.assert_allclose(after, before, atol=1e-5)
