import json
import shutil
import signal
from pathlib import Path
from threading import Event

import numpy as np
import pytest

import lm
from lm.data.batches import Batches
from lm.runs.checkpoints import save
from lm.runs.folder import WHOLE_STATE, RunFolder
from lm.training.control import saver
from lm.training.control.trainer import Trainer
from lm.training.logs.monitor import Monitor
from tests import reference
from tests.helpers import (
    QUICK,
    as_arguments,
    column,
    finish,
    prose,
    saved,
    snapshot,
    start,
    wait_for_steps,
    write,
)
from tests.helpers import train_quickly as train


@pytest.fixture(autouse=True)
def corpus():
    return write("corpus.txt", prose(150))


def test_a_run_learns_and_logs_each_step(trained_run):
    losses = column(trained_run, "loss")
    assert column(trained_run, "step") == list(range(1, 41))
    assert losses[0] == pytest.approx(np.log(257), abs=1e-3) and losses[-1] < losses[0] - 1
    assert min(column(trained_run, "tokens_per_second")) > 0
    assert RunFolder(trained_run).steps() == [20, 40]


def test_the_validation_loss_covers_the_last_tenth_on_any_devices(corpus):
    run = train(devices=4, train__batch_size=3, train__eval_every=4)
    config, parameters = RunFolder(run.path).config().model, saved("run")[1]["parameters"]
    ids = [256, *corpus.read_bytes()]
    held = ids[len(ids) * 9 // 10 :]
    windows = [held[n : n + 17] for n in range(0, len(held) - 1, 16)]
    expected = -np.concatenate([reference.logprobs(config, parameters, w) for w in windows])
    assert run.val_loss == pytest.approx(expected.mean(), abs=1e-5)
    assert column("run", "val_bits_per_byte")[-1] == pytest.approx(expected.mean() / np.log(2))
    assert column("run", "val_tokens") == [None, None, None, len(held) - 1, None, len(held) - 1]


@pytest.mark.slow
def test_resuming_in_a_new_process_is_bit_exact_across_an_epoch(capsys):
    settings = {"model.dropout": 0.1, "train.steps": 20}
    train("whole", **settings)
    assert f"{20 * 4 * 16 / 555:.2f} epochs" in capsys.readouterr().err
    train("parts", stop_at=7, **settings)
    with Path("parts/metrics.jsonl").open("a") as log:  # as a kill would leave it
        log.write('{"step": 8, "loss": 0}\n{"step": 9, "lo')
    arguments = as_arguments(QUICK | settings)
    _, err = finish(start("train.py", *arguments, "--data", "corpus.txt", "--out", "parts"))
    assert "Resuming parts, at step 7" in err
    assert column("parts", "step") == list(range(1, 21))
    assert column("parts", "loss") == column("whole", "loss")
    np.testing.assert_equal(saved("parts"), saved("whole"))


@pytest.mark.slow
def test_a_run_killed_during_its_saves_ends_with_the_same_bits():
    settings = {"model.dropout": 0.1, "train.steps": 30, "train.eval_every": 4}
    train("whole", **settings)
    arguments = as_arguments(QUICK | settings | {"checkpoint.every": 1, "checkpoint.keep": 1})
    for steps in (5, 13):
        process = start("train.py", *arguments, "--data", "corpus.txt", "--out", "killed")
        wait_for_steps(process, "killed", steps)
        while process.poll() is None and not list(Path("killed").glob("checkpoints/.*finished")):
            pass
        process.kill()
        finish(process, status=-signal.SIGKILL)
    train("killed", **settings)
    for name in ("step", "loss", "val_loss"):
        assert column("killed", name) == column("whole", name)
    np.testing.assert_equal(saved("killed"), saved("whole"))


@pytest.mark.slow
def test_a_run_moves_to_another_folder_mode_and_device_count():
    expected = train("one").val_loss
    train("my runs/é", stop_at=2, devices=4, parallel__shard_optimizer=True)
    shutil.move("my runs/é", "moved")
    train("moved", stop_at=4, devices=4, parallel__mode="mesh", parallel__tensor=2)
    assert train("moved", devices=2).val_loss == pytest.approx(expected, abs=1e-4)
    starts = json.loads(Path("moved/config.json").read_text())["starts"]
    assert [(s["step"], len(s["devices"])) for s in starts] == [(0, 4), (2, 4), (4, 2)]
    assert starts[0]["versions"]["numpy"] == np.__version__


@pytest.mark.slow
def test_training_goes_on_during_a_save_and_saves_by_the_clock(monkeypatch):
    write_checksums, record, seen_step_4 = save.write_checksums, Monitor.record_step, Event()

    def slow_disk(*arguments):
        assert seen_step_4.wait(60)
        write_checksums(*arguments)

    def noting(self, step, *values):
        record(self, step, *values)
        if step == 4:
            seen_step_4.set()

    monkeypatch.setattr(save, "write_checksums", slow_disk)
    monkeypatch.setattr(Monitor, "record_step", noting)
    train(checkpoint__every=2)
    train("timed", checkpoint__minutes=1e-9, checkpoint__keep=9)
    assert RunFolder(Path("timed")).steps() == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_state_that_is_too_large_to_copy_is_saved_before_the_next_step_changes_it(monkeypatch):
    train("copied", checkpoint__every=3)
    monkeypatch.setattr(saver, "LARGEST_COPY_BYTES", 0)
    train(checkpoint__every=3)
    ours, copied = (RunFolder(Path(name)).checkpoints() for name in ("run", "copied"))
    np.testing.assert_equal(ours.load(3, WHOLE_STATE), copied.load(3, WHOLE_STATE))


def test_a_save_that_fails_is_reported_and_leaves_the_one_before(monkeypatch):
    write_json = save.write_json

    def full_at_the_second(path, value):
        if path.parent.resolve().name == "4":
            raise OSError(28, "No space left on device")
        write_json(path, value)

    monkeypatch.setattr(save, "write_json", full_at_the_second)
    with pytest.raises(lm.UserError, match="No space"):
        train(checkpoint__every=2, checkpoint__keep=1)
    assert saved("run")[0] == 2


@pytest.mark.slow
def test_the_best_is_kept_and_early_stopping_returns_to_it(monkeypatch):
    validate, losses = Trainer.validate, {2: 3.0, 4: 1.0, 6: 2.0, 8: 1.5, 10: 0.5}
    monkeypatch.setattr(
        Trainer,
        "validate",
        lambda self, *a, **o: validate(self, *a, **o) | {"val_loss": losses[self.step]},
    )
    settings = {"train.steps": 10, "train.eval_every": 2, "checkpoint.keep": 1}
    train(stop_at=6, train__patience=2, **settings)
    run = train(train__patience=2, **settings)
    assert run == lm.Run(Path("run"), step=8, val_loss=1.0, best_step=4)
    assert RunFolder(run.path).steps() == [4, 8]
    scores = [
        lm.load(f"run/{part}").score([("a", "b")])
        for part in ("", "checkpoints/4", "checkpoints/8")
    ]
    assert scores[0] == scores[1] != scores[2]
    before = snapshot("run")
    assert train(train__patience=2, **settings | {"train.steps": 20}) == run
    assert snapshot("run") == before
    assert train(train__patience=3, **settings) == lm.Run(Path("run"), step=10, val_loss=0.5)
    assert RunFolder(run.path).steps() == [10]


@pytest.mark.slow
def test_a_different_run_is_refused_and_a_longer_one_continues(corpus, capsys):
    first = train()
    before = snapshot("run")
    for key, value in {
        "model.width": 32,
        "train.seed": 1,
        "train.batch_size": 2,
        "optimizer.name": "adamw",
        "data.tokenizer": "char",
        "train.steps": 5,
    }.items():
        with pytest.raises(lm.UserError, match=f"different run.*{key}"):
            train(**{key: value})
    text = corpus.read_text()
    write(corpus, "X" + text[1:])
    with pytest.raises(lm.UserError, match=r"different run.*corpus") as refusal:
        train()
    old_store = str(refusal.value).split("--data ")[-1].removesuffix(".")
    shutil.copytree("run", "copy")
    assert lm.train(data=old_store, out="copy", overrides=QUICK).val_loss == first.val_loss
    write(corpus, text)
    assert train() == first and snapshot("run") == before

    assert train(train__steps=8, checkpoint__every=1).step == 8
    assert "recomputed schedule" in capsys.readouterr().err
    assert RunFolder(Path("run")).steps() == [7, 8]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_passed_over_and_never_written_over(capsys):
    expected = train(checkpoint__every=3).val_loss
    shutil.rmtree("run/checkpoints/6/optimizer")
    assert train(checkpoint__every=3).val_loss == expected
    assert "checkpoints/6 is damaged" in capsys.readouterr().err
    assert len(list(Path("run/checkpoints").glob("6.damaged*"))) == 1

    for step in (3, 6):
        shutil.rmtree(f"run/checkpoints/{step}/parameters")
    before = snapshot("run")
    with pytest.raises(lm.UserError, match="no intact checkpoint"):
        train(checkpoint__every=3)
    assert snapshot("run") == before


@pytest.mark.parametrize("steps", [3, 9])
@pytest.mark.slow
def test_an_evaluation_that_fails_loses_no_step(monkeypatch, steps):
    monkeypatch.setattr(Batches, "in_order", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(train__steps=steps, train__eval_every=3, checkpoint__every=1000)
    assert saved("run")[0] == 3 and column("run", "step") == [1, 2, 3]


@pytest.mark.parametrize("bad_steps", [{5}, set(range(5, 20))], ids=["once", "repeatedly"])
def test_non_finite_steps(monkeypatch, bad_steps):
    at = Batches.for_step

    def poisoned(self, step, rows):
        batch = at(self, step, rows)
        return batch | {"inputs": batch["inputs"] + 999} if step in bad_steps else batch

    monkeypatch.setattr(Batches, "for_step", poisoned)
    if len(bad_steps) > 1:
        with pytest.raises(lm.UserError, match=r"diverged.*lower learning"):
            train(train__steps=20, checkpoint__every=6)
    else:
        train()
    assert column("run", "skipped")[3:5] == [None, True]
    assert all(np.isfinite(array).all() for array in saved("run")[1]["parameters"].values())


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_a_signal_saves_and_the_folder_is_locked_meanwhile(sent, status):
    arguments = as_arguments(QUICK | {"train.steps": 10**6, "checkpoint.every": 10**6})
    process = start("train.py", *arguments, "--data", "corpus.txt", "--out", "run")
    try:
        wait_for_steps(process, "run", 1)
        with pytest.raises(lm.UserError, match="Another command"):
            train()
    finally:
        process.send_signal(sent)
    _, err = finish(process, status)
    assert f"saved at step {saved('run')[0]}" in err
    assert column("run", "step")[-1] == saved("run")[0]


def test_a_full_disk_is_refused_before_the_first_step(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(lm.UserError, match=r"need [\d,]+ bytes.*1,000 are free"):
        train()


def test_a_folder_of_other_things_is_not_trained_into():
    write("run/config.json", "mine")
    with pytest.raises(lm.UserError, match="is no run"):
        train()
    assert snapshot("run") == {Path("run/config.json"): b"mine"}


@pytest.mark.slow
def test_the_plan_warns_of_memorising(capsys):
    train(train__steps=1000, stop_at=1)
    assert "memorise" in capsys.readouterr().err
