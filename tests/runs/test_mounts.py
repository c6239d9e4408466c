"""The disks that pods have. `mounts.c` makes the system's own calls fail, for TensorStore too."""

import errno
import fcntl
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lm
from lm import locks
from lm.data.store.manifest import open_store
from lm.data.store.shards import ShardWriter
from lm.evaluation.cache import ResponseCache
from lm.files import open_guarded
from lm.runs.checkpoints import save
from lm.runs.folder import RunFolder
from lm.runs.metrics import MetricsLog
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import (
    GPT2,
    QUICK,
    ROOT,
    as_arguments,
    finish,
    ids_of,
    prepare,
    prose,
    random_run,
    save_arrays,
    saved,
    snapshot,
    start,
    texts_of,
    train_quickly,
    wait_for_steps,
    write,
    write_rows,
)


@pytest.fixture
def shim():
    source, library = Path(__file__).with_name("mounts.c"), Path("mounts.so").absolute()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="These mounts are Linux's.")
@pytest.mark.parametrize(
    "faults",
    [
        {"FOLDER_RENAME_ERRNO": errno.EMFILE, "LOCK_ERRNO": errno.ENOSYS},
        {"FOLDER_RENAME_ERRNO": errno.ENOTSUP, "LOCK_ERRNO": errno.ENOLCK},
    ],
    ids=["gcsfuse-and-lustre", "nfs"],
)
def test_a_run_prepares_saves_and_resumes_with_no_folder_renames_and_no_locks(faults, shim):
    mount = {name: str(number) for name, number in faults.items()} | {"LD_PRELOAD": str(shim)}
    probe = "import os; os.mkdir('a'); os.rename('a', 'b')"
    assert subprocess.run([sys.executable, "-c", probe], env=mount, capture_output=True).returncode

    write("corpus.txt", prose(150))
    settings = {"train.steps": 30, "checkpoint.every": 2}
    command = ["train.py", *as_arguments(QUICK | settings), "--data", "corpus.txt", "--out", "run"]
    process = start(*command, **mount)
    wait_for_steps(process, "run", 9)
    process.kill()
    finish(process, status=-signal.SIGKILL)
    assert Path("run", locks.LEASE_FILE).exists()
    damaged = saved("run")[0]
    write(f"run/checkpoints/{damaged}/parameters/_METADATA", "")

    _, err = finish(start(*command, **mount))
    assert f"is now {damaged}.damaged" in err and "Resuming" in err and "Traceback" not in err
    train_quickly("plain", **settings)
    np.testing.assert_equal(saved("run"), saved("plain"))
    finish(start("lm", "export", "run", "exported", **mount))
    assert Path("exported/model.safetensors").exists() and not list(Path().glob(".exported*"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="These mounts are Linux's.")
def test_where_flock_succeeds_for_all_one_command_builds_the_store_and_the_other_waits(shim):
    write_rows("corpus.jsonl", [{"text": prose(40, seed)} for seed in range(3000)])
    command = "lm", "prepare", "corpus.jsonl", "--tokenizer", "bytes", "--out", "store"
    with locks.locked(Path("store")):  # so that both are ready at the same moment
        both = [start(*command, LD_PRELOAD=str(shim), LOCAL_LOCKS="1") for _ in range(2)]
        for process in both:
            assert any("Waiting for another command" in line for line in process.stderr)
    for process in both:
        finish(process)
    store, alone = open_store(Path("store").absolute()), prepare("corpus.jsonl")
    assert ids_of(store.train) == ids_of(alone.train)
    assert ids_of(store.validation) == ids_of(alone.validation)


@pytest.fixture
def local_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)


def test_where_flock_succeeds_for_all_a_second_writer_is_refused_or_waits(local_locks):
    folder, events = Path("run"), []

    def second():
        with locks.locked(folder, wait=True):
            events.append("second")

    waiting = threading.Thread(target=second)
    with locks.locked(folder):
        waiting.start()
        with pytest.raises(lm.UserError, match="Another command"), locks.locked(folder):
            pass
        events.append("first")
    waiting.join()
    assert events == ["first", "second"]


def test_a_killed_commands_lease_is_taken_with_no_wait(capsys):
    program = "import os, pathlib, lm.locks\nwith lm.locks.locked(pathlib.Path('run')): os._exit(0)"
    subprocess.run([sys.executable, "-c", program], env={"PYTHONPATH": str(ROOT)}, check=True)
    assert Path("run", locks.LEASE_FILE).exists()
    with locks.locked(Path("run")):
        assert "Waiting" not in capsys.readouterr().err


def test_a_lease_that_loses_the_race_to_a_bucket_is_not_held(local_locks, monkeypatch, capsys):
    lease = Path("run", locks.LEASE_FILE)
    with locks.locked(Path("other")):
        winner = Path("other", locks.LEASE_FILE).read_text()
    winners = [winner.replace(socket.gethostname(), "another-node")]

    def sync(path, **_):
        if winners:
            write("uploaded", winners.pop()).replace(path)

    monkeypatch.setattr(locks, "sync", sync)
    with locks.locked(Path("run"), wait=True):
        assert "another-node" not in lease.read_text()
    assert "Waiting for another command" in capsys.readouterr().err


