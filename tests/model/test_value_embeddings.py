"""The part that --fastest adds. `test_variants.py` checks its formula, and the cache."""

import jax
import numpy as np
import pytest

import lm
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.model.folding import fold_norms
from lm.tokenizer.bpe import byte_tokenizer
from tests import reference
from tests.helpers import (
    MODERN,
    QUICK,
    causal_batch,
    make_parallel,
    parallel_step,
    prose,
    random_parameters,
    random_run,
    saved,
    train_classifier,
    write,
)

MODEL = MODERN.model_copy(update={"value_embeddings": True})
PARAMETERS = random_parameters(MODEL)
IDS = np.random.default_rng(0).integers(257, size=(2, 65)).astype(np.int32)


def reference_loss(parameters):
    return -np.mean([reference.logprobs(MODEL, parameters, row) for row in IDS])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        (1, {"train.scan": True, "train.remat": True, "train.microbatches": 2}),
        (4, {"parallel.mode": "mesh", "parallel.tensor": 2}),
    ],
)
def test_its_gradient_is_the_slope_of_the_reference_loss(devices, settings):
    plain = {"train.batch_size": 2, "optimizer.clip_norm": 0}
    parallel = make_parallel(Config(model=MODEL).changed(plain | settings), devices)
    batch = parallel.split(causal_batch(IDS, np.ones((2, 64), bool)))
    state, metrics, _ = parallel_step(parallel)(parallel.start(PARAMETERS), batch, 1)
    assert float(jax.device_get(metrics.loss)) == pytest.approx(reference_loss(PARAMETERS), 1e-5)

    averages, direction = parallel.fetch(state)["optimizer"], random_parameters(MODEL, seed=1)
    for name in ("values.embedding", "blocks.1.attention.value_gain"):
        ahead, behind = (
            reference_loss(
                PARAMETERS | {name: PARAMETERS[name] + h * direction[name].astype(float)}
            )
            for h in (1e-6, -1e-6)
        )
        gradient = 10 * averages[f"mu.{name}"]  # Adam's first average is a tenth of it.
        slope = (gradient * direction[name]).sum()
        assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-3)


def test_its_norms_are_still_folded_for_an_accelerator():
    assert np.all(fold_norms(MODEL, PARAMETERS)["blocks.0.attention_norm.scale"] == 1)


@pytest.mark.parametrize("changes", [{"family": "masked"}, {"encoder_layers": 1}])
def test_it_is_refused_where_a_token_could_be_hidden_or_another_text_attended(changes):
    with pytest.raises(ValueError, match="causal model with no encoder"):
        ModelConfig(value_embeddings=True, **changes)


@pytest.mark.parametrize("destination", ["folder", "model.gguf"])
def test_an_export_is_refused(destination):
    random_run("run", MODEL, byte_tokenizer())
    with pytest.raises(lm.UserError, match=r"model\.value_embeddings.*without --fastest"):
        lm.export("run", destination)


@pytest.mark.slow
def test_a_fastest_run_resumes_and_serves_everywhere_in_lm():
    write("corpus.txt", prose(2000))
    options = {"data": "corpus.txt", "overrides": QUICK, "fastest": True, "devices": 1}
    whole = lm.train(out="whole", **options)
    lm.train(out="broken", stop_at=3, **options)
    lm.train(out="broken", **options)
    weights = saved("whole")[1]["parameters"]
    assert "values.embedding" in weights
    np.testing.assert_equal(saved("broken")[1]["parameters"], weights)

    exact, rounded = (
        lm.load(whole.path, precision=precision).generate("the cat", max_tokens=3, temperature=0)
        for precision in ("float32", "int8")
    )
    assert exact and rounded == exact
    np.testing.assert_allclose(lm.attention(whole.path, "the cat").weights.sum(axis=-1), 1, 1e-5)
    classifier = train_classifier(whole.path, "classifier", lora__rank=2)
    [found] = lm.classify(classifier.path, ["a yum b"])
    assert sum(found["probabilities"].values()) == pytest.approx(1)
