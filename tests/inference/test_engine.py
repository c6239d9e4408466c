from dataclasses import replace

import jax
import numpy as np
import pytest

from lm.errors import UserError
from lm.inference import replica
from lm.inference.requests import GenerationRequest, Sampling, ScoreRequest, score_request
from lm.model.cache import KVCache
from tests import reference
from tests.helpers import GPT2, LAYOUTS, MODERN, in_order, make_engine, random_parameters

layouts = pytest.mark.parametrize("config", LAYOUTS.values(), ids=LAYOUTS)


def ids(length, seed=0):
    return tuple(np.random.default_rng([seed, length]).integers(256, size=length).tolist())


def tokens_of(engine, requests, **options):
    return [answer.tokens for answer in in_order(engine.generate(requests, **options))]


@pytest.fixture
def shapes(monkeypatch):
    """The (batch, time, slots) of every run through a block."""
    seen, block = [], replica._block

    def spy(module, x, positions, mask, cache):
        seen.append(mask.shape)
        return block(module, x, positions, mask, cache)

    monkeypatch.setattr(replica, "_block", spy)
    return seen


@layouts
def test_cached_decoding_equals_uncached_alone_together_and_reordered(config):
    engine, parameters = make_engine(config), random_parameters(config)
    requests = [GenerationRequest(ids(length), 12) for length in (1, 5, 13)]
    expected = [reference.greedy(config, parameters, r.prompt, 12) for r in requests]
    assert tokens_of(engine, requests) == expected
    assert tokens_of(engine, requests, batch_size=1) == expected
    assert tokens_of(engine, requests[::-1]) == expected[::-1]


@layouts
def test_shared_prefixes_and_early_finishers_change_nothing(config):
    config = config.model_copy(update={"context": 200})
    engine, parameters = make_engine(config), random_parameters(config)
    prompts = [ids(100, story) + ids(extra) for story in (1, 2) for extra in (0, 0, 3, 9, 20)]
    budgets = [1, 70, 2, 5, 40, 3, 3, 1, 9, 4]  # The cache must grow, shed lanes and shed a row.
    requests = [GenerationRequest(p, n) for p, n in zip(prompts, budgets, strict=True)]
    answers = in_order(engine.generate(requests))
    for request, answer in zip(requests, answers, strict=True):
        made = reference.greedy(config, parameters, request.prompt, request.max_tokens)
        assert answer.tokens == made
        drawn = made + [256] * (answer.finish_reason == "end_of_text")
        expected = reference.logprobs(config, parameters, [*request.prompt, *drawn])[-len(drawn) :]
        assert answer.logprob == pytest.approx(expected.sum(), abs=1e-3)


def test_a_shared_prefix_is_computed_once_and_finished_lanes_cost_nothing(shapes):
    engine = make_engine(MODERN.model_copy(update={"context": 200, "layers": 1}))
    requests = [GenerationRequest((*ids(100), n), 2 if n else 10) for n in range(16)]
    assert len(tokens_of(engine, requests)[0]) == 10
    assert [shape[:2] for shape in shapes] == [(1, 128), (1, 16)] + [(1, 1)] * 8

    shapes.clear()
    in_order(engine.score([ScoreRequest((*ids(100), n, n), 2) for n in range(16)]))
    assert shapes == [(1, 128, 128)]


@layouts
def test_a_full_context_keeps_its_last_half(config):
    config = config.model_copy(update={"context": 16})
    engine, parameters = make_engine(config), random_parameters(config)
    requests = [GenerationRequest(ids(length), 40) for length in (15, 16, 17, 100)]
    expected = [reference.greedy(config, parameters, r.prompt, 40) for r in requests]
    assert max(map(len, expected)) == 40
    assert tokens_of(engine, requests) == expected
    assert "".join(engine.stream(requests[0])) == engine.tokenizer.decode(expected[0])


def test_the_cache_is_donated(monkeypatch):
    given, decode = [], replica.Replica.decode

    def spy(self, tokens, positions, mask, caches):
        given.extend(caches)
        return decode(self, tokens, positions, mask, caches)

    monkeypatch.setattr(replica.Replica, "decode", spy)
    tokens_of(make_engine(), [GenerationRequest(ids(5), 3)])
    assert given and all(cache.keys.is_deleted() and cache.values.is_deleted() for cache in given)


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_step_makes_no_copy_of_the_cache(lanes):
    block, keys = make_engine(GPT2).decoder.blocks[0], np.zeros((1, 4, 4096, 8), "f4")
    x, positions = np.zeros((lanes, 32), "f4"), np.zeros((1, lanes), "i4")
    step = replica._block.lower(
        block, x, positions, np.ones((1, lanes, 4096), bool), KVCache(keys, keys, 3)
    )
    assert "[1,4,4096,8]{3,2,1,0} copy(" not in (text := step.compile().as_text())
    assert "[1,4,4096,8]{3,2,1,0}" in text


def test_a_short_text_pays_nothing_for_a_long_context(shapes):
    engine = make_engine(MODERN.model_copy(update={"context": 100_000}))
    tokens_of(engine, [GenerationRequest(ids(5), 3)])
    assert max(slots for _, _, slots in shapes) == 128


