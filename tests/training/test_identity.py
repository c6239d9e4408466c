"""What does not belong to a run is named and left alone, and nothing of the user's is lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.runs.folder import RunFolder
from lm.runs.metrics import MetricsLog
from lm.tokenizer.bpe import character_tokenizer
from lm.training.control.trainer import Trainer
from lm.training.setup.resume import saved_step
from tests.helpers import (
    GPT2,
    ROOT,
    column,
    edit_json,
    prose,
    random_run,
    read_rows,
    saved,
    snapshot,
    write,
    write_rows,
)
from tests.helpers import train_quickly as train


@pytest.fixture(autouse=True)
def corpus():
    write("corpus.txt", prose(150))


def test_a_run_whose_checkpoints_are_gone_is_refused_with_nothing_changed():
    train(stop_at=2)
    shutil.move("run/checkpoints", "elsewhere")
    before, folder = snapshot("run"), Path("run/checkpoints")
    for make, message in (
        (lambda: None, "trained to step 2, and its checkpoints are gone"),
        (lambda: folder.symlink_to("unmounted"), "link to nothing"),
        (lambda: (folder.unlink(), folder.mkdir()), "checkpoints are gone"),
    ):
        make()
        for seed in (0, 1):
            with pytest.raises(lm.UserError, match=message):
                train(train__seed=seed)
        assert snapshot("run") == before


@pytest.mark.slow
def test_a_run_that_was_killed_before_its_first_save_starts_again_and_only_as_itself(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "save", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train()
    losses, before = column("run", "loss"), snapshot("run")
    with pytest.raises(lm.UserError, match=r"train\.seed was 0"):
        train(train__seed=1)
    assert snapshot("run") == before
    assert train().step == 6 and column("run", "loss") == losses


@pytest.mark.slow
def test_another_runs_checkpoint_is_passed_over_and_pushes_nothing_out(capsys):
    settings = {"checkpoint.every": 2, "checkpoint.keep": 1}
    train("twin", **settings | {"checkpoint.keep": "all"})  # Only its id differs.
    train(stop_at=2, **settings)
    shutil.copytree("twin/checkpoints/6", "run/checkpoints/6")
    theirs = sorted(snapshot("run/checkpoints/6").values())
    assert saved("run")[0] == 2
    with pytest.raises(lm.UserError, match="foreign"):
        lm.load("run/checkpoints/6")
    capsys.readouterr()

    train(stop_at=4, **settings)
    said = capsys.readouterr().err
    assert "run/checkpoints/6 is foreign" in said and "Resuming run, at step 2" in said
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["4", "6"]
    train(**settings)
    [aside] = Path("run/checkpoints").glob("6.foreign-*")
    assert sorted(snapshot(aside).values()) == theirs and RunFolder(Path("run")).steps() == [6]
    np.testing.assert_equal(saved("run"), saved("twin"))


def refusals(model):
    for use in (lambda: lm.load(model), lambda: lm.export(model, "exported")):
        with pytest.raises(lm.UserError) as refusal:
            use()
        yield str(refusal.value)


def test_another_shape_tokenizer_or_step_is_never_sampled_or_exported():
    letters = character_tokenizer(["abc"])
    random_run("run", GPT2.model_copy(update={"layers": 1}), letters)
    random_run("deeper", GPT2, letters)
    random_run("other", GPT2.model_copy(update={"layers": 1}), character_tokenizer(["xyz"]))
    for source, message in (("deeper", "model.layers is 2"), ("other", "another tokenizer")):
        shutil.copytree(f"{source}/checkpoints/1", "run/checkpoints/2")
        for model in ("run", "run/checkpoints/2"):
            assert all(message in refusal for refusal in refusals(model))
        shutil.rmtree("run/checkpoints/2")
    shutil.copytree("run/checkpoints/1", "run/checkpoints/3")
    assert all("holds step 1" in refusal for refusal in refusals("run/checkpoints/3"))
    shutil.copy("other/lm-tokenizer.json", "run")
    assert all("lm-tokenizer.json is not the tokenizer" in r for r in refusals("run"))
    assert not Path("exported").exists()


@pytest.mark.slow
def test_format_1_is_told_apart_by_its_shapes_and_its_step(capsys):
    shutil.copytree(ROOT / "tests/released/8f5e2ec", ".", dirs_exist_ok=True)
    run, then = RunFolder(Path("muon")), json.loads(Path("expected.json").read_text())["muon"]
    own = run.steps()
    shutil.copytree(run.checkpoint(own[-1]), run.checkpoint(50))
    assert run.load_newest()[0] == own[-1] and "50 is foreign" in capsys.readouterr().err
    shutil.copytree(f"adamw/checkpoints/{own[-1]}", run.checkpoint(60))
    assert all("foreign" in refusal for refusal in refusals("muon"))

    settings = then["overrides"] | {"checkpoint.keep": "all"}
    lm.train("tiny", data=then["data"], out="muon", overrides=settings, devices=1)
    np.testing.assert_allclose(column("muon", "loss"), then["losses"], atol=1e-4)
    shutil.move(run.checkpoint(50), run.checkpoint(5))
    assert run.steps()[: len(own)] == own and run.steps()[-1] == 6
    assert set(run.checkpoints().listed()) - set(run.steps()) == {5, 60}


def test_a_run_that_did_not_record_whether_it_saved_is_never_started_again_in_place():
    shutil.copytree(ROOT / "tests/released/8f5e2ec/muon", "old")
    shutil.move("old/checkpoints", "elsewhere")
    with pytest.raises(lm.UserError, match="checkpoints are gone"):
        saved_step(RunFolder(Path("old")))


def test_a_tokenizer_that_stands_alone_in_the_folder_is_not_written_over():
    character_tokenizer(["abc"]).save(Path("run"))
    before = Path("run/lm-tokenizer.json").read_bytes()
    with pytest.raises(lm.UserError, match="holds another tokenizer"):
        train()
    assert Path("run/lm-tokenizer.json").read_bytes() == before


@pytest.mark.slow
def test_a_lost_best_json_does_not_cost_the_best_checkpoint(monkeypatch):
    validate, losses = Trainer.validate, {2: 1.0, 4: 2.0, 6: 3.0}
    monkeypatch.setattr(
        Trainer,
        "validate",
        lambda self, *a, **o: validate(self, *a, **o) | {"val_loss": losses[self.step]},
    )
    train(stop_at=4, train__eval_every=2, checkpoint__keep=1)
    Path("run/best.json").unlink()
    train(train__eval_every=2, checkpoint__keep=1)
    assert RunFolder(Path("run")).steps() == [2, 6]


@pytest.mark.parametrize(
    ("logged", "kept"),
    [
        ([1, 2, 73, 4, 5], [1, 2, 73, 4, 5]),
        ([1, 2, 73, 4, 5, 6, 7], [1, 2, 73, 4, 5]),
        ([1, 2, 3, 4, 73], [1, 2, 3, 4, 73]),
        ([1, 6, 3, 4, 5, 6], [1, 6, 3, 4, 5]),
        ([1, "two", None, 4, 5, 6], [1, "two", None, 4, 5]),
        ([6, 7], []),
        ([4, 5, "six", 7, 8], [4, 5, "six"]),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "", "\r\n"])
def test_resuming_drops_only_the_rows_that_were_never_saved(logged, kept, ending):
    path = write(
        "log",
        "\n".join(f'{{"step": {step!r}}}' for step in logged)
        .replace("'", '"')
        .replace("None", "null")
        + ending,
    )
    log = MetricsLog(path, 5)
    log.record({"step": 6, "loss": 1})
    log.record({"step": 6, "val_loss": 2})
    log.close()
    assert read_rows(path) == [*({"step": n} for n in kept), {"step": 6, "loss": 1, "val_loss": 2}]


@pytest.mark.slow
def test_a_bad_row_is_named_and_the_others_are_reported(trained_run, capsys):
    shutil.copytree(trained_run, "run")
    rows = read_rows("run/metrics.jsonl")
    write_rows("run/metrics.jsonl", [*rows[:-1], rows[-1] | {"val_loss": "low"}])
    lm.export("run", "exported")
    assert "Line 40 of " in (said := capsys.readouterr().err) and "val_loss is 'low'" in said
    edit_json("run/config.json", "starts.0.devices", [])
    assert "39 of 40" in lm.report("run").read_text("utf-8")


@pytest.mark.slow
def test_a_series_outlives_a_command_that_does_not_repeat_how_many_to_keep():
    train(stop_at=3, checkpoint__every=1, checkpoint__keep="all")
    train(stop_at=4)
    train()
    assert RunFolder(Path("run")).steps() == [1, 2, 3, 4, 6]


def test_rows_that_an_edit_has_joined_are_not_taken_for_one_that_a_kill_cut_short():
    path = write("log", joined := '{"step": 1}\r{"step": 2}\r')
    MetricsLog(path, 2)
    assert path.read_bytes() == f"{joined}\n".encode()
