import hashlib
import json
import os
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from lm.data import builder, vocabulary
from lm.data import prepare as preparing
from lm.data.store import manifest as stores
from lm.data.store import shards
from lm.errors import UserError
from lm.ingest import checksums
from lm.ingest.sources import files
from lm.locks import locked
from lm.tokenizer import base, bpe
from tests.helpers import (
    finish,
    ids_of,
    prepare,
    prose,
    snapshot,
    start,
    texts_of,
    write,
    write_rows,
)


def documents(count, tag="document"):
    return [f"{tag} {n}" for n in range(count)]


def rows_file(texts, name="a.jsonl"):
    return write_rows(name, [{"text": text} for text in texts])


def is_drawn(text, share=0.1):
    return int(hashlib.sha256(text.encode()).hexdigest()[:12], 16) < share * 2**48


def test_few_documents_hold_out_the_last_tenth_in_order():
    texts = documents(199)
    assert any(is_drawn(text, 0.01) for text in texts)
    store, ids = prepare(rows_file(texts)), [i for text in texts for i in (256, *text.encode())]
    cut = len(ids) * 9 // 10
    assert (ids_of(store.train), ids_of(store.validation)) == (ids[:cut], ids[cut:])
    assert store.fingerprint == hashlib.sha256(np.array(ids, "<u4").tobytes()).hexdigest()


def test_many_documents_are_held_out_by_content_and_stay_on_their_side():
    for n, text in enumerate(documents(200)):
        write(f"notes/{n}.txt", text)
    before = prepare("notes")
    assert (
        set(texts_of(before, before.validation)) == set(filter(is_drawn, documents(200))) != set()
    )

    for n in range(0, 200, 3):
        os.rename(f"notes/{n}.txt", f"notes/renamed-{n}.md")
    rows_file(documents(250), "notes/more.jsonl")
    after = prepare("notes")
    assert set(texts_of(after, after.validation)) == set(filter(is_drawn, documents(250)))
    assert sorted(texts_of(after)) == sorted(documents(250)) and after.summary.duplicates == 200


@pytest.mark.parametrize("words", [40, 150, 900])
def test_more_than_a_hundredth_is_held_out_only_where_that_is_too_little(words):
    texts = [prose(words, seed) for seed in range(247)]
    store = prepare(rows_file(texts))
    shares = [[text for text in texts if is_drawn(text, s)] for s in (0.01, 0.02, 0.04, 0.1)]
    is_enough = len("".join(shares[0])) >= 3000
    assert texts_of(store, store.validation) in (shares[:1] if is_enough else shares[1:])
    assert len(store.validation) >= 3000


def test_at_least_one_document_is_held_out():
    texts = [text for text in documents(260) if not is_drawn(text)]
    store = prepare(rows_file(texts))
    lowest = min(texts, key=lambda text: hashlib.sha256(text.encode()).digest())
    assert texts_of(store, store.validation) == [lowest]
    assert texts_of(store, store.train) == [text for text in texts if text != lowest]


def test_a_named_validation_set_leaves_the_training_set():
    store = prepare(rows_file(documents(300)), val=[str(rows_file(documents(2), "v.jsonl"))])
    assert texts_of(store, store.validation) == documents(2)
    assert texts_of(store, store.train) == documents(300)[2:]


@pytest.mark.parametrize("tokenizer", ["bytes", "char"])
def test_a_budget_is_exact_and_no_more_is_read(tokenizer):
    path = write("a.jsonl", rows_file(["aaaa"] * 9 + documents(99)).read_text() + "broken\n")
    store = prepare(path, max_tokens=20, tokenizer=tokenizer)
    assert texts_of(store) == ["aaaa", "document 0", "doc"] and store.summary.documents == 3


def test_shards_join_up(monkeypatch):
    expected = prepare(rows_file(documents(300)), out="one")
    monkeypatch.setattr(shards, "SHARD_TOKENS", 100)
    store = prepare("a.jsonl", out="many")
    assert len(store.train.spans) > 30 and store.fingerprint == expected.fingerprint
    assert store.train.read(95, 310).tolist() == ids_of(expected.train)[95:310]