def test_a_padding_id_is_never_drawn_and_changes_no_probability():
    config = GPT2.model_copy(update={"tied_head": False})
    plain = random_parameters(config)
    plain["final_norm.scale"][0], plain["final_norm.bias"][0] = 0, 1
    padded = dict(plain)
    for name in ("tokens.embedding", "head.embedding"):
        padded[name] = np.pad(plain[name], [(0, 7), (0, 0)])
    padded["head.embedding"][-1, 0] = 100
    engines = (
        make_engine(config, plain),
        make_engine(config.model_copy(update={"vocab_size": 264}), padded),
    )
    for sampling in (Sampling(0), Sampling(1)):
        [a], [b] = (in_order(e.generate([GenerationRequest(ids(5), 8, sampling)])) for e in engines)
        assert a.tokens == b.tokens and a.logprob == pytest.approx(b.logprob, abs=1e-4)


def test_a_seed_gives_the_same_sample_in_any_batch():
    engine, request = make_engine(), GenerationRequest(ids(5), 12, Sampling(1.0), seed=(7,))
    others = [replace(request, seed=(8,)), GenerationRequest(ids(13), 12, Sampling(1.0))]
    together = tokens_of(engine, [*others, request])
    assert together[2] == tokens_of(engine, [request])[0] != together[0]


def test_a_stop_string_ends_only_its_own_row():
    engine, request = make_engine(), GenerationRequest(ids(5), 12)
    [full] = in_order(engine.generate([request]))
    stop = next(character for character in full.text[2:] if character.isascii())
    stopped, going = in_order(engine.generate([replace(request, stop=(stop,)), request]))
    assert (stopped.text, stopped.finish_reason) == (full.text.split(stop)[0], "stop")
    assert going.text == full.text


def test_shapes_are_bounded_and_a_second_pass_compiles_nothing(shapes, caplog):
    engine = make_engine(MODERN.model_copy(update={"layers": 3, "hidden": 40}))

    def sweep(temperatures):
        for length in range(1, 31):
            for temperature in temperatures:
                tokens_of(engine, [GenerationRequest(ids(length), 3, Sampling(temperature))])
        return sum("Compiling" in record.message for record in caplog.records)

    with jax.log_compiles():
        first = sweep([0, 0.5, 1])
        assert 0 < first <= 20 and len(set(shapes)) == 3
        assert sweep([0.7]) == first


def test_batches_spread_over_devices_with_the_same_answers(monkeypatch):
    requests = [GenerationRequest(ids(5, seed), 4) for seed in range(12)]
    expected, used, prefill = (
        tokens_of(make_engine(), requests, batch_size=1),
        set(),
        replica.Replica.prefill,
    )

    def spy(self, arrays):
        x, caches = prefill(self, arrays)
        used.update(x.devices())
        return x, caches

    monkeypatch.setattr(replica.Replica, "prefill", spy)
    assert tokens_of(make_engine(devices=2), requests, batch_size=1) == expected
    assert used == set(jax.devices()[:2])


@layouts
@pytest.mark.parametrize("batch_size", [1, 4, 16])
def test_scores_match_the_formulas_at_any_batch_size(config, batch_size):
    parameters = random_parameters(config)
    requests = [ScoreRequest(ids(20, n % 3) + ids(1 + n), 1 + n) for n in range(9)]
    best = reference.greedy(config, parameters, ids(9), 3)
    requests.append(ScoreRequest((*ids(9), *best), 3))
    scores = in_order(make_engine(config).score(requests, batch_size))
    for request, score in zip(requests, scores, strict=True):
        expected = reference.logprobs(config, parameters, request.tokens)[-request.scored :]
        assert score.logprob == pytest.approx(expected.sum(), abs=1e-3)
    assert [score.greedy for score in scores] == [False] * 9 + [True]


def test_a_prompt_that_is_attended_to_in_parts():
    config, tokens = MODERN.model_copy(update={"context": 700}), ids(601)
    [score] = in_order(make_engine(config).score([ScoreRequest(tokens, 600)]))
    expected = reference.logprobs(config, random_parameters(config), tokens)
    assert score.logprob == pytest.approx(expected.sum(), abs=1e-2)


def test_a_long_text_is_scored_in_windows():
    text, parameters = ids(150), random_parameters(MODERN)
    [score] = in_order(make_engine().score([ScoreRequest(text, 149)]))
    windows = [(text[:65], 64), (text[64:129], 64), (text[85:], 21)]
    expected = sum(reference.logprobs(MODERN, parameters, w)[-n:].sum() for w, n in windows)
    assert (score.logprob, score.token_count) == (pytest.approx(expected, abs=1e-2), 149)


def test_where_a_pair_is_split():
    from tests.tokenizer.test_tokenizers import BPE

    assert score_request(BPE, "the ", "cat") == score_request(BPE, "the", " cat")
    assert len(BPE.encode(" cat")) == 1 <= score_request(BPE, " ca", "t").scored
    assert score_request(BPE, "", "cat").tokens[0] == BPE.end_of_text


@pytest.mark.parametrize("bad", [-1, 257])
def test_ids_outside_the_vocabulary_are_refused(bad):
    with pytest.raises(UserError, match="0 to 256"):
        tokens_of(make_engine(), [GenerationRequest((1, bad), 1)])
