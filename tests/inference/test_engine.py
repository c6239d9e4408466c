import re
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import pytest

import lm
from lm.errors import UserError
from lm.inference import engine as engine_module
from lm.inference import programs
from lm.inference.capacity import Capacity
from lm.inference.pool import KeptCache, Pool
from lm.inference.replica import Replica
from lm.inference.requests import GenerationRequest, Sampling, ScoreRequest, score_request
from lm.inference.tables import SequencePart
from lm.model.kernels.paged import PageTable, SlotTable
from lm.model.parameters import assemble
from lm.tokenizer.base import Metadata
from lm.tokenizer.bpe import byte_tokenizer
from tests import reference
from tests.helpers import GPT2, LAYOUTS, MODERN, as_model, in_order, make_engine, random_parameters

layouts = pytest.mark.parametrize("config", LAYOUTS.values(), ids=LAYOUTS)


def ids(length, seed=0):
    return tuple(np.random.default_rng([seed, length]).integers(256, size=length).tolist())


def tokens_of(engine, requests, **options):
    return [answer.tokens for answer in in_order(engine.generate(requests, **options))]


class Launch(NamedTuple):
    program: str
    width: int
    tokens: int  # that are no padding
    slots: int
    table: type


@pytest.fixture
def launches(monkeypatch):
    seen, run = [], Replica.run

    def spy(self, program, caches, inputs, *more):
        slots = caches[0].keys.shape[0] * caches[0].keys.shape[2]
        real = int(np.sum(np.asarray(inputs.slots) < slots))
        seen.append(Launch(program.__name__, len(inputs.slots), real, slots, type(inputs.table)))
        return run(self, program, caches, inputs, *more)

    monkeypatch.setattr(Replica, "run", spy)
    return seen


def prefilled(launches):
    return sum(launch.tokens for launch in launches if launch.program == "prefill")


def limit_memory(monkeypatch, engine, tokens):
    config = engine.config
    each = 2 * config.layers * config.key_heads * config.head_width * 4
    monkeypatch.setattr(engine_module, "free_memory_bytes", lambda *_: tokens * each)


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
    budgets = [1, 70, 2, 5, 40, 3, 3, 1, 9, 4]
    requests = [GenerationRequest(p, n) for p, n in zip(prompts, budgets, strict=True)]
    answers = in_order(engine.generate(requests))
    for request, answer in zip(requests, answers, strict=True):
        made = reference.greedy(config, parameters, request.prompt, request.max_tokens)
        assert answer.tokens == made
        drawn = made + [256] * (answer.finish_reason == "end_of_text")
        expected = reference.logprobs(config, parameters, [*request.prompt, *drawn])[-len(drawn) :]
        assert answer.logprob == pytest.approx(expected.sum(), abs=1e-3)


def test_a_shared_prefix_is_computed_once_and_finished_sequences_cost_nothing(launches):
    engine = make_engine(MODERN.model_copy(update={"context": 200, "layers": 1}))
    requests = [GenerationRequest((*ids(100), n), 2 if n else 10) for n in range(16)]
    assert len(tokens_of(engine, requests)[0]) == 10
    assert prefilled(launches) == 100
    assert [launch.width for launch in launches if launch.program == "decode"] == [16] * 8 + [4] * 2

    launches.clear()
    in_order(engine.score([ScoreRequest((*ids(100), n, n), 2) for n in range(16)]))
    assert sum(launch.tokens for launch in launches) == 116