def test_a_store_is_made_once_for_each_content(monkeypatch):
    monkeypatch.setattr(checksums, "_SETTLED_NANOSECONDS", -1)
    path = write("a.txt", "some text")
    first, times = prepare(path), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "Builder", None)
        assert prepare(write("elsewhere/b.txt", "some text")).folder == first.folder
        patch.setattr(files, "sha256", None)
        assert prepare(path).folder == first.folder

    while write(path, "same text").stat().st_ctime_ns == times.st_ctime_ns:
        pass
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert texts_of(prepare(path)) == ["same text"]
    assert prepare(path, tokenizer="char").tokenizer.kind == "char"


def test_a_store_of_other_input_is_replaced_only_when_asked():
    prepare(write("a.txt", "old text"), out="store")
    before = snapshot("store")
    with pytest.raises(UserError, match="--overwrite"):
        prepare(write("a.txt", "new text"), out="store")
    assert snapshot("store") == before
    prepare("a.txt", out="store", overwrite=True)
    assert texts_of(prepare("store")) == ["new text"]
    assert len(list(Path("store").glob("*.tokens"))) == 1


def test_a_store_is_not_replaced_by_one_that_needs_its_shards():
    prepare(write("a.txt", prose(50)), out="a")
    prepare("a", write("b.txt", prose(50, 1)), out="b")
    with pytest.raises(UserError, match="holds their tokens"):
        prepare("b", out="a", overwrite=True)


def test_a_folder_of_other_things_is_refused():
    with pytest.raises(UserError, match="no token store"):
        prepare(write("notes/a.txt", "text"), out="notes")
    assert os.listdir("notes") == ["a.txt"]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("damage", [lambda data: b"\1" + data[1:], lambda data: data[:-2]])
def test_a_damaged_store_is_refused_or_rebuilt(damage, large, monkeypatch):
    if large:
        monkeypatch.setattr(stores, "ALWAYS_VERIFIED_BYTES", 0)
    shard = prepare(write("a.txt", "some text"), out="store").train.spans[0].path
    write(shard, damage(shard.read_bytes()))
    os.utime(shard, (1, 1))
    with pytest.raises(UserError, match="damaged"):
        prepare("store")
    assert texts_of(prepare("a.txt", out="store")) == ["some text"]


def test_opening_a_large_store_reads_no_tokens(monkeypatch):
    prepare(write("a.txt", "some text"), out="store")
    monkeypatch.setattr(stores, "ALWAYS_VERIFIED_BYTES", 0)
    monkeypatch.setattr(stores, "sha256", None)
    assert len(prepare("store").train) == 9


@pytest.mark.parametrize("count", [20, 300])
@pytest.mark.parametrize("stop_at", [3, 9, 21])
def test_an_interrupted_build_is_not_used_and_resumes_to_the_same_store(
    count, stop_at, monkeypatch, capsys
):
    monkeypatch.setattr(base, "LONGEST_CHUNK", 50)
    monkeypatch.setattr(builder, "JOB_CHARACTERS", 200)
    monkeypatch.setattr(builder, "SECONDS_BETWEEN_COMMITS", -1)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 500)
    write("notes/a.txt", prose(150))
    write(
        "notes/b.jsonl", "broken\n" + rows_file(["", *documents(count), *documents(5)]).read_text()
    )
    write("notes/c.txt", prose(500, seed=1))
    calls, commit = [], builder.Builder._commit

    def killed(self):
        calls.append(1)
        if len(calls) == limit:
            self._flush()  # so that the shards hold more than was recorded
            raise KeyboardInterrupt
        commit(self)

    monkeypatch.setattr(builder.Builder, "_commit", killed)
    limit = None
    expected, total = prepare("notes", out="whole", skip_broken=True), len(calls)
    limit = total + stop_at
    with pytest.raises(KeyboardInterrupt):
        prepare("notes", out="parts", skip_broken=True)
    with pytest.raises(UserError, match="unfinished"):
        prepare("parts")
    resumed = prepare("notes", out="parts", skip_broken=True)
    assert "Resuming" in capsys.readouterr().err and len(calls) <= 2 * total + 2
    assert (resumed.fingerprint, resumed.summary) == (expected.fingerprint, expected.summary)


