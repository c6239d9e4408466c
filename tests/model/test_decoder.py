import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm.config.model import ModelConfig
from lm.model.attention import attend
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.model.parameters import assemble, count_parameters, initial_parameters
from lm.objectives.settings import load_config
from tests import reference
from tests.helpers import LAYOUTS, MODERN, random_parameters

IDS = np.random.default_rng(0).integers(257, size=(2, 20))
forward = jax.jit(lambda decoder, ids: decoder(ids))
layouts = pytest.mark.parametrize("config", LAYOUTS.values(), ids=LAYOUTS)


@layouts
def test_logits_follow_the_formulas(config):
    parameters = random_parameters(config)
    expected = [reference.logits(config, parameters, row) for row in IDS]
    np.testing.assert_allclose(forward(assemble(config, parameters), IDS), expected, atol=1e-4)


@layouts
@pytest.mark.parametrize("place", [1, 10, 19])
def test_a_later_token_changes_no_earlier_logit(config, place):
    decoder, changed = assemble(config, random_parameters(config)), IDS.copy()
    changed[0, place] = (changed[0, place] + 1) % 257
    before, after = np.asarray(forward(decoder, IDS)), np.asarray(forward(decoder, changed))
    assert np.array_equal(before[0, :place], after[0, :place])
    assert np.array_equal(before[1], after[1])
    assert not np.allclose(before[0, place:], after[0, place:])


@layouts
def test_bfloat16_multiplies_in_bfloat16_and_stays_close(config):
    parameters = random_parameters(config)
    decoder = assemble(config, parameters, jnp.dtype("bfloat16"))
    products = [
        line for line in forward.lower(decoder, IDS).as_text().splitlines() if "dot_" in line
    ]
    assert products and all(line.count("bf16") >= 2 for line in products)
    exact, rounded = forward(assemble(config, parameters), IDS), forward(decoder, IDS)
    assert rounded.dtype == jnp.float32
    assert 0 < np.abs(exact - rounded).mean() < 0.05 * np.abs(exact).mean()


def test_attention_obeys_any_mask():
    queries, keys, values = np.random.default_rng(0).normal(size=(3, 1, 1, 4, 8)).astype("f4")
    mirrored = np.eye(4, dtype=bool)[None, ::-1]
    np.testing.assert_allclose(
        attend(queries, keys, values, Mask(dense=mirrored)), values[:, :, ::-1], atol=1e-6
    )


def test_zero_init_starts_from_a_uniform_guess():
    parameters = initial_parameters(MODERN, seed=0)
    zeros = {name.split(".")[-2] for name, value in parameters.items() if not value.any()}
    assert zeros == {"output", "down", "head"}
    assert {value.dtype.name for value in parameters.values()} == {"float32"}


def test_parameter_counts():
    assert count_parameters(ModelConfig(vocab_size=50257)) == 124_439_808
    shakespeare = load_config("shakespeare", {"model.vocab_size": 66})
    assert count_parameters(shakespeare.model) <= 810_000
    assert (shakespeare.model.context, shakespeare.train.batch_size) == (64, 12)


def test_dropout_keeps_the_mean_and_differs_by_row_and_place():
    dropout, ones = Dropout(0.25, jax.random.split(jax.random.key(0), 2)), jnp.ones((2, 20_000))
    first, second = np.asarray(dropout.fold_in(0)(ones)), np.asarray(dropout.fold_in(1)(ones))
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert not np.array_equal(first[0], first[1]) and not np.array_equal(first, second)
