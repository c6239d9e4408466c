import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data.batches import TrainingBatches, read_ahead, shuffled, validation_batches
from lm.data.token_files import span_of
from lm.data.tokens import Tokens
from lm.errors import UserError
from tests.helpers import prepare, write, write_rows


def counting(length):
    return Tokens([span_of(write("t.bin", np.arange(length, dtype="<u2").tobytes()))], 65536)


@pytest.mark.parametrize("length", [0, 1, 64])
def test_too_few_tokens_are_refused_with_both_counts(length):
    with pytest.raises(UserError, match=rf"has {length} tokens?,.*at least 65"):
        TrainingBatches(counting(length), 64, 2, seed=0)


def test_one_window_is_enough():
    batch = TrainingBatches(counting(65), 64, 2, seed=0).at(3)
    assert batch.inputs.tolist() == [list(range(64))] * 2
    assert batch.targets.tolist() == [list(range(1, 65))] * 2


@given(st.integers(1, 3000), st.integers(0, 2**31 - 1), st.integers(0, 99))
def test_an_epoch_is_a_permutation(count, seed, epoch):
    assert sorted(shuffled(np.arange(count), count, seed, np.full(count, epoch))) == list(
        range(count)
    )


def test_the_order_never_changes_between_releases():
    assert shuffled(np.arange(6), 1000, 0, np.zeros(6, int)).tolist() == [
        606,
        9,
        284,
        539,
        887,
        686,
    ]


def test_each_window_comes_once_an_epoch_in_a_new_order():
    def starts(seed):
        batches = TrainingBatches(counting(37 * 4 + 1), 4, 5, seed)
        return np.concatenate([batches.at(step).inputs[:, 0] for step in range(1, 16)]).tolist()

    first, second = starts(0)[:37], starts(0)[37:74]
    assert sorted(first) == sorted(second) == list(range(0, 148, 4))
    assert first != second and first != starts(1)[:37]


def test_a_host_reads_only_its_rows_of_the_same_batch():
    batches = TrainingBatches(counting(1000), 4, 6, seed=0)
    for whole, *halves in zip(
        batches.at(9), batches.at(9, range(3)), batches.at(9, range(3, 6)), strict=True
    ):
        assert np.array_equal(whole, np.concatenate(halves))


def test_a_sorted_corpus_is_mixed_from_the_start():
    rows = [{"text": letter * 20 + str(n)} for letter in "ab" for n in range(500)]
    store = prepare(write_rows("a.jsonl", rows))
    ids = TrainingBatches(store.train, 16, len(store.train) // 160, seed=0).at(1).inputs
    assert 0.7 < (ids == ord("a")).sum() / (ids == ord("b")).sum() < 1.4


def test_the_order_of_300_billion_tokens_needs_no_table():
    count = 300 * 10**9 // 1024
    tracemalloc.start()
    windows = shuffled(np.arange(count - 512, count), count, 0, np.zeros(512, int))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6 and len(set(windows)) == 512 and 0.4 < windows.mean() / count < 0.6


@pytest.mark.parametrize("length", [10, 65, 66, 37 * 64 + 1])
def test_validation_scores_each_token_once(length):
    batches = validation_batches(counting(length), 64, 5, most_tokens=10**6)
    assert [t for b in batches for t in b.targets[b.scored]] == list(range(1, length))


def test_a_capped_validation_spans_the_split():
    [batch] = validation_batches(counting(1001), 10, 9, most_tokens=40)
    assert batch.inputs[:, 0].tolist() == [0, 250, 500, 750]


def test_the_next_batch_is_read_before_it_is_asked_for():
    second_read = threading.Event()
    items = read_ahead(lambda step: (step == 2 and second_read.set(), step)[1], [1, 2, 3])
    assert next(items) == 1 and second_read.wait(30)
    assert list(items) == [2, 3]
