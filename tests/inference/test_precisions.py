"""Weights that are held in bfloat16 or in int8, against the formulas in float64."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lm
from lm import registry
from lm.config.schema import Config
from lm.errors import UserError
from lm.inference.encoding import hidden_logprobs
from lm.inference.engine import Engine, fingerprints
from lm.inference.int8 import Int8Matrix
from lm.inference.requests import GenerationRequest, Sampling
from lm.model.parameters import assemble, count_parameters
from lm.runtime import machine
from lm.tokenizer.bpe import byte_tokenizer
from tests import reference
from tests.helpers import (
    BERT,
    GPT2,
    MODERN,
    ROOT,
    TRANSLATOR,
    XLNET,
    in_order,
    random_parameters,
    random_run,
    write,
)
from tests.test_plugins import forget  # noqa: F401  Each test starts with no plug-in.

TEXT = tuple(np.random.default_rng(0).integers(256, size=40).tolist())
times = jax.jit(Int8Matrix.times)


def engine_in(precision, config, parameters=None):
    """An accelerator has int8 weights with bfloat16 activations, which is `int8 and bfloat16`."""
    dtype = jnp.dtype("bfloat16" if "bfloat16" in precision else "float32")
    decoder = assemble(config, parameters or random_parameters(config), dtype)
    return Engine(decoder, byte_tokenizer(), jax.devices()[:1], int8="int8" in precision)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def error_of(found, expected):
    """The largest of any row, as a share of that row's size."""
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize(("tokens", "inputs", "digits"), [(1, 128, 1), (5, 33, 2), (40, 96, 1)])
def test_an_int8_product_is_near_the_exact_one(tokens, inputs, digits):
    weights, x = normal(70, inputs), normal(tokens, inputs)
    weights[:, 3] /= 300  # As in GPT-2, an input that is always large has small weights.
    x[:, 3] *= 300
    weights[5], weights[:, 6] = 0, 0
    matrix = Int8Matrix.of(weights, digits)
    assert matrix.integers.dtype == np.int8
    assert error_of(times(matrix, x), x.astype(float) @ weights.T) < 0.015
    assert error_of(jax.jit(Int8Matrix.rows)(matrix, np.arange(5)), weights[:5]) < 0.01


def test_two_digits_keep_the_small_activations_beside_a_huge_one():
    weights, x = normal(70, 256), normal(2, 256)
    x[:, 0], x[1, 1:] = 3000, 0
    exact = (x[:1] - x[1:]) @ weights.T

    def error(digits):
        with_them, without = times(Int8Matrix.of(weights, digits), x)
        return error_of((with_them - without)[None], exact)

    assert error(digits=2) < 0.02 and error(digits=1) > 0.3


@pytest.mark.parametrize("rows", [2, 40])
def test_the_largest_integers_are_summed_exactly(rows):
    """Without VNNI, a CPU's quickest instruction would saturate on them."""
    size = 4095  # An odd size is not turned.
    signs, x = np.sign(normal(8, size)), np.sign(normal(rows, size))
    signs[0], signs[1], x[0] = 1, -1, 1
    np.testing.assert_allclose(times(Int8Matrix.of(signs), x), x @ signs.T, rtol=1e-5)


@pytest.mark.parametrize("digits", [1, 2])
def test_a_rows_product_does_not_depend_on_its_neighbours(digits):
    matrix, x = Int8Matrix.of(normal(70, 128), digits), normal(4, 128)
    among_others = x * np.float32([[1], [1e6], [0], [np.nan]])
    found = times(matrix, among_others)
    np.testing.assert_array_equal(found[0], times(matrix, x)[0])
    assert not found[2].any() and np.isnan(found[3]).all()


def check_samples(engine, parameters, **formula):
    """Each token's log-probability is near the formula's, in a batch and in a search."""
    requests = [GenerationRequest(TEXT[:size], 6) for size in (5, 9)]
    requests.append(GenerationRequest(TEXT[:7], 6, beams=2))
    errors = []
    for request, answer in zip(requests, in_order(engine.generate(requests)), strict=True):
        before = request.prompt
        if engine.config.encoder_layers:
            before, formula["source"] = [256], [*request.prompt, 256]
        whole = [*before, *answer.tokens]
        expected = reference.logprobs(engine.config, parameters, whole, **formula)
        errors += list(np.abs(answer.logprobs - expected[len(before) - 1 :]))
    assert len(errors) == 18 and 1e-4 < np.mean(errors) < 0.06


@pytest.mark.slow
@pytest.mark.both_jaxes
@pytest.mark.parametrize(
    ("precision", "config"),
    [
        ("int8", GPT2),
        ("int8", MODERN),
        ("int8", TRANSLATOR),
        ("int8 and bfloat16", MODERN),
        ("bfloat16", TRANSLATOR),
    ],
)
def test_samples_follow_the_formulas(precision, config):
    check_samples(engine_in(precision, config), random_parameters(config))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_the_narrowest_filters_keep_the_likeliest_token(precision):
    """They would not, if the compiler worked out the logits twice and rounded them differently."""
    samplings = [Sampling(0), Sampling(1, top_k=1), Sampling(1, top_p=0), Sampling(1, min_p=1)]
    requests = [GenerationRequest(TEXT[:5], 24, sampling) for sampling in samplings]
    greedy, *others = in_order(engine_in(precision, GPT2).generate(requests))
    assert [answer.tokens for answer in others] == [greedy.tokens] * 3


