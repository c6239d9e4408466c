import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.errors import UserError
from lm.inference.packing import batches, bucket, pack
from lm.inference.requests import Sampling, ScoreRequest
from lm.inference.sampling import distribution, draw
from lm.inference.scoring import windows
from lm.inference.text import TextStream

LOGPROBS = np.log([0.1, 0.4, 0.2, 0.3])
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1), [1, 4, 2, 3]),
        (Sampling(0.5), [1, 16, 4, 9]),
        (Sampling(1e-30), [0, 1, 0, 0]),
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
    np.testing.assert_allclose(distribution(LOGPROBS, sampling), np.divide(expected, sum(expected)))


def test_draws_follow_the_distribution():
    random = np.random.default_rng(0)
    counts = np.bincount([draw(LOGPROBS, Sampling(1, top_k=3), random) for _ in range(4500)])
    np.testing.assert_allclose(counts, [0, 2000, 1000, 1500], rtol=0.08)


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


@given(sequences)
def test_a_packed_token_sees_exactly_its_own_sequence(texts):
    [row] = pack([(text, text) for text in texts], lambda *_: True)
    assert len(row) == len({text[:n] for text in texts for n in range(1, len(text) + 1)})
    for text, path in zip(row.items, row.paths, strict=True):
        for depth, slot in enumerate(path):
            seen = [row.tokens[j] for j in range(len(row)) if j <= slot < row.ends[j]]
            assert (tuple(seen), row.positions[slot]) == (text[: depth + 1], depth)


@given(sequences, st.integers(1, 9))
def test_batches_hold_each_row_once_within_the_limit(texts, most):
    groups = list(batches(pack(list(enumerate(texts)), lambda *_: False), most, 10_000))
    assert sorted(row.items[0] for group in groups for row in group) == list(range(len(texts)))
    assert max(map(len, groups)) <= most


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