@pytest.mark.parametrize("prefix", [0, 40], ids=["separate", "shared"])
def test_a_waiting_request_takes_a_finished_ones_row(launches, prefix):
    config = MODERN.model_copy(update={"context": 100})
    prompts = [(*ids(prefix), n, 7) for n in range(10)]
    requests = [GenerationRequest(prompt, 8 if n else 48) for n, prompt in enumerate(prompts)]
    expected = [
        reference.greedy(config, random_parameters(config), r.prompt, r.max_tokens)
        for r in requests
    ]
    assert tokens_of(make_engine(config), requests, batch_size=4) == expected
    assert len(expected[0]) == 48 == sum(launch.program == "decode" for launch in launches)
    assert prefilled(launches) == prefix + 10
    assert {launch.table for launch in launches} == {SlotTable, SlotTable if prefix else PageTable}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_any_mix_of_requests_in_little_memory(monkeypatch, launches, seed):
    config, random = MODERN.model_copy(update={"context": 300}), np.random.default_rng(seed)
    engine, parameters = make_engine(config), random_parameters(config)
    limit_memory(monkeypatch, engine, 1024)
    requests = [
        GenerationRequest(ids(290, n % (2 + 9 * seed))[: random.integers(291)] + ids(2, n), count)
        for n, count in enumerate(random.integers(1, 14, size=14).tolist())
    ]
    expected = [reference.greedy(config, parameters, r.prompt, r.max_tokens) for r in requests]
    assert tokens_of(engine, requests) == expected
    assert {launch.slots for launch in launches} == {512}


def test_a_sequence_that_memory_cannot_hold_is_refused(monkeypatch):
    engine = make_engine(MODERN.model_copy(update={"context": 100_000}))
    limit_memory(monkeypatch, engine, 1000)
    with pytest.raises(
        UserError, match="room for 5,004 tokens, and this device's memory holds 1,0"
    ):
        tokens_of(engine, [GenerationRequest(ids(5000), 5)])


def test_a_lone_sequences_cache_grows_as_it_fills(monkeypatch, launches):
    config = MODERN.model_copy(update={"context": 100_000})
    engine, request = make_engine(config), GenerationRequest(ids(110), 30)
    expected = reference.greedy(config, random_parameters(config), request.prompt, 30)
    limit_memory(monkeypatch, engine, 1000)
    monkeypatch.setattr(engine_module, "RESERVED_STEPS", 12)
    assert len(expected) == 30 and tokens_of(engine, [request]) == [expected]
    assert prefilled(launches) == 109 and {launch.slots for launch in launches} == {128, 256}
    text = engine.tokenizer.decode(expected)
    assert "".join(engine.stream(request)) == text
    stop = next(character for character in text if character.isascii())
    [answer] = in_order(engine.generate([replace(request, max_tokens=90_000, stop=(stop,))]))
    assert answer.text == text.split(stop)[0]


def test_a_long_context_does_not_make_the_tables_large():
    engine = make_engine(MODERN.model_copy(update={"context": 100_000}))
    pool = Pool(engine._replica(engine.devices[0]), Capacity(1 << 16, 4, shares=True))
    for length, size in ((10, 1 << 14), (20_000, 1 << 15)):
        table = pool.step_inputs([SequencePart([0], length - 1, np.arange(length))]).table
        assert table.slots.size == size


def test_additive_attention_runs_in_smaller_chunks(launches):
    engine = make_engine(GPT2.model_copy(update={"context": 300, "similarity": "additive"}))
    tokens_of(engine, [GenerationRequest(ids(257), 1)])
    assert [launch.width for launch in launches] == [64] * 4 + [1]


def test_only_ids_and_their_logprobs_come_to_the_host_and_seldom(monkeypatch):
    engine, fetched, device_get = make_engine(), [], jax.device_get
    request = GenerationRequest(ids(5), 16, Sampling(0.9, 20, 0.9, 0.01, 1.3))

    def spy(arrays):
        fetched.append(sum(array.size for array in jax.tree.leaves(arrays)))
        return device_get(arrays)

    monkeypatch.setattr(jax, "device_get", spy)
    [answer] = in_order(engine.generate([request]))
    assert fetched == [2 * 8] * 2
    assert "".join(engine.stream(request)) == answer.text and set(fetched[2:]) == {2}


def test_fused_programs_give_the_same_answers():
    requests = [
        GenerationRequest(ids(9), 6, Sampling(1.0, repetition_penalty=1.5)),
        GenerationRequest(ids(9), 6, beams=2),
    ]
    engine, fusing = make_engine(), make_engine()
    fusing._replica(fusing.devices[0]).fuses = True
    assert tokens_of(fusing, requests) == tokens_of(engine, requests)


