"""--mirror, against a real S3 server, and for what needs none, against a folder."""

import os
import shutil
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import lm
from bench.object_store import KEY_ID, SECRET, wait_until
from lm import UserError
from lm.network.buckets import Bucket, storage_at
from lm.network.storage import DiskFolder, Outage
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics
from lm.runs.mirror import uploader
from lm.runs.mirror.contents import MirrorContents
from lm.runs.mirror.writer import MirrorRefused, MirrorWriter
from lm.training.control import mirroring
from tests.helpers import QUICK, as_arguments, finish, prose, saved, snapshot, start, write

SETTINGS = QUICK | {"train.steps": 12, "checkpoint.every": 2, "train.eval_every": 4}


@pytest.fixture(autouse=True)
def corpus(monkeypatch):
    monkeypatch.setattr(uploader, "FIRST_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(uploader, "LONGEST_WAIT_SECONDS", 0.05)
    write("corpus.txt", prose(2000))


def train(mirror=None, out="run", stop_at=None, **changes):
    overrides = SETTINGS | {key.replace("__", "."): value for key, value in changes.items()}
    options = {"overrides": overrides, "devices": 1, "stop_at": stop_at, "mirror": mirror}
    return lm.train(data="corpus.txt", out=out, **options)


def start_training(mirror, settings):
    options = "--data", "corpus.txt", "--out", "run", "--mirror", mirror, "--devices", 1
    return start("lm", "train", *options, *as_arguments(settings))


def wipe(*folders):
    for folder in (*folders, os.environ["LM_CACHE"]):
        shutil.rmtree(folder, ignore_errors=True)


def steps_in(mirror):
    return MirrorContents.of(storage_at(mirror, "")).steps


def everything(folder):
    run = RunFolder(Path(folder))
    times = dict.fromkeys(["tokens_per_second", "data_wait_seconds"])
    return saved(folder), [row | times for row in read_metrics(run.metrics)], run.best()


def test_a_run_resumes_exactly_on_an_empty_disk_and_its_mirror_is_pruned_alike(bucket, gate):
    requests = []
    gate.on_request = requests.append
    train(bucket, out=None, stop_at=5)
    wipe("runs")
    run = train(bucket, out=None).path
    for stop_at in (5, None):  # Stopping adds a validation.
        train(out="alone", stop_at=stop_at)
    np.testing.assert_equal(everything(run), everything("alone"))
    assert [start["step"] for start in RunFolder(run).record().starts] == [0, 5]
    assert steps_in(bucket) == RunFolder(Path("alone")).steps()

    for step in steps_in(bucket):
        sent = [line for line in requests if line.startswith("PUT") and f"s/{step}/" in line]
        assert len(sent) > 5 and sent[-1].endswith("/lm-checkpoint.json")
    own = {name for name in DiskFolder(run).listing() if not name.startswith(".")}
    there = Bucket.at(bucket).listing()
    assert there.keys() == own | {"lm-mirror.json"}
    stored = [*Bucket.at(bucket).read_present(list(there)).values(), *snapshot(run).values()]
    assert not [data for data in stored if KEY_ID.encode() in data or SECRET.encode() in data]


def test_a_mirror_resumes_exactly_after_any_request_that_was_the_last(monkeypatch):
    """Each state that the mirror passes through is kept, as a kill there would have left it."""
    states, writing, remove = [], DiskFolder.writing, DiskFolder.remove
    one_at_a_time = threading.Lock()

    def keep_state():
        states.append(shutil.copytree("mirror", f"states/{len(states)}"))

    @contextmanager
    def writing_and_keeping(self, name):
        with one_at_a_time:
            with writing(self, name) as path:
                yield path
            keep_state()

    def removing_and_keeping(self, names):
        for name in names:
            remove(self, [name])
            keep_state()

    lr = {"optimizer__learning_rate": 0.3, "train__eval_every": 2, "checkpoint__keep": 1}
    with monkeypatch.context() as patch:
        patch.setattr(DiskFolder, "writing", writing_and_keeping)
        patch.setattr(DiskFolder, "remove", removing_and_keeping)
        for stop_at in (4, 8, None):
            train("mirror", stop_at=stop_at, **lr)
    newest = [max(steps_in(state), default=0) for state in states]
    assert newest == sorted(newest) and len(set(newest)) > 3
    for state in states:
        run = RunFolder(Path(state))
        for step in steps_in(state):
            assert run.checkpoints().load(step, ["parameters"]) and run.last_logged() >= step
    turns = [n for n in range(1, len(states)) if newest[n] != newest[n - 1]]
    for n in {0, turns[0] - 1, turns[0], turns[1] - 1, turns[1] + 2, turns[-1]}:
        train(states[n], out=f"from-{n}", **lr)
        np.testing.assert_equal(everything(f"from-{n}"), everything("run"))


def test_an_outage_stops_no_step_and_the_command_waits_for_the_last_save(bucket, gate):
    train(bucket, stop_at=2)
    gate.is_open = False
    process = start_training(bucket, SETTINGS)
    wait_until(Path("run/outcome.json").exists, "the run to end")
    assert any("the mirror is behind" in line for line in process.stderr)
    assert process.poll() is None
    gate.is_open = True
    finish(process)
    assert steps_in(bucket)[-1] == 12 and "outcome.json" in Bucket.at(bucket).listing()


def test_a_command_whose_last_save_never_arrives_fails_and_the_same_one_uploads_it(monkeypatch):
    def away(*_):
        raise Outage("Could not reach it.")

    train("mirror", stop_at=2)
    monkeypatch.setattr(mirroring, "SECONDS_OF_PATIENCE", 0)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="last save is not in"):
        patch.setattr(DiskFolder, "upload", away)
        train("mirror")
    assert steps_in("mirror") == [2] and RunFolder(Path("run")).steps()[-1] == 12
    train("mirror")
    assert steps_in("mirror") == RunFolder(Path("run")).steps()


