"""examples/sliding_window.py, against the formula, in every way that a model is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import lm
from lm import registry
from lm.config.schema import Config
from lm.errors import UserError
from lm.inference.requests import GenerationRequest, ScoreRequest
from lm.model.kernels import choose_kernel
from lm.model.parameters import assemble
from lm.model.stack import StackRunner
from lm.objectives import objective_of
from lm.tokenizer.bpe import byte_tokenizer
from tests import reference
from tests.helpers import (
    BERT,
    GPT2,
    MODERN,
    ROOT,
    TRANSLATOR,
    in_order,
    make_engine,
    random_parameters,
    random_run,
)
from tests.model.layer_plugins import check_life_of_a_run, logits_in_training
from tests.test_plugins import forget  # noqa: F401  Each test starts with no plug-in.
from tests.training.test_accelerators import H100, TPU

pytestmark = pytest.mark.slow

PLUGIN = str(ROOT / "examples/sliding_window.py")
WINDOW = {"model.mask": "window", "model.window.size": 3}
MODEL = Config(model=MODERN).changed(WINDOW | {"model.context": 256}).model
IDS = np.random.default_rng(0).integers(256, size=(2, 20))


@pytest.fixture(autouse=True)
def loaded(forget):  # noqa: F811
    registry.load_plugin(PLUGIN)


def sees(query, key):
    return query - 2 <= key <= query + 2


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_training_follows_the_formula(precision, error):
    parameters = random_parameters(MODEL)
    expected = np.array([reference.logits(MODEL, parameters, row, sees=sees) for row in IDS])
    found = logits_in_training(MODEL, parameters, IDS, precision)
    assert np.abs(found - expected).mean() < error * np.abs(expected).mean()
    unmasked = reference.logits(MODEL, parameters, IDS[0])
    assert np.abs(unmasked - expected[0]).mean() > 0.3 * np.abs(expected).mean()


def test_it_holds_for_only_some_outputs():
    decoder, places = assemble(MODEL, random_parameters(MODEL)), np.array([[19, 4], [0, 11]])
    run = StackRunner(output_positions=places)
    found = jax.jit(lambda model: model.unembed(model.transform(IDS, run=run)))(decoder)
    expected = reference.logits(MODEL, random_parameters(MODEL), IDS[0], sees=sees)[places[0]]
    np.testing.assert_allclose(found[:2], expected, atol=2e-4)


def test_decoding_beam_search_and_scoring_follow_the_formula():
    engine, parameters = make_engine(MODEL), random_parameters(MODEL)
    long = tuple(np.random.default_rng(1).integers(256, size=126).tolist())  # It crosses a page.
    short = tuple(IDS[0].tolist())
    for requests in (
        [GenerationRequest(long, 6)],
        [GenerationRequest((*long, n), 4) for n in range(2)],  # They share their prefix's slots.
        [GenerationRequest(short, 5, beams=3)],
    ):
        for request, answer in zip(requests, in_order(engine.generate(requests)), strict=True):
            whole = [*request.prompt, *answer.tokens]
            expected = reference.logprobs(MODEL, parameters, whole, sees=sees)
            assert len(answer.tokens) == request.max_tokens
            np.testing.assert_allclose(answer.logprobs, expected[-request.max_tokens :], atol=2e-4)
    [score] = in_order(engine.score([ScoreRequest(short, 15)]))
    expected = reference.logprobs(MODEL, parameters, short, sees=sees)[-15:].sum()
    assert score.logprob == pytest.approx(expected, abs=1e-3)


def test_it_holds_on_both_sides_of_an_encoder_decoder_and_not_between_them():
    model = Config(model=TRANSLATOR).changed(WINDOW).model
    source, target = IDS[0, :9].tolist(), IDS[1, :8].tolist()
    [score] = in_order(make_engine(model).score([ScoreRequest((*source, *target), 8)]))
    logits = reference.logits(
        model, random_parameters(model), [256, *target[:-1]], source=[*source, 256], sees=sees
    )
    expected = log_softmax(logits, axis=1)[range(8), target].sum()
    assert score.logprob == pytest.approx(expected, abs=1e-3)


def test_attention_maps_show_the_window():
    parameters, expected = random_run("run", MODEL, byte_tokenizer()), []
    maps = lm.attention("run", "the cat sat")
    reference.logits(MODEL, parameters, maps.ids, maps=expected, sees=sees)
    np.testing.assert_allclose(maps.weights.reshape(np.shape(expected)), expected, atol=1e-4)


def test_filling_and_classifying_reach_no_further_than_a_window_a_block():
    """Two blocks reach four tokens, and the classifier reads the one before the text."""
    bert = Config(model=BERT).changed(WINDOW).model
    random_run("bert", bert, byte_tokenizer())
    random_run("classifier", bert.model_copy(update={"labels": ("no", "yes")}), byte_tokenizer())

    def filled(text):
        [blank] = lm.fill("bert", f"[MASK]{text}")
        return blank["candidates"][0]["probability"]

    def classified(text):
        return lm.classify("classifier", [text])[0]["probabilities"]["yes"]

    for answer in (filled, classified):
        assert answer("abcdefg") == answer("abcdXYZ") != answer("abcXefg")


@pytest.mark.parametrize(
    ("device", "kernel", "reason"),
    [
        (H100, "cudnn", "it gets model.mask as a matrix"),
        (TPU, "plain", "splash needs model.mask to be none"),
    ],
)
def test_a_fused_kernel_is_chosen_only_if_it_honours_the_window(device, kernel, reason):
    config = Config(model=GPT2).changed(WINDOW | {"model.head_size": 64, "model.context": 128})
    arguments = objective_of(config).geometry, device, jnp.dtype("bfloat16")
    name, why = choose_kernel(config, *arguments)
    assert name == kernel and reason in why
    with pytest.raises(UserError, match=r"train\.attention is splash, which needs"):
        choose_kernel(config.changed({"train.attention": "splash"}), *arguments)


def test_the_life_of_a_run(run_here, forget):  # noqa: F811
    check_life_of_a_run(PLUGIN, WINDOW, run_here, forget)
