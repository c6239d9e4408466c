"""What `train.deterministic` does in place of scatters, which a GPU would sort or run in a loop."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from lm.config.schema import Config
from lm.model import lookups
from lm.model.layers import NO_DROPOUT
from lm.model.lookups import OneHotLookup
from lm.model.parameters import FLOAT32
from lm.planning.layout import choose_layout
from lm.runtime.devices import stand_in_devices
from lm.training.forward import TrainingForward
from tests.helpers import BERT, GPT2, TRANSLATOR, XLNET, make_parallel, random_parameters

MODELS = {
    "causal": GPT2,
    "seq2seq": TRANSLATOR.model_copy(update={"encoder_layers": 1}),
    "masked": BERT,
    "permutation": XLNET,
    "classify": BERT.model_copy(update={"labels": ("a", "b", "c"), "positions": "relative"}),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradient_sums_the_tokens_of_each_id_in_float32(monkeypatch, dtype):
    monkeypatch.setattr(lookups, "MAX_ONE_HOT", 3 * 600)  # three blocks of rows, and a remainder
    draw = np.random.default_rng(0)
    table, ids = draw.normal(size=(11, 4)).astype("f4"), draw.integers(-1, 8, size=(2, 300))
    cotangent = draw.integers(100, size=(2, 300, 4)).astype("f4")  # Only their sums would round.
    rows, backward = jax.vjp(partial(OneHotLookup(jnp.dtype(dtype)), ids=ids), table)
    expected = np.zeros_like(table)
    np.add.at(expected, ids, cotangent)
    np.testing.assert_array_equal(rows, table[ids])
    np.testing.assert_array_equal(*backward(cotangent), expected)


def test_its_memory_is_that_of_one_block():
    table, ids = jax.ShapeDtypeStruct((50_257, 8), "f4"), jax.ShapeDtypeStruct((64, 1024), "i4")
    gradient = jax.jit(jax.grad(lambda *both: OneHotLookup(FLOAT32)(*both).sum()))
    needed = gradient.lower(table, ids).compile().memory_analysis().temp_size_in_bytes
    assert needed < 2 * 4 * lookups.MAX_ONE_HOT < 50_257 * 64 * 1024 / 3


def test_only_a_deterministic_gpu_uses_it():
    def lookup(platform, is_on):
        device = SimpleNamespace(platform=platform, device_kind="", compute_capability="9.0")
        config = Config(model=GPT2).changed({"train.deterministic": is_on})
        return choose_layout(config, stand_in_devices(1, 1, device)).lookup

    assert lookup("gpu", True) == OneHotLookup(jnp.dtype("bfloat16"))
    assert [lookup("gpu", False), lookup("cpu", True), lookup("tpu", True)] == [None] * 3


def colliding_scatters(jaxpr):
    """How many may add to one entry twice, for all that XLA knows."""
    count = 0
    for each in jaxpr.eqns:
        count += each.primitive.name.startswith("scatter") and not each.params["unique_indices"]
        count += sum(map(colliding_scatters, jaxprs_in_params(each.params)))
    return count


@pytest.mark.slow
@pytest.mark.parametrize("objective", MODELS)
def test_each_objective_gets_the_same_gradients_with_no_such_scatter(objective):
    settings = {"train.objective": objective, "model.layers": 1, "train.precision": "float32"}
    settings |= {"train.row_examples": 2} if objective == "classify" else {}
    config, draw = Config(model=MODELS[objective]).changed(settings), np.random.default_rng(0)
    usual = make_parallel(config).context
    ordered = usual._replace(layout=make_parallel(config, lookup=OneHotLookup(FLOAT32)).layout)
    ends = {"inputs": 20, "source": 20, "places": 64, "positions": 64, "targets": 3}
    batch = {  # Many ids, places and positions come twice.
        name: draw.integers(ends.get(name, 2), size=spec.shape).astype(spec.dtype)
        for name, spec in usual.objective.batch_spec(3).items()
    }
    parameters = random_parameters(config.model)

    def traced(context):
        def loss(parameters):
            model = TrainingForward(context, parameters)
            return context.objective.summed_loss(model, batch, NO_DROPOUT).total

        return jax.jit(jax.grad(loss)).trace(parameters)

    both = traced(usual), traced(ordered)
    assert [bool(colliding_scatters(each.jaxpr)) for each in both] == [True, False]
    expected, found = (each.lower().compile()(parameters) for each in both)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-4, rtol=1e-4, err_msg=name)


def test_a_plugins_log_probabilities_need_no_such_scatter():
    model = TrainingForward(make_parallel(Config(model=GPT2)).context, random_parameters(GPT2))
    gradient = jax.grad(lambda hidden: model.logprobs(hidden, np.ones((2, 8), "i4")).sum())
    assert not colliding_scatters(jax.make_jaxpr(gradient)(np.ones((2, 8, 32), "f4")))