@pytest.mark.parametrize("other_count", [3, 30])
@pytest.mark.parametrize("then", ["writes", "ends"])
def test_a_shard_that_a_second_writer_changed_is_refused_and_not_resumed(other_count, then):
    ours, theirs = (ShardWriter(Path(), "a", 257, 0) for _ in range(2))
    for writer, count in ((ours, 10), (theirs, other_count)):
        writer.write(np.arange(count))
        writer.close()
    with pytest.raises(lm.UserError, match=f"has {2 * other_count} bytes, but 20 were written"):
        ours.write(np.arange(5)) if then == "writes" else ours.tokens()
    assert not ShardWriter(Path(), "a", 257, 10).is_intact()


def test_a_resumed_shard_loses_what_was_not_counted_even_if_nothing_is_added():
    path = write("a-00000.tokens", np.arange(10, dtype="<u2").tobytes())
    assert ids_of(ShardWriter(Path(), "a", 257, 4).tokens()) == [0, 1, 2, 3]
    assert path.stat().st_size == 8


@pytest.fixture
def no_locks(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)


def test_with_no_locks_a_live_writer_is_named_and_a_dead_one_on_another_host_expires(no_locks):
    lease = Path("run", locks.LEASE_FILE)
    with locks.locked(Path("run")):
        held = lease.read_text()
        with (
            pytest.raises(lm.UserError, match=r"Another command.*\.lm-lease"),
            locks.locked(Path("run")),
        ):
            pass
    assert not lease.exists()
    write(lease, elsewhere := held.replace(socket.gethostname(), "another-node"))
    assert elsewhere != held
    with locks.locked(Path("run")):
        assert lease.read_text() != elsewhere


def test_what_a_killed_write_left_is_removed_by_the_next_writer():
    ours, theirs = write("run/.config.json.0123abcd.tmp", ""), write("run/.notes.tmp", "")
    with locks.locked(Path("run")):
        assert not ours.exists() and theirs.exists()


def lose_the_lease(folder, monkeypatch):
    """As a process finds it when it wakes, before its heartbeat has."""
    write(Path(folder, "theirs"), "another command's").replace(Path(folder, locks.LEASE_FILE))
    later = time.time() + 3600
    monkeypatch.setattr(
        locks, "time", SimpleNamespace(time=lambda: later, monotonic=time.monotonic)
    )


def test_once_the_lease_is_lost_nothing_is_written(monkeypatch):
    random_run("run", GPT2, byte_tokenizer())
    run, row = RunFolder(Path("run")), {"step": 2}
    save_arrays(run, 2, {"parameters": {"a.b": np.ones(3)}})
    with locks.locked(run.path):
        metrics, shards = MetricsLog(run.metrics, 0), ShardWriter(run.path, "a", 257, 0)
        metrics.record({"step": 1})
        shards.write(np.arange(9))  # which is still in its buffer
        left_open = open_guarded(run.path / "b", "a+")
        left_open.write(b"late")
        write("run/checkpoints/.3.unfinished", "")
        write("run/checkpoints/3/theirs", "")
        lose_the_lease("run", monkeypatch)
        before, checkpoints = snapshot("run"), run.checkpoints()
        for change in [
            lambda: metrics.record(row),
            lambda: MetricsLog(run.metrics, 0),
            lambda: run.create(run.config(), byte_tokenizer(), {}),
            lambda: save_arrays(run, 4, {"parameters": {"a.b": np.ones(3)}}),
            lambda: checkpoints.prune(1, []),
            lambda: checkpoints.discard(3),
            lambda: checkpoints.set_aside_after(1),
            checkpoints.clear_unfinished,
            shards.close,
            shards.tokens,
            lambda: ResponseCache(run.path / "answers.jsonl").record(None, None),
        ]:
            with pytest.raises(locks.LostLock, match="no longer holds"):
                change()
    del left_open
    assert snapshot("run") == before


def test_a_save_in_flight_does_not_reach_the_next_writers_checkpoint(monkeypatch):
    random_run("run", GPT2, byte_tokenizer())
    run, theirs, start_writing = RunFolder(Path("run")), {}, save._Group.save

    async def overtaken(self, directory):
        if not theirs:
            run.checkpoints().clear_unfinished()
            shutil.copytree(run.checkpoint(1), run.checkpoint(2))
            theirs.update(snapshot(run.checkpoint(2)))
            lose_the_lease("run", monkeypatch)
        return await start_writing(self, directory)

    monkeypatch.setattr(save._Group, "save", overtaken)
    with locks.locked(run.path), pytest.raises(locks.LostLock):
        save_arrays(run, 2, {"parameters": {"a.b": np.ones(3)}})
    assert snapshot(run.checkpoint(2)) == theirs


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="These mounts are Linux's.")
def test_with_no_locks_a_store_is_finished_after_a_builder_that_was_in_mid_write(shim):
    write("corpus.txt", prose(150))
    Path("store").mkdir()
    with closing(sqlite3.connect("store/lm-unfinished.sqlite")) as suspended:
        suspended.execute("PRAGMA journal_mode=TRUNCATE")
        suspended.execute("CREATE TABLE seen (digest BLOB)")
        suspended.execute("INSERT INTO seen VALUES (1)")
        mount = {"LD_PRELOAD": str(shim), "LOCK_ERRNO": str(errno.ENOSYS)}
        finish(start("lm", "prepare", "corpus.txt", "--tokenizer=bytes", "--out=store", **mount))
    assert texts_of(open_store(Path("store").absolute())) == [prose(150)]
    assert not list(Path("store").glob("lm-unfinished*"))


def test_a_disk_with_no_links_saves_all_the_same(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    weights = random_run("run", GPT2, byte_tokenizer())
    np.testing.assert_equal(RunFolder(Path("run")).load_parameters(), (1, weights))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["1"]
