"""An objective that shares nothing with the causal one: its own batch, mask and loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lm.config.geometry import Geometry
from lm.config.schema import Config
from lm.errors import UserError
from lm.model.masks import CAUSAL, Mask
from lm.model.parameters import assemble
from lm.model.streams import two_streams
from lm.objectives import OBJECTIVES
from lm.objectives.base import Objective
from lm.objectives.cross_entropy import Loss
from lm.training.compilation.lowering import lower_step
from tests.helpers import GPT2, make_parallel, parallel_step, random_parameters

MODEL = GPT2.model_copy(update={"layers": 1, "context": 8, "family": "masked"})
PARAMETERS = random_parameters(MODEL)
RANDOM = np.random.default_rng(0)
BATCH = {
    "ids": RANDOM.integers(257, size=(3, 8)).astype("i4"),
    "value": RANDOM.normal(size=3).astype("f4"),
    "loss_mask": np.array([0.5, 2, 1], "f4"),
    "example_index": np.arange(3, dtype="i4"),
}


class Regression(Objective):
    """A number for each text, from its first token, which sees all. Only the block is trained."""

    geometry = Geometry(8, 8, 1, "padding")

    def batch_spec(self, rows):
        number = jax.ShapeDtypeStruct((rows,), "f4")
        return {"ids": jax.ShapeDtypeStruct((rows, 8), "i4"), "value": number, "loss_mask": number}

    def make_batch(self, examples, seeds, tokenizer):
        raise AssertionError("These tests bring their own batch.")

    def summed_loss(self, model, batch, dropout):
        errors = model.hidden_states(batch["ids"], Mask(), dropout)[:, 0, 0] - batch["value"]
        total = (batch["loss_mask"] * errors**2).sum()
        return Loss(total, total)

    def trains(self, parameter):
        return parameter.startswith("blocks.")


def plain_loss(parameters):
    decoder = assemble(MODEL, parameters)
    found = decoder.final_hidden(decoder.transform(BATCH["ids"], Mask()))[::8, 0]
    return jnp.average((found - BATCH["value"]) ** 2, weights=BATCH["loss_mask"])


@pytest.mark.parametrize(
    "settings",
    [
        {"parallel.shard_optimizer": True, "train.microbatches": 2},
        pytest.param({"parallel.mode": "mesh", "train.scan": True}, marks=pytest.mark.slow),
    ],
    ids=["pmap", "mesh"],
)
def test_its_gradient_is_the_plain_one_and_frozen_weights_stay_as_they_are(monkeypatch, settings):
    monkeypatch.setitem(OBJECTIVES._parts, "causal", Regression)
    config = Config(model=MODEL).changed(
        {"train.batch_size": 3, "optimizer.clip_norm": 0} | settings
    )
    parallel = make_parallel(config, devices=2)
    state, metrics, _ = parallel_step(parallel)(
        parallel.start(PARAMETERS), parallel.split(BATCH), 1
    )
    saved = parallel.fetch(state)

    loss, gradients = jax.jit(jax.value_and_grad(plain_loss))(PARAMETERS)
    trained = {name: g for name, g in gradients.items() if name.startswith("blocks.")}
    assert float(metrics.loss) == pytest.approx(float(loss), rel=1e-5)
    assert float(metrics.gradient_norm) == pytest.approx(float(optax.tree.norm(trained)), rel=1e-4)
    assert set(saved["optimizer"]) == {
        "count",
        *(f"{m}.{n}" for m in ("mu", "nu") for n in trained),
    }
    for name, gradient in trained.items():
        np.testing.assert_allclose(10 * saved["optimizer"][f"mu.{name}"], gradient, atol=1e-5)
    for name in PARAMETERS.keys() - trained.keys():
        np.testing.assert_array_equal(saved["parameters"][name], PARAMETERS[name])
    again = parallel.fetch(parallel.start(saved["parameters"], saved["optimizer"]))
    np.testing.assert_equal(again, saved)


def test_a_scan_refuses_to_freeze_only_some_layers(monkeypatch):
    monkeypatch.setitem(OBJECTIVES._parts, "causal", Regression)
    monkeypatch.setattr(Regression, "trains", lambda _, name: not name.startswith("blocks.0."))
    frozen = make_parallel(Config(model=GPT2)).abstract_state.frozen
    assert set(frozen) == {name for name in PARAMETERS if name.startswith("blocks.0.")}
    with pytest.raises(UserError, match=r"train\.scan=false"):
        make_parallel(Config(model=GPT2), scan=True)


WINDOW = np.triu(np.tri(8, dtype=bool), -2)[None]
ZEROS = np.zeros((3, 8), "i4")


@pytest.mark.parametrize(
    ("family", "mask", "message"),
    [
        ("causal", Mask(causal=True, dense=WINDOW), "a pattern of its own"),
        ("causal", Mask(dense=WINDOW), "a mask that is not causal"),
        ("causal", Mask(), "a mask that is not causal"),
        ("causal", Mask(True, ZEROS, key_segment_ids=ZEROS), "a pattern of its own"),
        ("masked", CAUSAL, "a causal mask"),
        ("masked", two_streams(ZEROS, ZEROS, ZEROS[:, :0])[2], "a pattern of its own"),
        ("permutation", Mask(dense=WINDOW), "a pattern of its own"),
    ],
)
def test_it_cannot_train_under_a_mask_that_inference_would_not_use(
    monkeypatch, family, mask, message
):
    def summed_loss(self, model, batch, dropout):
        return model.hidden_states(batch["ids"], mask, dropout)

    monkeypatch.setitem(OBJECTIVES._parts, "causal", Regression)
    monkeypatch.setattr(Regression, "summed_loss", summed_loss)
    config = Config(model=MODEL).changed({"train.batch_size": 3, "model.family": family})
    with pytest.raises(UserError, match=rf"{message}.*model\.mask"):
        lower_step(config, make_parallel(config).layout)
