"""What each release really wrote, in `tests/released/`, opens and goes on as it did there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.data.store.manifest import open_store
from lm.reports.evaluation import write_reports
from lm.tokenizer.stored import load_tokenizer
from lm.zeroshot.folder import ResultsFolder
from tests.helpers import ROOT, column, prepare, read_rows, texts_of

RELEASES = sorted(path.parent.name for path in ROOT.glob("tests/released/*/store"))
runs = pytest.mark.parametrize("run", ["muon", "adamw"])
with_two_sources = pytest.mark.parametrize("expected", ["6641f10"], indirect=True)
with_examples = pytest.mark.parametrize("expected", ["02684ca"], indirect=True)


@pytest.fixture(params=RELEASES, autouse=True)
def expected(request):
    shutil.copytree(ROOT / "tests/released" / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_store_opens_and_is_what_the_same_text_gives_today():
    old, new = open_store(Path("store")), prepare("corpus.txt", tokenizer="bpe:280")
    assert texts_of(old) == [Path("corpus.txt").read_text("utf-8")]
    assert (new.fingerprint, new.tokenizer) == (old.fingerprint, old.tokenizer)
    assert old.key in (new.key, prepare("corpus.txt", tokenizer="bpe:280", recipe=1).key)


@with_examples
def test_a_store_of_examples_opens_and_is_what_the_same_pairs_give_today():
    old = open_store(Path("examples"))
    new = prepare(pairs=("pairs.source", "pairs.target"), tokenizer="muon")
    assert (new.key, new.fingerprint, new.template) == (old.key, old.fingerprint, old.template)


@with_examples
@pytest.mark.slow
def test_a_lora_run_finds_its_base_and_resumes(expected):
    test_a_run_and_its_tokenizer_open(expected, "lora")
    then = expected["lora"]
    done = lm.train("instruct", init="muon", out="lora", overrides=then["overrides"], devices=1)
    np.testing.assert_allclose(column("lora", "loss"), then["losses"], atol=1e-4)
    assert done.val_loss == pytest.approx(then["val_loss"], abs=1e-4)


@pytest.mark.parametrize("expected", ["8c8992b"], indirect=True)
@pytest.mark.slow
def test_a_translator_opens_and_resumes(expected):
    test_a_run_and_its_tokenizer_open(expected, "translator")
    then = expected["translator"]
    lm.train("translator", out="translator", overrides=then["overrides"], devices=1)
    np.testing.assert_allclose(column("translator", "loss"), then["losses"], atol=1e-4)


@with_two_sources
def test_a_store_of_several_sources_keeps_its_split_when_its_command_is_repeated(capsys):
    old = open_store(Path("two-sources"))
    assert prepare("corpus.txt", "more", out="two-sources").fingerprint == old.fingerprint
    assert "an earlier release made two-sources" in capsys.readouterr().err
    assert prepare("corpus.txt", "more", recipe=1).fingerprint == old.fingerprint
    assert prepare("corpus.txt", "more").fingerprint != old.fingerprint
    assert len(prepare("corpus.txt", "more", out="two-sources", tokenizer="char").by_source()) == 2


@with_two_sources
@pytest.mark.slow
def test_a_run_on_several_sources_keeps_its_split_and_batches(expected):
    test_a_run_resumes_to_the_losses_that_its_release_reached(expected, "joined")
    assert lm.score("joined")["loss"] == pytest.approx(expected["joined"]["val_loss"], abs=1e-4)


@runs
def test_a_run_and_its_tokenizer_open(expected, run):
    assert load_tokenizer(Path(run)).encode("the café sat") == expected[run]["ids"]
    [score] = lm.load(run).score([("the cat", " sat on")])
    assert score.logprob == pytest.approx(expected[run]["logprob"], abs=1e-4)


@runs
@pytest.mark.slow
def test_a_run_resumes_to_the_losses_that_its_release_reached(expected, run):
    then = expected[run]
    done = lm.train("tiny", data=then["data"], out=run, overrides=then["overrides"], devices=1)
    assert column(run, "step") == [1, 2, 3, 4, 5, 6]
    np.testing.assert_allclose(column(run, "loss"), then["losses"], atol=1e-4)
    assert done.val_loss == pytest.approx(then["val_loss"], abs=1e-4)


@pytest.mark.slow
def test_results_open_and_their_answers_are_reused(capsys):
    old, predictions = (
        ResultsFolder(Path("results")).read(),
        "results/predictions/muon/nq_open.jsonl",
    )
    rows = read_rows(predictions)
    write_reports(ResultsFolder(Path("results")))
    assert "lambada" in Path("results/report.html").read_text("utf-8")
    new = lm.evaluate("muon", ["lambada", "nq_open"], demo=True, limit=2, out="results")
    assert "Reused 4 answers" in capsys.readouterr().err
    assert new == old and read_rows(predictions) == rows


@with_two_sources
@pytest.mark.slow
def test_a_branch_of_such_a_run_keeps_its_split_under_other_paths(expected):
    data = ["./corpus.txt", Path("more").absolute()]
    for stop_at in (4, None):
        lm.train(branch="joined/checkpoints/3", data=data, out="branch", stop_at=stop_at, devices=1)
        data = ["corpus.txt", shutil.copytree("more", f"moved-{stop_at}")]
    np.testing.assert_allclose(
        column("branch", "loss"), expected["joined"]["losses"][3:], atol=1e-4
    )
