"""What each release really wrote, in `tests/released/`, opens and goes on as it did there."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import lm
from lm import cli
from lm.data.store.manifest import READER, open_store
from lm.evaluation.folder import ResultsFolder
from lm.reports.evaluation import write_reports
from lm.runs.folder import RunFolder
from lm.training.setup.resolve import resolve_run
from tests.helpers import (
    ROOT,
    column,
    edit_json,
    prose,
    read_rows,
    saved,
    snapshot,
    texts_of,
    write,
)

RELEASED = ROOT / "tests/released"
RUNS = sorted(path.parts[-3:-1] for path in RELEASED.glob("*/*/metrics.jsonl"))
# The first expected.json files name only the data and the overrides.
COMMANDS = {
    "lora": {"preset": "instruct", "init": "muon"},
    "translator": {"preset": "translator"},
    "joined": {"data": "two-sources"},  # Today's reader would split its text in another way.
}


def having(folder):
    return pytest.mark.parametrize(
        "release", sorted(p.parent.name for p in RELEASED.glob(f"*/{folder}"))
    )


@pytest.fixture
def unpack(monkeypatch):
    """Copies a release's files here, with its cache, and returns its expected.json."""

    def copy(release):
        shutil.copytree(RELEASED / release, ".", dirs_exist_ok=True)
        monkeypatch.setenv("LM_CACHE", str(Path("cache").absolute()))
        return json.loads(Path("expected.json").read_text())

    return copy


def command(run, then):
    given = {
        key: then[key] for key in ("preset", "data", "init", "branch", "overrides") if key in then
    }
    return given | COMMANDS.get(run, {}) | {"out": run, "devices": 1}


def test_every_store_and_run_opens_whole_and_nothing_is_written():
    before, stores = snapshot(RELEASED), list(RELEASED.rglob("lm-store.json"))
    for path in stores:
        store = open_store(path.parent)
        assert store.reader < READER and texts_of(store)
    for release, name in RUNS:
        run = RunFolder(RELEASED / release / name)
        then = json.loads((RELEASED / release / "expected.json").read_text())[name]
        assert run.tokenizer().encode("the café sat") == then["ids"]
        step, groups = run.load_newest()
        assert step == run.last_logged() and groups["parameters"] and groups["optimizer"]
    assert len(stores) >= 10 and len(RUNS) >= 16 and snapshot(RELEASED) == before


@having("store")
def test_a_store_holds_its_text(release):
    text = (RELEASED / release / "corpus.txt").read_text("utf-8")
    assert texts_of(open_store(RELEASED / release / "store")) == [text]


def test_a_store_of_labels_has_them():
    stores = map(open_store, (RELEASED / "34ef3a0/cache/stores").iterdir())
    assert [store.labels for store in stores if store.template] == [("good", "bad")]


@pytest.mark.parametrize(("release", "run"), RUNS)
@pytest.mark.slow
def test_a_run_scores_and_resumes_as_in_its_release(unpack, release, run):
    then = unpack(release)[run]
    if "logprob" in then:
        [score] = lm.load(run).score([("the cat", " sat on")])
        assert score.logprob == pytest.approx(then["logprob"], abs=1e-4)
    done = lm.train(**command(run, then))
    np.testing.assert_allclose(column(run, "loss"), then["losses"], atol=1e-4)
    if "val_loss" in then:
        assert done.val_loss == pytest.approx(then["val_loss"], abs=1e-4)