def test_an_empty_disk_does_not_start_anew_in_an_outage(bucket, gate):
    gate.is_open = False
    with pytest.raises(UserError, match="cannot tell whether the run has begun"):
        train(bucket)
    assert not Path("run").exists()


def test_a_preempted_run_uploads_the_step_that_it_stops_at(bucket):
    process = start_training(bucket, SETTINGS | {"train.steps": 10**5, "checkpoint.every": 10**5})
    wait_until(lambda: RunFolder(Path("run")).last_logged() > 5, "a few steps")
    process.terminate()
    finish(process, 128 + signal.SIGTERM)
    assert steps_in(bucket)[-1] == RunFolder(Path("run")).last_logged()


def test_a_checkpoint_that_is_pruned_during_its_upload_still_arrives_whole(monkeypatch):
    upload, has_ended, first = DiskFolder.upload, Path("run/outcome.json").exists, []

    def slowly(self, path, name):
        first.append(self.path.name)
        wait_until(has_ended, "the run to end")
        upload(self, path, name)
        if name == "lm-checkpoint.json" and self.path.name == first[0]:
            assert not Path("run/checkpoints", first[0]).exists()
            RunFolder(Path("mirror")).checkpoints().load(int(first[0]), ["optimizer"])

    monkeypatch.setattr(DiskFolder, "upload", slowly)
    train("mirror", train__steps=40, checkpoint__keep_best=False)
    assert int(first[0]) < 38 and steps_in("mirror") == [38, 40]


def test_a_new_machine_keeps_the_mirrors_checkpoints_that_it_did_not_fetch():
    train("mirror", stop_at=8, checkpoint__keep="all")
    wipe("run")
    train("mirror")
    assert steps_in("mirror") == [2, 4, 6, 8, 10, 12]
    assert 2 not in RunFolder(Path("run")).steps()