@layouts
def test_a_full_context_keeps_its_last_half(config):
    config = config.model_copy(update={"context": 16})
    engine, parameters = make_engine(config), random_parameters(config)
    requests = [GenerationRequest(ids(length), 40) for length in (15, 16, 17, 100)]
    expected = [reference.greedy(config, parameters, r.prompt, 40) for r in requests]
    assert max(map(len, expected)) == 40
    assert tokens_of(engine, requests) == expected
    assert "".join(engine.stream(requests[0])) == engine.tokenizer.decode(expected[0])


@pytest.mark.parametrize(("count", "prefix"), [(1, 0), (3, 0), (3, 60)])
def test_a_step_updates_the_cache_in_place(monkeypatch, count, prefix):
    engine, calls, block = (
        make_engine(GPT2.model_copy(update={"context": 300})),
        [],
        programs._block,
    )

    def spy(*arguments):
        if not isinstance(arguments[1], jax.core.Tracer):
            calls.append((jax.eval_shape(lambda *given: given, *arguments), arguments[-1]))
        return block(*arguments)

    monkeypatch.setattr(programs, "_block", spy)
    tokens_of(
        engine, [GenerationRequest((*ids(prefix), n), 200 >> prefix or 9) for n in range(count)]
    )
    assert all(cache.keys.is_deleted() and cache.values.is_deleted() for _, cache in calls)
    for arguments, cache in (calls[0], calls[-1]):
        compiled = block.lower(*arguments).compile()
        assert compiled.memory_analysis().alias_size_in_bytes == 2 * cache.keys.nbytes
        pages, heads, size, width = cache.keys.shape
        whole = rf"\[({pages},{heads},{size}|{pages * heads * size}),{width}\]\S* "
        assert re.search(whole, text := compiled.as_text()) and not re.search(f"{whole}copy", text)


def test_a_short_text_pays_nothing_for_a_long_context(launches):
    engine = make_engine(MODERN.model_copy(update={"context": 100_000}))
    tokens_of(engine, [GenerationRequest(ids(5), 3)])
    assert max(launch.slots for launch in launches) == 128


def test_a_kept_cache_spares_the_prefill_of_what_it_has(launches):
    config, kept, text = MODERN.model_copy(update={"context": 300}), KeptCache(), ()
    engine = make_engine(config)
    for turn in (ids(50), ids(100), ids(5)):  # The second outgrows the first's cache.
        launches.clear()
        text += turn
        [answer] = in_order(engine.generate([GenerationRequest(text, 4)], kept=kept))
        assert answer.tokens == reference.greedy(config, random_parameters(config), text, 4)
        assert prefilled(launches) == len(turn) - (text == turn)
        text += tuple(answer.tokens)

    edited = GenerationRequest(text[:20] + ids(9), 4)
    assert tokens_of(engine, [edited], kept=kept) == tokens_of(engine, [edited])
    next(engine.stream(GenerationRequest(text, 30), kept))  # and never finished
    assert tokens_of(engine, [edited], kept=kept) == tokens_of(engine, [edited])


def test_every_declared_end_id_ends_a_sample():
    [full] = tokens_of(make_engine(), [request := GenerationRequest(ids(5), 12)])
    tokenizer = replace(byte_tokenizer(), metadata=Metadata(ends=(256, full[4])))
    [answer] = in_order((engine := make_engine(tokenizer=tokenizer)).generate([request]))
    assert (answer.tokens, answer.finish_reason) == (full[: full.index(full[4])], "end_of_text")
    assert engine.fingerprint != make_engine().fingerprint


def test_a_token_with_no_embedding_is_refused_only_where_it_is_used():
    plain = byte_tokenizer()
    more = {"special": plain.special | {257}, "added": frozenset([257])}
    engine = make_engine(tokenizer=replace(plain, tokens=(*plain.tokens, b"[PAD]"), **more))
    request = GenerationRequest(ids(5), 8, Sampling(1.0, repetition_penalty=1.1))
    assert tokens_of(engine, [request]) == tokens_of(make_engine(), [request])
    with pytest.raises(UserError, match=r"'\[PAD\]'.* no embedding"):
        tokens_of(engine, [GenerationRequest((1, 257), 1)])
    with pytest.raises(UserError, match="no embedding"):
        lm.attention(as_model("model", engine), "a[PAD]")


