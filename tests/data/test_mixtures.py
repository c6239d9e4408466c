import threading
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.config.schema import Config
from lm.data import prepare as preparing
from lm.data.batches import Batches
from lm.data.chunk_encoder import ChunkEncoder
from lm.data.mixture import Mixture
from lm.data.store import manifest, tokens
from lm.errors import UserError
from lm.objectives import objective_of
from lm.runtime import progress
from tests.helpers import edit_json, ids_of, prepare, prose, read_rows, write, write_rows


def rows(name, count):
    return write_rows(name, [{"text": f"{name} {n}"} for n in range(count)])


def splits_of(store):
    return [(ids_of(source.train), ids_of(source.validation)) for source in store.by_source()]


def test_each_source_is_split_as_it_would_be_alone(capsys):
    write("notes/a.txt", prose(400))
    write("notes/b.txt", prose(400, seed=1))
    np.save("ids.npy", np.arange(100))
    prepare(write("c.txt", prose(50, seed=2)), out="store")
    names = ["notes", rows("few.jsonl", 24), "ids.npy", rows("many.jsonl", 300), "store"]
    alone = [splits_of(prepare(name))[0] for name in names]
    store = prepare(*names, out="all")
    assert splits_of(store) == splits_of(prepare("all")) == alone and all(map(all, alone))
    train, validation = map(len, alone[1])
    assert f"few.jsonl: {train} for training and {validation} for" in capsys.readouterr().err


def test_a_long_text_among_short_rows_in_one_folder_is_validated_too():
    text = prose(30_000)
    write("notes/long.txt", text)
    rows("notes/short.jsonl", 300)
    store = prepare("notes")
    held_out, trained = (store.tokenizer.decode(ids_of(s)) for s in (store.validation, store.train))
    assert "short.jsonl" in held_out and text[-1000:] in held_out and text[-1000:] not in trained
    assert len(store.train) + len(store.validation) == sum(
        1 + len(each) for each in [text, *(row["text"] for row in read_rows("notes/short.jsonl"))]
    )


def test_token_files_that_a_shell_listed_keep_their_division():
    np.save("train.npy", np.arange(100))
    np.save("val.npy", np.arange(5))
    assert splits_of(prepare("train.npy", "val.npy")) == [([*range(100)], []), ([], [*range(5)])]


def test_named_validation_sets_are_sources_of_their_own():
    store = prepare(rows("a.jsonl", 9), val=[str(rows(name, 2)) for name in ("v.jsonl", "w.jsonl")])
    config = Config().changed({"model.context": 4, "data.weights": "1"})
    assert [each.name for each in objective_of(config).datasets(store).validation] == [
        "v.jsonl",
        "w.jsonl",
    ]


def test_weights_are_no_part_of_a_store_and_are_counted_before_any_work(monkeypatch):
    names = rows("a.jsonl", 9), rows("b.jsonl", 9)
    first = prepare(*names, weights="1,2", tokenizer="bpe:270")
    monkeypatch.setattr(preparing, "Builder", None)
    assert prepare(*names, weights="3,1", tokenizer="bpe:270").folder == first.folder
    with pytest.raises(UserError, match=r"3 numbers for 2 sources \(a.jsonl, b.jsonl\)"):
        prepare(*names, weights="1,2,3")


@pytest.mark.parametrize("weights", ["0,0", "1,-1", "1,nan", "1,much"])
def test_bad_weights(weights):
    with pytest.raises(UserError, match=r"data\.weights"):
        Config().changed({"data.weights": weights})


def test_a_weighted_source_needs_a_sequence():
    store = prepare(write("a.txt", prose(99)), write("b.txt", prose(99, 1)), max_tokens=200)
    config = Config().changed({"model.context": 8, "data.weights": "1,1"})
    with pytest.raises(UserError, match=r"b\.txt has 0 training tokens.*mix the stores"):
        objective_of(config).datasets(store)


def test_counts_that_do_not_add_up_are_damage():
    prepare(rows("a.jsonl", 9), rows("b.jsonl", 9), out="store")
    edit_json("store/lm-store.json", "by_source.0.train_tokens", 5)
    with pytest.raises(UserError, match="by_source does not add up"):
        prepare("store")


def mixed(weights, sizes, seed=0, before=()):
    datasets = [[(n, i) for i in range(size)] for n, size in enumerate(sizes)]
    return Batches(Mixture(datasets, weights, before), lambda drawn, _: {"drawn": drawn}, 7, seed)


weightings = st.lists(st.sampled_from([0, 0.1, 0.25, 1, 3, 1e-3]), min_size=2, max_size=5).filter(
    any
)


@given(weights=weightings, seed=st.integers(0, 2**31 - 1))
def test_a_mixture_keeps_its_proportions_and_each_sources_epochs(weights, seed):
    sizes = [3, 10, 17, 1, 40][: len(weights)]
    drawn = [
        x for step in range(1, 16) for x in mixed(weights, sizes, seed).for_step(step)["drawn"]
    ]
    for n, size in enumerate(sizes):
        share, own = weights[n] / sum(weights), [i for source, i in drawn if source == n]
        assert abs(len(own) - share * len(drawn)) <= len(weights) / 2 and (weights[n] or not own)
        for start in range(0, len(own), size):
            assert max(Counter(own[start : start + size]).values()) == 1


@given(weights=weightings, step=st.integers(1, 10**15))
def test_any_step_and_any_hosts_rows_need_no_history(weights, step):
    batches = mixed(weights, [1000] * len(weights))
    whole = batches.for_step(step)["drawn"]
    assert batches.for_step(step, [5, 1])["drawn"] == [whole[5], whole[1]]
    assert batches.for_step(step, [])["drawn"] == []
    shares = [Fraction(str(weight)) for weight in weights]
    for count, share in zip(batches.dataset.counts(7 * step), shares, strict=True):
        assert abs(count - 7 * step * share / sum(shares)) <= len(weights) / 2


def test_the_order_of_a_mixture_is_fixed_for_good():
    assert mixed([2, 1], [5, 9], seed=3).for_step(2)["drawn"] == [
        (1, 7),
        (0, 0),
        (0, 1),
        (1, 0),
        (0, 2),
        (0, 4),
        (1, 8),
    ]
    assert (
        mixed([2, 1], [5, 9], seed=4).for_step(2)["drawn"]
        != mixed([2, 1], [5, 9], 3).for_step(2)["drawn"]
    )


@pytest.mark.parametrize(
    ("module", "function", "line"),
    [
        (tokens.Tokens, "blocks", "checking the tokens"),
        (manifest, "sha256", "writing checksums"),
        (manifest, "sha256", "which was copied or touched"),
        (ChunkEncoder, "encode", "tokenizing"),
        (preparing.vocabulary, "train_bpe", "training the tokenizer"),
    ],
)
def test_work_that_takes_long_says_so_even_while_it_is_stuck(module, function, line, monkeypatch):
    path, said = write("a.txt", prose(200)), threading.Event()
    monkeypatch.setattr(preparing, "separate", lambda sources, *_: sources)
    if "touched" in line:
        prepare(path, out=(path := Path("store")), tokenizer="bpe:270").train.spans[0].path.touch()
        monkeypatch.setattr(manifest, "ALWAYS_VERIFIED_BYTES", 0)
    work = getattr(module, function)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress.log, "info", lambda *parts: line in str(parts) and said.set())
    monkeypatch.setattr(module, function, lambda *arguments: said.wait(60) and work(*arguments))
    prepare(path, tokenizer="bpe:270")
    assert said.is_set()