@having("results")
@pytest.mark.slow
def test_results_open_whole_and_their_answers_are_made_again(unpack, release, capsys):
    unpack(release)
    old, predictions = (
        ResultsFolder(Path("results")).read(),
        "results/predictions/muon/nq_open.jsonl",
    )
    rows = read_rows(predictions)
    write_reports(ResultsFolder(Path("results")))
    assert "lambada" in Path("results/report.html").read_text("utf-8")
    new = lm.evaluate("muon", ["lambada", "nq_open"], demo=True, limit=2, out="results")
    assert "Reused" not in capsys.readouterr().err
    assert [row["generation"] for row in read_rows(predictions)] == [r["generation"] for r in rows]
    replaced = json.loads(Path("results/replaced.json").read_text("utf-8"))
    for now, then, kept in zip(new, old, replaced, strict=True):
        assert (now["model"], now["task"]) == (then["model"], then["task"])
        assert now["metrics"] == pytest.approx(then["metrics"], rel=1e-4)
        assert now["protocol"].items() > then["protocol"].items()
        assert (kept["metrics"], kept["protocol"]) == (then["metrics"], then["protocol"])


def test_a_run_keeps_its_store_unless_the_command_asks_for_other_data(unpack):
    then = unpack("34ef3a0")["mixture"]
    corpus = RunFolder(Path("mixture")).record().corpus
    moved = shutil.copytree(Path("cache/stores", Path(corpus["store"]).name), "moved")

    def is_kept(data, **changes):
        overrides = then["overrides"] | {f"data.{key}": value for key, value in changes.items()}
        store = resolve_run("tiny", data, "mixture", None, overrides).own_store()
        return store is not None and store.fingerprint == corpus["fingerprint"]

    assert is_kept(then["data"]) and is_kept(moved)
    assert not is_kept(then["data"][::-1]) and not is_kept(then["data"], extract=True)
    assert not is_kept(moved, val="corpus.txt") and not is_kept(moved, max_tokens=500)
    edit_json("mixture/config.json", "corpus.reader", READER)  # Its text is then read, to compare.
    assert not is_kept(then["data"]) and is_kept(moved)


@pytest.mark.slow
def test_a_run_is_planned_branched_resumed_and_scored_on_its_store_with_the_text_gone(unpack):
    then = unpack("34ef3a0")["mixture"]
    for name in then["data"]:
        Path(name).unlink()
    assert "resume mixture at step 3" in lm.plan(**command("mixture", then))
    for stop_at in (4, None):
        lm.train(branch="mixture/checkpoints/3", out="again", stop_at=stop_at, devices=1)
    np.testing.assert_allclose(column("again", "loss"), then["losses"][3:], atol=1e-4)
    assert RunFolder(Path("again")).record().earlier == [RunFolder(Path("mixture")).record().corpus]
    assert lm.score("again")["loss"] == pytest.approx(then["val_loss"], abs=1e-3)


@pytest.mark.parametrize(("release", "run"), [("6641f10", "joined"), ("8c8992b", "translator")])
@pytest.mark.slow
def test_a_run_whose_tokens_cannot_be_made_again_is_given_a_command_that_works(
    unpack, release, run, monkeypatch
):
    then = unpack(release)[run]
    if run == "translator":
        for path in Path().glob("pairs.*"):
            write(path, path.read_text("utf-8") + prose(2).strip() + "\n")
    before = snapshot(run)
    with pytest.raises(lm.UserError, match=r"store, .* is gone") as refusal:
        lm.train(**command(run, then) | {"data": then.get("data")})

    write("UNSEEN", "".join(f"{prose(2, seed).strip()} {seed}\n" for seed in range(9)))
    monkeypatch.setattr(
        sys, "argv", [*shlex.split(str(refusal.value).splitlines()[-1]), "--devices", "1"]
    )
    monkeypatch.setattr("lm.cli.train.tune_process", lambda cache: None)
    monkeypatch.setattr("lm.cli.after_training.conclude", lambda run: None)
    with pytest.raises(SystemExit) as exit_:
        cli.main()
    branch = RunFolder(Path(f"{run}-from-3"))
    assert exit_.value.code == 0 and column(branch.path, "step") == [4, 5, 6]
    assert branch.record().corpus["reader"] == READER and snapshot(run) == before
    np.testing.assert_equal(
        branch.checkpoints().load(3, ["parameters", "optimizer"]), saved(run)[1]
    )
