"""The encoder-decoder, in the model and through the engine, against its formulas."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import lm
from lm.errors import UserError
from lm.inference import programs
from lm.inference.requests import GenerationRequest, Sampling, ScoreRequest
from lm.model.masks import Mask
from lm.model.parameters import assemble, count_parameters, parameter_shapes
from tests import reference
from tests.helpers import (
    GPT2,
    MODERN,
    TRANSLATOR,
    as_model,
    in_order,
    make_engine,
    random_parameters,
)

END = 256
VARIANTS = {
    "2017": (TRANSLATOR, {}),
    "modern": (MODERN, {}),
    "dot": (GPT2, {"similarity": "dot", "head_bias": True, "start_id": 7}),
    "general": (MODERN, {"similarity": "general", "norm_position": "post", "layers": 1}),
    "additive": (GPT2, {"similarity": "additive", "layers": 1}),
    "gaussian": (GPT2, {"similarity": "gaussian", "positions": "sinusoidal_concat", "layers": 1}),
}
MODELS = {
    name: base.model_copy(update={"encoder_layers": base.encoder_layers or 1} | changes)
    for name, (base, changes) in VARIANTS.items()
}
variants = pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
RANDOM = np.random.default_rng(0)
SOURCE, TARGET = (RANDOM.integers(256, size=(2, length)) for length in (9, 12))
PARAMETERS = random_parameters(TRANSLATOR)
# Random weights that are tied, or have biases, would only repeat a token, whatever the source.
UNTIED = TRANSLATOR.model_copy(update={"tied_head": False, "bias": False, "encoder_layers": 1})


@jax.jit
def forward(model, source, target, source_ids=None):
    mask = Mask(causal=True, segment_ids=None if source_ids is None else np.ones(target.shape, int))
    return model(target, mask, source=model.encode(source, source_ids))


def sources(count, longest=20):
    draw = np.random.default_rng(count)
    return [
        tuple(draw.integers(256, size=draw.integers(1, longest)).tolist()) for _ in range(count)
    ]


@variants
def test_it_follows_its_formula_and_no_target_token_sees_a_later_one(config):
    parameters, changed = random_parameters(config), TARGET.copy()
    model, changed[:, 7] = assemble(config, parameters), changed[:, 7] + 1
    before, after = (np.asarray(forward(model, SOURCE, ids)) for ids in (TARGET, changed))
    expected = [
        reference.logits(config, parameters, t, source=s)
        for s, t in zip(SOURCE, TARGET, strict=True)
    ]
    np.testing.assert_allclose(before, expected, atol=3e-4)
    assert np.array_equal(before[:, :7], after[:, :7])
    assert not np.allclose(before[:, 8:], after[:, 8:])
    assert count_parameters(config) == sum(map(np.prod, parameter_shapes(config).values()))


def test_padding_changes_nothing_and_the_first_target_token_sees_the_last_of_the_source():
    model, padded = assemble(TRANSLATOR, PARAMETERS), np.hstack([SOURCE, TARGET])
    is_real = np.tile(np.arange(21) < 9, (2, 1)).astype(int)
    alone = forward(model, SOURCE, TARGET)
    np.testing.assert_allclose(forward(model, padded, TARGET, is_real), alone, atol=1e-5)
    padded[:, 8] += 1
    assert not np.allclose(forward(model, padded, TARGET, is_real)[:, 0], alone[:, 0], atol=1e-4)


def test_a_decoder_is_not_run_without_its_source():
    with pytest.raises(ValueError, match="needs a source"):
        assemble(TRANSLATOR, PARAMETERS)(TARGET)


@variants
def test_the_engine_decodes_and_scores_by_the_formula(config):
    parameters, prompts = random_parameters(config), sources(3)
    engine, start = make_engine(config, parameters), config.start_id or END
    made = in_order(engine.generate([GenerationRequest(prompt, 6) for prompt in prompts]))
    target = tuple(TARGET[0].tolist())
    scores = in_order(engine.score([ScoreRequest(p + target, len(target)) for p in prompts]))
    for prompt, answer, score in zip(prompts, made, scores, strict=True):
        assert answer.tokens == reference.translation(config, parameters, prompt, 6)
        drawn = answer.tokens + [END] * (answer.finish_reason == "end_of_text")
        for ids, found in ((drawn, answer.logprob), (target, score.logprob)):
            expected = reference.logprobs(config, parameters, [start, *ids], [*prompt, END])
            assert found == pytest.approx(expected.sum(), abs=2e-3)


@pytest.mark.parametrize(("batch_size", "devices"), [(1, 1), (5, 1), (None, 2)])
@pytest.mark.slow
def test_many_sources_are_each_translated_as_if_alone(batch_size, devices):
    parameters, prompts = random_parameters(UNTIED), sources(20, longest=64)
    prompts += [prompts[0], (*prompts[0][:-1], 5), tuple(range(63))]  # These share no keys.
    engine = make_engine(UNTIED, parameters, devices=devices)
    requests = [GenerationRequest(prompt, 3 + n % 9) for n, prompt in enumerate(prompts)]
    made = [answer.tokens for answer in in_order(engine.generate(requests, batch_size))]
    expected = [reference.translation(UNTIED, parameters, r.prompt, r.max_tokens) for r in requests]
    assert made == expected and len({tuple(tokens[:3]) for tokens in made}) > 10


def test_a_search_as_wide_as_the_likely_tokens_finds_the_best_two():
    parameters, [prompt] = random_parameters(UNTIED), sources(1)
    request = GenerationRequest(prompt, 2, beams=24)
    [(_, answer)] = make_engine(UNTIED, parameters).generate([request])

    def after(*ids):
        return log_softmax(
            reference.logits(UNTIED, parameters, [END, *ids], source=[*prompt, END])[-1]
        )

    first = after()
    totals = {int(n): first[n] + after(n) for n in np.argsort(-first)[:24]}
    best = max(totals, key=lambda n: totals[n].max())
    assert answer.tokens == [best, totals[best].argmax()]


def test_a_source_is_encoded_once_for_all_steps_and_beams(monkeypatch):
    encoded, encode = [], programs.encode

    def counting(weights, caches, inputs):
        encoded.append(int(np.sum(np.asarray(inputs.slots) < caches[0].keys.shape[0] * 128)))
        return encode(weights, caches, inputs)

    monkeypatch.setattr(programs, "encode", counting)
    prompts = sources(6)
    list(make_engine(UNTIED).generate([GenerationRequest(p, 10, beams=4) for p in prompts]))
    assert sum(encoded) == sum(len(prompt) + 1 for prompt in prompts)


def test_a_stream_is_the_same_text_and_a_target_ends_with_the_context():
    engine = make_engine(UNTIED)
    request = GenerationRequest(tuple(range(60)), 500, Sampling(0.3), seed=(1,))
    [(_, answer)] = engine.generate([request])
    assert "".join(engine.stream(request)) == answer.text
    assert (len(answer.tokens), answer.finish_reason) == (64, "length")


def test_what_is_beyond_the_context_is_refused():
    engine = make_engine(TRANSLATOR)
    with pytest.raises(UserError, match="64 tokens, and the encoder reads at most 63"):
        list(engine.generate([GenerationRequest((65,) * 64, 5)]))
    with pytest.raises(UserError, match="target has 65 tokens"):
        list(engine.score([ScoreRequest((65,) * 66, 65)]))


def test_the_three_kinds_of_maps_and_the_alignment_of_words():
    source, target, heads = [*"l'été  là".encode()], [*b"so hot."], []
    maps = lm.attention(as_model("m", make_engine(TRANSLATOR)), "l'été  là", target="so hot.")
    reference.logits(TRANSLATOR, PARAMETERS, [END, *target], heads, [*source, END])
    np.testing.assert_allclose(np.concatenate(maps.encoder_weights), heads[:12], atol=1e-5)
    for layer, first in enumerate((12, 20)):
        np.testing.assert_allclose(maps.weights[layer], heads[first : first + 4], atol=1e-5)
        np.testing.assert_allclose(
            maps.cross_weights[layer], heads[first + 4 : first + 8], atol=1e-5
        )
    assert maps.source_words == ["l", "'", "été", "là", "⟨end⟩"]
    assert maps.target_words == ["so", "hot", ".", "⟨end⟩"]
    # Rows 2 to 5 choose " hot", and columns 2 to 6 hold the bytes of "été".
    assert maps.alignment[1, 3, 1, 2] == pytest.approx(heads[-1][2:6, 2:7].sum() / 4, abs=1e-5)
    np.testing.assert_allclose(maps.alignment.sum(axis=-1), 1, atol=1e-5)