@pytest.mark.slow
def test_a_plug_ins_own_matrices_stay_in_floats_with_a_warning(capsys):
    from tests.model.test_mixture_of_experts import experts

    registry.load_plugin(str(ROOT / "examples/mixture_of_experts.py"))
    settings = {"model.feed_forward": "moe", "model.moe.experts": 4}
    config = Config(model=MODERN).changed(settings).model
    engine = engine_in("int8", config)
    assert "59% of the weights stay in float32" in capsys.readouterr().err
    check_samples(engine, random_parameters(config), own_layer=experts)
    layer = engine_in("bfloat16", config).decoder.blocks[0].feed_forward
    assert (layer.up.kernel.dtype, layer.router.dtype) == ("bfloat16", "float32")


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_plug_in_may_read_a_linear_layers_kernel_or_give_it_more_axes(precision):
    layer, x = engine_in(precision, GPT2).decoder.blocks[0].feed_forward.up, normal(2, 3, 32)
    kernel, bias = (
        random_parameters(GPT2)[f"blocks.0.feed_forward.up.{n}"] for n in ("kernel", "bias")
    )
    found = jax.jit(lambda layer: (layer.kernel[...], layer(x)))(layer)
    np.testing.assert_allclose(found[0], kernel, atol=0.01)
    np.testing.assert_allclose(found[1], x @ kernel + bias, atol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("config", [BERT, XLNET])
def test_blanks_are_filled_from_bfloat16_weights(config):
    def logprobs(precision):
        return hidden_logprobs(engine_in(precision, config), TEXT[:9], np.eye(9, dtype=bool)[2:4])

    assert 1e-4 < np.abs(logprobs("bfloat16") - logprobs("float32")).mean() < 0.05


@pytest.mark.parametrize("form", ["as stored", "bfloat16", "int8"])
def test_what_all_logits_share_is_kept_and_blurs_none_of_them(form):
    config = MODERN.model_copy(update={"tied_head": True})
    parameters = random_parameters(config)
    parameters["final_norm.scale"][:] = 1
    parameters["tokens.embedding"] -= 40 * np.sign(x := normal(1, 32))
    if form == "as stored":
        decoder = assemble(config, parameters, jnp.dtype("bfloat16"))
    else:
        decoder = engine_in(form, config, parameters).decoder
    [found] = np.asarray(jax.jit(lambda decoder: decoder.unembed(x))(decoder))
    [exact] = x / np.sqrt(np.square(x).mean()) @ parameters["tokens.embedding"].astype(float).T
    assert found.mean() == pytest.approx(exact.mean(), rel=0.01) and exact.mean() < -900
    np.testing.assert_allclose(found - found.mean(), exact - exact.mean(), atol=0.06)


@pytest.mark.parametrize(("precision", "each"), [("bfloat16", 2), ("int8", 1)])
def test_a_device_holds_only_the_narrow_weights(precision, each):
    config = MODERN.model_copy(update={"width": 256, "hidden": 512})
    earlier = jax.live_arrays()
    engine = engine_in(precision, config)
    held = sum(array.nbytes for array in jax.live_arrays()) - sum(a.nbytes for a in earlier)
    assert held == pytest.approx(each * count_parameters(engine.config), rel=0.06)


def test_bfloat16_keeps_the_fingerprint_of_the_exact_weights_and_int8_has_none():
    expected = fingerprints(MODERN, random_parameters(MODERN), byte_tokenizer())
    assert engine_in("bfloat16", MODERN).fingerprint == expected["bfloat16"]
    with pytest.raises(UserError, match="only for sampling"):
        _ = engine_in("int8", MODERN).fingerprint


def test_nothing_is_measured_in_int8(run_here):
    random_run("run", MODERN, byte_tokenizer())
    model = lm.load("run", precision="int8")
    for measure in (
        lambda: model.score([("a", " b")]),
        lambda: lm.attention(model, "a b"),
        lambda: lm.evaluate([model], ["lambada"], demo=True),
    ):
        with pytest.raises(UserError, match="loaded in int8, which is only for sampling"):
            measure()
    with pytest.raises(UserError, match=r"To measure a model, .* not int8"):
        lm.evaluate(["run"], ["lambada"], demo=True, precision="int8")
    with pytest.raises(UserError, match="bfloat16 or int8, not int4"):
        lm.load("run", precision="int4")
    for command in (["score", "run", "--precision", "int8"], ["train", "train.precision=int8"]):
        status, _, said = run_here(*command)
        assert status == 2 and "bfloat16" in said


@pytest.mark.slow
def test_the_command_samples_in_int8_only_when_asked(run_here):
    parameters = random_run("run", MODERN, byte_tokenizer())

    def error(*options):
        status, out, _ = run_here("sample", "run", "abc", "--logprobs", "--max-tokens", 8, *options)
        sample = json.loads(out)
        expected = reference.logprobs(MODERN, parameters, [*b"abc", *sample["tokens"]])
        return status or np.abs(sample["logprobs"] - expected[2:]).mean()

    assert error("--seed", 0) < 1e-4 < error("--seed", 0, "--precision", "int8") < 0.15


@pytest.mark.parametrize(
    ("version", "flags", "warns"),
    [
        ((0, 12, 1), "sse2 avx2 avx_vnni", False),
        ((0, 10, 2), "sse2 avx2 avx_vnni", True),
        ((0, 12, 1), "sse2 avx2", True),
        ((0, 12, 1), "fp asimd asimddp", False),
    ],
)
def test_slow_int8_kernels_are_warned_of(monkeypatch, capsys, version, flags, warns):
    write("cpuinfo", f"flags : {flags}")
    monkeypatch.setattr(machine, "_CPU_INFO", Path("cpuinfo"))
    monkeypatch.setattr(jax, "__version_info__", version)
    engine_in("int8", MODERN)
    assert ("no faster than float32" in capsys.readouterr().err) == warns