def test_a_damaged_checkpoint_in_the_mirror_is_passed_over_and_then_replaced(capsys):
    train("mirror", stop_at=6)
    largest = max(Path("mirror/checkpoints/6").rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    wipe("run")
    train("mirror", stop_at=6)
    assert "mirror/checkpoints/6 is damaged" in capsys.readouterr().err
    wipe("run")
    train("mirror")
    assert "Restored step 6" in capsys.readouterr().err
    train(out="alone")
    np.testing.assert_equal(saved("run"), saved("alone"))


def test_a_checkpoint_that_outlasted_pruning_is_restored_too():
    """The last good one before a spike is kept so, and the run must still be able to name it."""
    train("mirror", stop_at=2, checkpoint__keep_best=False)
    Path("run/checkpoints/2").chmod(0o555)
    train("mirror", stop_at=8, checkpoint__keep_best=False)
    train("mirror", out="elsewhere", stop_at=8, checkpoint__keep_best=False)
    assert RunFolder(Path("elsewhere")).steps() == steps_in("mirror") == [2, 6, 8]


def test_a_checkpoint_that_was_damaged_on_the_disk_does_not_replace_its_copy(capsys):
    train("mirror", stop_at=6)
    before = snapshot("mirror/checkpoints/4")
    max(Path("run/checkpoints/4").rglob("d/*"), key=lambda p: p.stat().st_size).write_bytes(b"x")
    train("mirror", stop_at=6)
    assert "is damaged, so it is not uploaded" in capsys.readouterr().err
    assert snapshot("mirror/checkpoints/4") == before


def test_a_mirror_whose_disk_is_unmounted_for_a_while_is_not_begun_again():
    train(stop_at=2)
    writer = MirrorWriter(DiskFolder(Path("mirror")), RunFolder(Path("run")), ())
    writer.claim()
    train(stop_at=4)
    writer.update(None)
    Path("mirror").rename("away")
    with pytest.raises(UserError, match="is missing"):
        writer.update(None)
    Path("away").rename("mirror")
    writer.update(None)
    assert steps_in("mirror") == [2, 4]


def test_a_disk_that_is_behind_its_mirror_catches_up():
    train("mirror", stop_at=2)
    train("mirror", out="elsewhere", stop_at=10)
    train("mirror")
    assert [start["step"] for start in RunFolder(Path("run")).record().starts] == [0, 2, 10]


def test_another_runs_mirror_is_never_written_over():
    train("mirror", stop_at=2)
    train(out="twin", stop_at=4)
    write("notes/a.txt", "Someone's notes.")
    before = snapshot("mirror")
    with pytest.raises(UserError, match="the mirror of another run"):
        train("mirror", out="twin")
    with pytest.raises(UserError, match=r"train.seed was 0 and is now 1.*another --mirror"):
        train("mirror", out="new", train__seed=1)
    with pytest.raises(UserError, match="not empty and is no run"):
        train("notes", out="newer")
    with pytest.raises(UserError, match="must lie outside"):
        train("run/copy")
    assert snapshot("mirror") == before


def test_a_run_that_has_yet_to_save_holds_its_mirror_against_other_commands(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lm.training.control.trainer.Trainer.batches", lambda _: 1 / 0)
        train("mirror")
    wait_until(lambda: not any("_keep_updating" in t.name for t in threading.enumerate()), "it")
    with pytest.raises(UserError, match="the mirror of another run"):
        train("mirror", out="other", train__seed=1)
    assert train("mirror", out="again").step == 12


def test_a_command_stops_writing_once_another_has_taken_its_mirror_over():
    train("mirror", stop_at=2)
    old = MirrorWriter(DiskFolder(Path("mirror")), RunFolder(Path("run")), ())
    old.claim()
    train("mirror", out="elsewhere", stop_at=4)
    train(stop_at=8)
    before = snapshot("mirror")
    with pytest.raises(MirrorRefused, match="has taken over"):
        old.update(None)
    assert snapshot("mirror") == before


def test_two_hosts_resume_from_a_mirror(bucket, own_ports):
    def on_both(*options):
        common = ["train", "--data", "corpus.txt", "--devices", 1, *as_arguments(SETTINGS)]
        common += ["--coordinator", f"127.0.0.1:{own_ports + 20}", "--hosts", 2, *options]
        for process in [start("lm", *common, "--host-id", host) for host in range(2)]:
            finish(process)

    on_both("--out", "run", "--mirror", bucket, "--stop-at", 6)
    shutil.move("run", "alone")
    on_both("--out", "run", "--mirror", bucket)
    on_both("--out", "alone")
    np.testing.assert_equal(everything("run"), everything("alone"))
    assert [start["step"] for start in RunFolder(Path("run")).record().starts] == [0, 6]
    assert steps_in(bucket)[-1] == 12
