import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.data.batches import Batches
from lm.experiments.histories import by_seed, read_histories
from lm.reports.curves import curve, draw_curves, fork
from lm.runs.folder import RunFolder
from lm.training.setup.corpus import corpus_for
from lm.training.setup.resolve import resolve_run
from tests.helpers import QUICK, column, edit_json, prose, saved, snapshot, train_quickly, write

pytestmark = pytest.mark.slow

PARENT = {"model.dropout": 0.1, "checkpoint.every": 3, "optimizer.decay_fraction": 0}
FORK = "parent/checkpoints/3"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write("corpus.txt", prose(150))
        train_quickly("parent", **PARENT)
    return folder


@pytest.fixture(autouse=True)
def parent(trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def branch(out="branch", start=FORK, devices=1, data=None, stop_at=None, **overrides):
    given = {"data": data, "overrides": overrides, "devices": devices, "stop_at": stop_at}
    return lm.train(branch=start, out=out, **given)


def test_with_nothing_changed_it_follows_its_parent_bit_for_bit_and_resumes_without_it():
    before, expected, losses = snapshot("parent"), saved("parent"), column("parent", "loss")
    run = RunFolder(branch(out=None, stop_at=4).path)
    assert run.path == Path("parent-from-3") and snapshot("parent") == before
    ours, theirs = run.record(), RunFolder(Path("parent")).record()
    assert (ours.parent.id, ours.parent.step) == (theirs.id, 3) and ours.id != theirs.id
    with pytest.raises(lm.UserError, match=r"branched from .*parent at step 3"):
        branch(run.path, "parent/checkpoints/6")
    shutil.rmtree("parent")
    branch(out=None, stop_at=5)
    lm.train(out=run.path, devices=1)
    assert column(run.path, "step") == [4, 5, 6] and column(run.path, "loss") == losses[3:]
    np.testing.assert_equal(saved(run.path), expected)


def test_it_follows_on_another_layout_from_the_parents_own_command():
    layout = {"parallel.mode": "mesh", "parallel.tensor": 2, "train.scan": True}
    settings = QUICK | PARENT | layout
    lm.train("tiny", data="corpus.txt", branch=FORK, out="b", overrides=settings, devices=4)
    np.testing.assert_allclose(column("b", "loss"), column("parent", "loss")[3:], atol=1e-5)


def test_a_cooldown_falls_from_the_parents_rate_and_the_report_draws_it_from_the_fork(capsys):
    cooldown = {"train.steps": 7, "optimizer.decay_steps": 4, "train.batch_size": 2}
    plan = lm.plan(branch=FORK, overrides=cooldown)
    assert plan.figures["tokens"] == 4 * 2 * 16 and "Warning: the new schedule" not in plan
    branch(**cooldown)
    assert "from step 3 of" in capsys.readouterr().err
    peak = column("parent", "learning_rate")[2]
    assert column("branch", "learning_rate") == pytest.approx([peak * n / 4 for n in (4, 3, 2, 1)])

    groups = by_seed(read_histories([Path("parent"), Path("branch")]))
    assert curve(groups[1], "loss", "tokens").x.tolist() == [3 * 64 + 32 * n for n in (1, 2, 3, 4)]
    for axis in ("steps", "tokens", "time"):
        line = curve(groups[0], "loss", axis)
        start = fork(groups[1], groups, "loss", axis)
        assert start == pytest.approx(
            (line.x[2], line.mean[2]), rel=0.5 if axis == "time" else 1e-9
        )
        assert curve(groups[1], "loss", axis).x[0] > start[0]
    assert [3, 4] in [list(x.get_xdata()) for x in draw_curves(groups, "steps").axes[0].lines]
    assert "from parent at step 3" in lm.report(["parent", "branch"]).read_text("utf-8")
    lm.export("branch", "exported")
    assert "320 tokens" in Path("exported/README.md").read_text("utf-8")


def test_it_keeps_its_place_in_the_same_data_and_starts_other_data_from_the_first(monkeypatch):
    read, drawn = Batches._batch, []

    def noting(self, examples, draws, rows):
        drawn.extend(draws.tolist() if "validation" not in self.dataset.fingerprint else [])
        return read(self, examples, draws, rows)

    monkeypatch.setattr(Batches, "_batch", noting)
    branch(**{"train.batch_size": 2, "checkpoint.every": 1})
    assert drawn == list(range(12, 18))
    branch("twig", "branch/checkpoints/5", **{"train.batch_size": 4})
    assert drawn[6:] == list(range(16, 20))
    for stop_at in (4, 6):
        branch("other", data=write("other.txt", prose(150, seed=1)), stop_at=stop_at)
    assert drawn[10:] == list(range(12))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"model.width": 32}}, r"keeps its parent's model\.width"),
        ({"overrides": {"optimizer.name": "adamw"}}, r"keeps its parent's optimizer\.name"),
        ({"overrides": {"data.tokenizer": "char"}}, r"keeps its parent's data\.tokenizer"),
        ({"init": "parent"}, r"keeps its parent's train\.init"),
        ({"preset": "small"}, "did not come from small"),
        ({"branch": "parent/checkpoints/6"}, "begin at step 6 and end at"),
        ({"branch": "parent"}, "is a whole run. It has: 3, 6"),
        ({"branch": "parnet/checkpoints/3"}, "does not exist"),
        ({"overrides": {"optimizer.decay_steps": 9}}, "only 3 steps. Set train.steps=12"),
        ({"out": "parent/checkpoints/9"}, "an --out outside"),
        ({"branch": "parent/checkpoints/4"}, "It has: 3, 6"),
        ({"branch": "corpus.txt"}, "--branch needs a checkpoint"),
        ({"out": "parent"}, "that is no branch"),
        ({"stop_at": 2}, "--stop-at must be beyond step 3"),
    ],
)
def test_what_a_branch_cannot_be_is_refused(arguments, message):
    before = snapshot(".")
    with pytest.raises(lm.UserError, match=message):
        lm.train(**{"branch": FORK, "out": "branch", "devices": 1} | arguments)
    assert snapshot(".") == before


def test_text_that_has_changed_must_be_named_and_a_rate_that_jumps_is_warned_of():
    write("corpus.txt", prose(150, seed=1))
    with pytest.raises(lm.UserError, match=r"has changed.*--data"):
        branch()
    edit_json("parent/config.json", "corpus.store", "gone")
    with pytest.raises(lm.UserError, match=r"are gone.*corpus\.txt.*train\.new_text=true.*--val"):
        branch(data="corpus.txt")
    for way_on in ({"train.new_text": True}, {"data.val": str(write("val.txt", prose(30, 2)))}):
        assert corpus_for(resolve_run(None, "corpus.txt", "b", None, way_on, FORK), int).validation
    Path("corpus.txt").rename("moved.txt")
    with pytest.raises(lm.UserError, match=r"matches corpus\.txt\. That is the text of .*parent"):
        lm.plan(branch=FORK)
    edit_json("parent/config.json", "optimizer.decay_fraction", 1)
    assert "from 50% of its peak to 97%" in lm.plan(
        branch=FORK, data="moved.txt", overrides={"train.steps": 100}
    )
