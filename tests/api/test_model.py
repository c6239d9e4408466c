import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

import lm
from lm.api.model import handle_of
from lm.errors import UserError
from lm.inference.requests import Sampling
from tests import reference
from tests.helpers import MODERN, ROOT, as_model, engine_of, make_engine, saved
from tests.tokenizer.test_tokenizers import BPE


@pytest.fixture(scope="module")
def model(trained_run):
    return lm.load(trained_run)


def test_generate_stream_and_sample_agree(model):
    options = {"max_tokens": 20, "temperature": 1, "seed": 3}
    first, second, *_ = model.sample(["the", "a"], num_samples=2, **options)
    assert model.generate("the", **options) == "".join(model.stream("the", **options)) == first.text
    assert (second.prompt, first.finish_reason, len(first.tokens)) == ("the", "length", 20)
    assert second.text != first.text


def test_an_empty_prompt_starts_a_document_alone_or_in_a_batch(model):
    alone = model.generate("", max_tokens=8, temperature=0)
    assert model.sample(["the cat", ""], max_tokens=8, temperature=0)[1].text == alone
    assert len(alone) == 8


def test_a_stop_string_in_the_prompt_stops_nothing(model):
    assert len(model.generate("END", max_tokens=8, temperature=0, stop="END")) == 8


def test_frequencies_match_the_filtered_distribution(model, trained_run):
    prompt, penalty, temperature, count = "the cat ", 1.3, 1.5, 2048
    config, parameters = engine_of(model).decoder.config, saved(trained_run)[1]["parameters"]
    logits = reference.logits(config, parameters, prompt.encode())[-1]
    for token in set(prompt.encode()):
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    ranked = np.argsort(-logits)[:12]
    expected = softmax(logits[ranked] / temperature)
    expected = expected[np.cumsum(expected) - expected < 0.9]
    expected = expected[expected >= 0.1 * expected[0]]
    assert 3 < len(expected) < 12

    filters = {"top_k": 12, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": penalty}
    samples = model.sample(
        prompt, num_samples=count, max_tokens=1, temperature=temperature, seed=0, **filters
    )
    counts = np.bincount([s.tokens[0] for s in samples], minlength=257)[ranked[: len(expected)]]
    assert counts.sum() == count
    assert chisquare(counts, count * expected / expected.sum()).pvalue > 0.01


def test_logprobs_are_the_models_own_whatever_the_filters(model, trained_run):
    [sample] = model.sample("the", max_tokens=6, temperature=2, top_k=3, seed=1)
    config, parameters = engine_of(model).decoder.config, saved(trained_run)[1]["parameters"]
    expected = reference.logprobs(config, parameters, [*b"the", *sample.tokens])[2:]
    np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "starts", "ends", "sampling"),
    [
        ({"task": "summarize"}, "who is\nit\nTL;DR:", "", Sampling(1, top_k=2)),
        ({"task": "summarize", "temperature": 0}, "who", "TL;DR:", Sampling(0, top_k=2)),
        ({"task": "answer"}, "Q: ", "\n\nQ: Who is it?\nA:", Sampling(0)),
        (
            {"task": "answer", "passage": "It is I."},
            "It is I.\n\nQ: who is it\nA:",
            "",
            Sampling(0),
        ),
        ({"task": "translate", "languages": ("en", "french")}, "", ".\nwho is it =", Sampling(0)),
        (
            {"task": "translate", "languages": ("English", "Welsh")},
            "English: who is it\nWelsh:",
            "",
            Sampling(0),
        ),
    ],
)
def test_a_task_uses_the_benchmarks_prompt(monkeypatch, options, starts, ends, sampling):
    engine, asked = make_engine(MODERN.model_copy(update={"context": 2048})), []
    monkeypatch.setattr(
        engine, "stream", lambda r, _: asked.append(r) or [" One. Two. Three", ". Four "]
    )
    [answer] = as_model("m", engine).stream("who is\nit", **options)
    prompt = bytes(asked[0].prompt).decode()
    assert prompt.startswith(starts) and prompt.endswith(ends) and asked[0].sampling == sampling
    assert answer == "One. Two. Three." + " Four" * (options["task"] != "summarize")


def test_a_long_text_keeps_its_cue_and_a_wrong_option_is_refused(model, capsys):
    model.generate("word " * 99, task="summarize", max_tokens=2)
    assert "end is cut" in capsys.readouterr().err
    with pytest.raises(UserError, match="text to translate does not fit"):
        model.generate("mot " * 99, task="translate", languages=("fr", "en"), max_tokens=2)
    with pytest.raises(TypeError, match="temprature"):
        model.generate("a", temprature=1)


def test_scores(model):
    split, joined, empty = model.score([("the ", "cat"), ("the", " cat"), ("the", "")])
    assert split == joined and joined.token_count == 4 and joined.logprob < 0 == empty.logprob
    with pytest.raises(lm.UserError, match="list of pairs"):
        model.score(("ab", "cd"))


def test_where_auto_means_bfloat16_scores_are_still_in_float32(model, trained_run, monkeypatch):
    def as_on_a_gpu(precision, _):
        return jnp.dtype("bfloat16" if precision == "auto" else precision)

    monkeypatch.setattr("lm.inference.handle.compute_dtype", as_on_a_gpu)
    auto, rough, pairs = (
        lm.load(trained_run),
        lm.load(trained_run, precision="bfloat16"),
        [("a", " cat sat")],
    )
    exact = pytest.approx(model.score(pairs)[0].logprob, abs=1e-4)
    assert engine_of(auto).decoder.dtype == "bfloat16"
    assert auto.score(pairs)[0].logprob == exact != rough.score(pairs)[0].logprob
    engine = handle_of(trained_run).start_engine("auto", engine_of(auto).devices)
    assert engine.decoder.dtype == "float32"


def test_notes_on_a_last_space_and_a_full_context(capsys):
    engine = make_engine(MODERN.model_copy(update={"vocab_size": BPE.vocab_size}), tokenizer=BPE)
    as_model("bpe", engine).stream("the", max_tokens=5)
    assert capsys.readouterr().err == ""
    as_model("bpe", engine).stream("the ", max_tokens=99)
    err = capsys.readouterr().err
    assert "changes tokenization" in err and "last 32 are kept" in err


def test_importing_lm_and_its_commands_loads_nothing_heavy():
    code = "import sys, lm.cli; print({'jax', 'numpy', 'pydantic', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_the_public_names_exist_and_are_documented():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert all(getattr(lm, name).__doc__ and f"lm.{name}" in page for name in lm.__all__)
