from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.errors import UserError
from lm.inference.capacity import Capacity, bucket, distinct_tokens
from lm.inference.pool import Pool
from lm.inference.requests import Sampling, ScoreRequest
from lm.inference.sampling import draw, filtered, likeliest, stack_rules
from lm.inference.scoring import windows
from lm.inference.sequences import TextStream

LOGPROBS = np.log([0.1, 0.4, 0.2, 0.3])
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1)


def distribution(logits, *samplings):
    rows = np.tile(logits, (len(samplings), 1)).astype("f4")
    return np.asarray(jax.nn.softmax(jax.jit(filtered)(rows, stack_rules(samplings))))


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1), [1, 4, 2, 3]),
        (Sampling(0.5), [1, 16, 4, 9]),
        (Sampling(1e-30), [0, 1, 0, 0]),
        (Sampling(1e-300), [0, 1, 0, 0]),
        (Sampling(1e300, top_k=2), [0, 1, 0, 1]),
        (Sampling(1, top_k=10**400), [1, 4, 2, 3]),
        (Sampling(1, top_p=0), [0, 1, 0, 0]),
        (Sampling(1, top_k=2), [0, 4, 0, 3]),
        (Sampling(1, top_k=99), [1, 4, 2, 3]),
        (Sampling(1, top_p=0.75), [0, 4, 2, 3]),
        (Sampling(1, top_p=1e-9), [0, 1, 0, 0]),
        (Sampling(1, top_k=2, top_p=0.55), [0, 1, 0, 0]),
        (Sampling(1, min_p=0.6), [0, 4, 0, 3]),
        (Sampling(0.5, min_p=0.2), [0, 16, 4, 9]),
        (Sampling(1, min_p=1), [0, 1, 0, 0]),
    ],
)
def test_filters(sampling, expected):
    [found] = distribution(LOGPROBS, sampling)
    np.testing.assert_allclose(found, np.divide(expected, sum(expected)), rtol=1e-6)


def test_each_row_has_its_own_filters_and_they_equal_sorting():
    logits = np.random.default_rng(0).normal(size=500) * 2
    pairs = [(0, 1), (1, 1), (64, 1), (65, 0.9), (499, 0.3), (0, 0.95), (7, 0.8)]
    for some in (pairs, [pair for pair in pairs if pair[0] <= 64]):
        rows = distribution(logits, *(Sampling(1, k, p) for k, p in some))
        for (k, p), found in zip(some, rows, strict=True):
            order = np.argsort(-logits)[: k or None]
            totals = np.exp(logits[order]).cumsum()
            kept = order[: np.searchsorted(totals, p * totals[-1]) + 1]
            assert set(np.flatnonzero(found)) == set(kept)


@pytest.mark.parametrize("varied", ["keys", "counts"])
def test_draws_follow_the_distribution(varied):
    numbers, rules = np.arange(4500, dtype="u4"), stack_rules([Sampling(1, top_k=3)] * 4500)
    keys = np.stack([numbers * (varied == "keys")] * 2, axis=1)
    drawn = jax.jit(draw)(np.tile(LOGPROBS, (4500, 1)), rules, keys, numbers * (varied == "counts"))
    np.testing.assert_allclose(np.bincount(drawn), [0, 2000, 1000, 1500], rtol=0.08)


@pytest.mark.parametrize(
    "values",
    [
        (-1,),
        (np.nan,),
        (1, -1),
        (1, 0, 1.5),
        (1, 0, np.nan),
        (1, 0, 1, -0.1),
        (1, 0, 1, 0, 0),
        (1, 0, 1, 0, np.nan),
    ],
)
def test_bad_sampling_values(values):
    with pytest.raises(UserError):
        Sampling(*values)


def test_an_emoji_over_four_tokens_is_streamed_once():
    stream = TextStream([])
    assert [stream.push(bytes([byte])) for byte in "🙂".encode()] == ["", "", "", "🙂"]


def test_no_part_of_a_stop_string_is_streamed():
    stream = TextStream(["END"])
    assert [stream.push(piece) for piece in (b"xE", b"N", b"Dy")] == ["x", "", ""]
    assert stream.stopped


@given(st.lists(st.sampled_from([b"a", b"b", b"ab", b"\xc3", b"\xa9"]), min_size=1))
def test_the_stream_equals_the_text_made_at_once(pieces):
    stream, text = TextStream(["aab"]), ""
    for n, piece in enumerate(pieces, start=1):
        text += "" if stream.stopped else stream.push(piece, final=n == len(pieces))
    assert text == b"".join(pieces).decode("utf-8", "replace").split("aab")[0]


@given(sequences, st.booleans())
def test_a_prefilled_token_sees_exactly_its_own_sequence(texts, shares):
    held, seen = {}, []

    def run(_, caches, inputs):
        tokens, positions, slots, table, _ = inputs
        held.update(zip(slots, tokens, strict=True))
        columns = [part[: table.blocks, 0].ravel() for part in table[:3]]
        for position, bit in zip(positions, table.sequences[0], strict=True):
            rows = sorted(
                (at, slot) for slot, at, readers in zip(*columns, strict=True) if readers & bit
            )
            seen.extend([tuple(held[slot] for at, slot in rows if at <= position)] * bool(bit))

    device = SimpleNamespace(platform="cpu")
    config = SimpleNamespace(context=6, similarity="dot", encoder_layers=0)
    replica = SimpleNamespace(device=device, config=config, run=run, put=lambda arrays: arrays)
    replica.new_caches = lambda *_: []
    pool = Pool(replica, Capacity(128 * len(texts), len(texts), shares))
    assert all(len(pool.place(text, len(text))) == len(text) for text in sorted(texts))
    list(pool.prefill(None))
    prefixes = [text[:n] for text in texts for n in range(1, len(text) + 1)]
    assert sorted(seen) == sorted(set(prefixes) if shares else prefixes)
    assert distinct_tokens(texts) == len(set(prefixes))


def test_buckets_are_few_and_never_too_small():
    sizes = [bucket(size, 16, per_doubling=4) for size in range(1, 1025)]
    assert all(found >= size for size, found in enumerate(sizes, start=1))
    assert len(set(sizes)) == 20


@given(st.integers(2, 60), st.integers(2, 12), st.integers(1, 20), st.integers(1, 59))
def test_each_token_is_scored_once_at_any_stride(length, context, stride, scored):
    scored = min(scored, length - 1)
    parts = list(windows(0, ScoreRequest(tuple(range(length)), scored, stride), context))
    assert [t for part in parts for t in part.targets] == list(range(length - scored, length))
    for part in parts:
        assert len(part.targets) <= len(part.inputs) == min(context, part.targets[-1])
        assert part.inputs[-1] + 1 == part.targets[-1]


@pytest.mark.parametrize("vocab", [3, 256, 1000])
def test_the_likeliest_token_is_the_first_with_the_highest_logit(vocab):
    logits = np.random.default_rng(0).integers(-400, -100, (20, vocab)).astype(np.float32)
    logits[0, -1], logits[1] = 0, -np.inf
    np.testing.assert_array_equal(jax.jit(likeliest)(logits), logits.argmax(axis=1))
