import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.config.schema import Config
from lm.data.batches import Batches
from lm.data.datasets import Windows, windows_of
from lm.data.shuffling import shuffled
from lm.data.store.tokens import Tokens
from lm.data.token_files import span_of
from lm.errors import UserError
from lm.objectives.causal import Causal
from tests.helpers import prepare, write, write_rows


def counting(length):
    return Tokens([span_of(write("t.bin", np.arange(length, dtype="<u2").tobytes()))], 65536)


def batches_of(tokens, length, batch_size, seed=0, keep_remainder=False):
    objective = Causal(Config().changed({"model.context": length}))
    tokenizer = SimpleNamespace(byte_lengths=np.full(65536, 2), end_of_text=-1)
    make_batch = partial(objective.make_batch, tokenizer=tokenizer)
    return Batches(Windows(tokens, length, "", keep_remainder), make_batch, batch_size, seed)


@pytest.mark.parametrize("length", [0, 1, 64])
def test_too_few_tokens_are_refused_with_both_counts(length):
    with pytest.raises(UserError, match=rf"has {length} tokens?,.*at least 65"):
        windows_of(SimpleNamespace(train=counting(length)), 64)


def test_one_window_is_enough():
    batch = batches_of(counting(65), 64, 2, seed=0).for_step(3)
    assert batch["inputs"].tolist() == [list(range(64))] * 2
    assert batch["targets"].tolist() == [list(range(1, 65))] * 2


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
        batches = batches_of(counting(37 * 4 + 1), 4, 5, seed)
        return np.concatenate(
            [batches.for_step(step)["inputs"][:, 0] for step in range(1, 16)]
        ).tolist()

    first, second = starts(0)[:37], starts(0)[37:74]
    assert sorted(first) == sorted(second) == list(range(0, 148, 4))
    assert first != second and first != starts(1)[:37]


def test_a_host_reads_only_its_rows_of_the_same_batch():
    batches = batches_of(counting(1000), 4, 6, seed=0)
    halves = batches.for_step(9, range(3)), batches.for_step(9, range(3, 6))
    for name, whole in batches.for_step(9).items():
        assert np.array_equal(whole, np.concatenate([half[name] for half in halves]))


def test_any_dataset_will_do_and_each_row_has_its_own_seed_on_any_host():
    def make_batch(examples, seeds):
        return {"n": [example["n"] for example in examples], "seeds": seeds.tolist()}

    batches = Batches([{"n": n} for n in range(4)], make_batch, batch_size=4, seed=7)
    first, second = batches.for_step(1), batches.for_step(2)
    assert sorted(first["n"]) == sorted(second["n"]) == [0, 1, 2, 3]
    assert batches.for_step(2, [3, 1])["seeds"] == [second["seeds"][3], second["seeds"][1]]
    other = Batches(batches.dataset, make_batch, batch_size=4, seed=8).for_step(1)
    assert len({*first["seeds"], *second["seeds"], *other["seeds"]}) == 12


def test_a_sorted_corpus_is_mixed_from_the_start():
    rows = [{"text": letter * 20 + str(n)} for letter in "ab" for n in range(500)]
    store = prepare(write_rows("a.jsonl", rows))
    ids = batches_of(store.train, 16, len(store.train) // 160, seed=0).for_step(1)["inputs"]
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
    batches = list(batches_of(counting(length), 64, 5, keep_remainder=True).in_order(10**6))
    assert sum(batch["text_bytes"].sum() for batch in batches) == 2 * (length - 1)
    assert [t for b in batches for t in b["targets"][b["loss_mask"]]] == list(range(1, length))


def test_a_capped_validation_spans_the_split():
    [batch] = batches_of(counting(1001), 10, 9, keep_remainder=True).in_order(4)
    assert batch["inputs"][:, 0].tolist() == [0, 250, 500, 750]