def test_two_commands_may_prepare_at_once():
    path = write("a.txt", prose(300_000))
    arguments = ("prepare", path, "--out", "store", "--tokenizer", "bytes", "--json")
    with locked(Path("store")):  # so that both are let go together
        processes = [start("lm", *arguments) for _ in range(2)]
        notes = [process.stderr.readline() for process in processes]
    first, second = (json.loads(finish(process)[0]) for process in processes)
    assert all(note.startswith("Waiting") for note in notes)
    assert first == second and first["tokens"] == path.stat().st_size + 1
    assert first["fingerprint"] == prepare(path).fingerprint


def test_a_store_outlives_a_replacement_that_fails_or_is_killed(monkeypatch):
    prepare(write("a.txt", "old text"), out="store")
    before = snapshot("store")
    write("b.jsonl", rows_file(documents(9)).read_text() + "broken")
    with pytest.raises(UserError, match="line 10"):
        prepare("b.jsonl", out="store", overwrite=True)
    assert snapshot("store") == before

    def kill(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(preparing, "separate", kill)
    with pytest.raises(KeyboardInterrupt):
        prepare("a.jsonl", out="store", overwrite=True)
    assert texts_of(prepare("store")) == ["old text"]


@pytest.mark.slow
def test_one_long_line_takes_flat_memory(monkeypatch):
    monkeypatch.setattr(builder, "THREADS", 1)
    tokenizer = prepare(write("a.txt", prose(999)), out="vocabulary", tokenizer="bpe:300").tokenizer
    line = (
        " ".join(random.Random(0).choices(prose(99).split(), k=6_000_000)) + " " * 1_000_000 + "a"
    )
    path = write("long.txt", line)
    tracemalloc.start()
    store = prepare(path, tokenizer="vocabulary")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 < len(line)
    assert ids_of(store.train) + ids_of(store.validation) == [
        tokenizer.end_of_text,
        *tokenizer.encode(line),
    ]


def test_a_bpe_is_learned_from_all_of_a_large_corpus(monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLE_CHARACTERS", 5000)
    path = rows_file(documents(500, " early") + documents(500, " late") + [" " * 10**6 + "x"])
    tokenizer = prepare(path, tokenizer="bpe:300").tokenizer
    assert len(tokenizer.encode(" early late")) == 2


@pytest.mark.parametrize("name", ["bpe", "bpe:100", "bpe:many"])
def test_a_bpe_needs_a_size(name):
    with pytest.raises(UserError, match="bpe:4096"):
        prepare("anything", tokenizer=name)


def test_a_budget_on_a_store_reads_no_token_and_old_runs_know_the_result(monkeypatch):
    whole = prepare(write("a.txt", prose(500)), out="store")
    hashed = prepare("store", out="copy", max_tokens=100)  # as earlier releases made it
    monkeypatch.setattr(stores, "ALWAYS_VERIFIED_BYTES", 0)
    with monkeypatch.context() as unread:
        unread.setattr(stores, "sha256", None)
        unread.setattr(stores.Tokens, "blocks", None)
        assert prepare("store", max_tokens=10**10).fingerprint == whole.fingerprint
        cut, shorter = (prepare("store", max_tokens=count) for count in (100, 99))
    assert len({whole.fingerprint, cut.fingerprint, shorter.fingerprint}) == 3
    assert ids_of(cut.train) == ids_of(whole.train)[:100] and len(cut.validation) > 100
    assert cut.is_known_as(hashed.fingerprint) and not shorter.is_known_as(hashed.fingerprint)


def test_a_store_in_gpt2s_tokens_needs_no_hub():
    pairs = [bytes(divmod(n, 256)) for n in range(50_000)]
    tokens = [*(bytes([n]) for n in range(256)), *pairs]
    for name in ("other", "like gpt2"):
        Path(name).mkdir()
        bpe.with_end_of_text("bpe", r"\S+|\s+", tokens).save(Path(name))
        made = prepare(write("a.txt", prose(50)), out=f"{name} store", tokenizer=name)
        tokens[15_496] = b"Hello"
    assert prepare("like gpt2 store", tokenizer="gpt2").tokenizer == made.tokenizer
    with pytest.raises(UserError, match="made with another tokenizer"):
        prepare("other store", tokenizer="gpt2")
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        prepare("a.txt", tokenizer="gpt2")
