"""What a run, or a run before it, was trained on is never passed off as unseen."""

import shutil
from pathlib import Path

import pytest

import lm
from lm.errors import UserError
from lm.runs.folder import RunFolder
from tests.helpers import (
    QUICK,
    as_model,
    edit_json,
    engine_of,
    prepare,
    prose,
    read_rows,
    reviews,
    write,
    write_rows,
)

OVERRIDES = QUICK | {"train.steps": 2, "model.context": 64}


def test_seen_and_unseen_text_are_scored_apart(trained_run):
    old, new = trained_run.with_name("corpus.txt").read_text()[:3000], prose(400, seed=5)
    fresh = lm.score(trained_run, write("new.txt", new))
    known = lm.score(lm.load(trained_run), write("old.txt", old.upper()))
    assert fresh["seen"] is None and known["seen"]["tokens"] == len(old)
    assert (known["loss"], known["tokens"], known["intervals"]["loss"]) == (None, 0, None)
    assert known.keys() == fresh.keys()

    both = lm.score(trained_run, write_rows("both.jsonl", [old.upper(), new]))
    assert both["loss"] == pytest.approx(fresh["loss"]) and both["documents"] == 1
    assert both["seen"]["loss"] == pytest.approx(known["seen"]["loss"])


def test_a_document_that_is_partly_seen_is_divided_and_its_parts_add_up(trained_run):
    old, new = trained_run.with_name("corpus.txt").read_text()[:5000], prose(1500, seed=5)
    path = write("a.txt", old + new)
    scores = lm.score(trained_run, path)
    model = lm.load(trained_run)
    whole = lm.score(as_model("no run", engine_of(model)), path)
    parts = scores, scores["seen"]
    assert len(new) - 1500 < scores["tokens"] <= len(new) + 100 and whole["seen"] is None
    for key in ("tokens", "bytes"):
        assert sum(part[key] for part in parts) == whole[key]
    total = sum(part["loss"] * part["tokens"] for part in parts)
    assert total == pytest.approx(whole["loss"] * whole["tokens"], rel=1e-5)


def test_a_classifiers_training_rows_are_scored_apart(classifier):
    fresh = [row | {"review": f"{row['review']} hij"} for row in reviews(9, seed=3)]
    table = classifier.with_name("reviews.jsonl")
    held_out = lm.score(classifier)["examples"]
    scores = lm.score(classifier, write_rows("a.jsonl", read_rows(table) + fresh))
    assert (scores["examples"], scores["seen"]["examples"]) == (held_out + 9, 300 - held_out)


@pytest.fixture
def parent():
    texts = [prose(150, seed) for seed in range(20)]
    write_rows("part.jsonl", texts[:8])
    lm.train(data=write_rows("all.jsonl", texts), out="parent", overrides=OVERRIDES, devices=1)
    return texts


def held_out(run):
    return [row["text"] for row in lm.inspect(run, split="validation", limit=None)]


@pytest.mark.slow
@pytest.mark.parametrize("start", [{"branch": "parent/checkpoints/2"}, {"init": "parent"}])
def test_a_run_on_part_of_its_parents_text_validates_on_what_neither_has_seen(
    parent, start, monkeypatch
):
    settings = {"data": "part.jsonl", "out": "child", "overrides": {"train.steps": 6}, "devices": 1}
    lm.train(**start, **settings, stop_at=4)
    assert held_out("child") == held_out("parent")
    assert sorted(row["text"] for row in lm.inspect("child", split="train")) == sorted(parent[:8])

    monkeypatch.setenv("LM_CACHE", "emptied")
    for run in ("parent", "child"):
        shutil.rmtree(RunFolder(Path(run)).record().corpus["store"])
    assert lm.train(**start, **settings).step == 6
    scores = lm.score("child", write_rows("more.jsonl", parent[10:12]))
    assert scores["loss"] is None and scores["seen"]["documents"] == 2


@pytest.mark.slow
def test_a_given_set_that_the_parent_was_trained_on_is_refused(parent):
    overrides = {"train.steps": 4, "data.val": str(write_rows("v.jsonl", parent[10:12]))}
    with pytest.raises(UserError, match="was trained on most of the validation text"):
        lm.train(branch="parent/checkpoints/2", data="part.jsonl", overrides=overrides, devices=1)


@pytest.mark.slow
def test_a_branch_never_trains_on_its_folders_validation_file(parent):
    write_rows("set/train.jsonl", parent[:8])
    write_rows("set/validation.jsonl", [parent[10], fresh := prose(150, 99)])
    lm.train(branch="parent/checkpoints/2", data="set", out="b", overrides={"train.steps": 3})
    assert held_out("b") == [fresh]
    assert [row["text"] for row in lm.inspect("b", split="train")] == parent[:8]
    edit_json("b/config.json", "earlier", [])  # as earlier releases wrote it
    assert lm.score("b", write_rows("a.jsonl", parent[12:14]))["loss"] is None


@pytest.mark.slow
def test_a_source_with_no_weight_is_unseen():
    paths = [write(f"{n}.txt", prose(600, n)) for n in range(2)]
    lm.train(data=paths, out="run", overrides=OVERRIDES | {"data.weights": "1,0"}, devices=1)
    assert [lm.score("run", path)["seen"] is None for path in paths] == [False, True]


@pytest.mark.slow
def test_a_branch_does_not_inherit_an_earlier_readers_leak(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lm.data.prepare.separate", lambda sources, *_: sources)
        prepare(write_rows("a.jsonl", [prose(600), prose(600) + " "]), out="store")
        lm.train(data="store", out="old", overrides=OVERRIDES, devices=1)
    edit_json("store/lm-store.json", "reader", 2)
    edit_json("old/config.json", "corpus.reader", 2)
    assert lm.score("old")["loss"] is None
    with pytest.raises(UserError, match="was trained on most of the validation text"):
        lm.train(branch="old/checkpoints/2", overrides={"train.steps": 4}, devices=1)


@pytest.mark.slow
def test_a_score_says_when_the_training_text_can_no_longer_be_known(parent):
    shutil.rmtree(RunFolder(Path("parent")).record().corpus["store"])
    write_rows("all.jsonl", parent[1:])
    assert "all.jsonl are gone" in lm.score("parent", "part.jsonl")["protocol"]["training_text"]