def test_a_bfloat16_engine_has_a_float32_twin():
    decoder = assemble(MODERN, random_parameters(MODERN), jax.numpy.dtype("bfloat16"))
    rough = engine_module.Engine(decoder, byte_tokenizer(), jax.devices()[:1])
    engines = [rough, rough.in_float32(), make_engine()]
    near, twin, exact = (in_order(e.score([ScoreRequest(ids(30), 29)]))[0] for e in engines)
    assert 1e-3 < abs(near.logprob - exact.logprob) < 1
    assert twin.logprob == pytest.approx(exact.logprob, abs=1e-4)
    assert rough.fingerprint != rough.in_float32().fingerprint == make_engine().fingerprint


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


def test_prompts_that_share_a_seed_do_not_share_their_draws():
    requests = [GenerationRequest((n,), 4, Sampling(1e9), seed=(7,)) for n in range(16)]
    answers = tokens_of(make_engine(), requests)  # The logits no longer matter.
    assert len(set(map(tuple, answers))) == 16
    assert len({token for answer in answers for token in answer}) > 48


def test_the_repetition_penalty_sees_the_tokens_of_steps_not_yet_fetched():
    parameters, made = random_parameters(MODERN), list(ids(5))
    for _ in range(12):
        logits = reference.logits(MODERN, parameters, made)[-1]
        logits[made] = np.where(logits[made] > 0, logits[made] / 5, logits[made] * 5)
        made.append(int(logits.argmax()))
    request = GenerationRequest(ids(5), 12, Sampling(repetition_penalty=5))
    assert tokens_of(make_engine(), [request]) == [made[5:]]


def test_a_stop_string_ends_only_its_own_row():
    engine, request = make_engine(), GenerationRequest(ids(5), 12)
    [full] = in_order(engine.generate([request]))
    stop = next(character for character in full.text[2:] if character.isascii())
    stopped, going = in_order(engine.generate([replace(request, stop=(stop,)), request]))
    assert (stopped.text, stopped.finish_reason) == (full.text.split(stop)[0], "stop")
    assert going.text == full.text


def test_shapes_are_bounded_and_a_second_pass_compiles_nothing(caplog):
    engine = make_engine(MODERN.model_copy(update={"layers": 3, "hidden": 40}))

    def sweep(samplings):
        for length in range(1, 31):
            for sampling in samplings:
                tokens_of(engine, [GenerationRequest(ids(length), 3, sampling)])
        return sum("Compiling" in record.message for record in caplog.records)

    with jax.log_compiles():
        first = sweep([Sampling(0), Sampling(0.5), Sampling(1)])
        assert 0 < first <= 10
        assert sweep([Sampling(0.7, 5, 0.9, 0.1)]) == first


@pytest.mark.parametrize("batch_size", [1, None])
def test_batches_spread_over_devices_with_the_same_answers(monkeypatch, batch_size):
    requests = [GenerationRequest(ids(5, seed), 4) for seed in range(20)]
    expected, used, run = tokens_of(make_engine(), requests, batch_size=1), set(), Replica.run

    def spy(self, program, caches, *arguments):
        result = run(self, program, caches, *arguments)
        used.update(caches[0].keys.devices())
        return result

    monkeypatch.setattr(Replica, "run", spy)
    assert tokens_of(make_engine(devices=2), requests, batch_size=batch_size) == expected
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


def test_a_long_prompt_is_run_in_chunks(launches):
    config, tokens = MODERN.model_copy(update={"context": 700}), ids(601)
    [score] = in_order(make_engine(config).score([ScoreRequest(tokens, 600)]))
    expected = reference.logprobs(config, random_parameters(config), tokens)
    assert score.logprob == pytest.approx(expected.sum(), abs=1e-2)
    assert [launch.tokens for launch in launches] == [256, 256, 64, 16, 8]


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
