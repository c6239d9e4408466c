"""That what is written reaches the drive on macOS and Windows, whose system calls are made up."""

import errno
import fcntl
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lm import files, locks
from lm.config.schema import Config
from lm.data.store.shards import ShardWriter
from lm.runs.checkpoints.manifest import COMMIT_FILE
from lm.runs.folder import RunFolder
from lm.runs.metrics import MetricsLog
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import GPT2, save_arrays, snapshot, write

F_FULLFSYNC = 51


@pytest.fixture
def system(monkeypatch):
    """Returns a list of the files that are flushed all the way, by their inodes."""

    def become(name, refusal=None):
        flushed, control = [], fcntl.fcntl

        def full_fsync(descriptor, command, *more):
            if command != F_FULLFSYNC:
                return control(descriptor, command, *more)
            if refusal:
                raise OSError(refusal, os.strerror(refusal))
            return flushed.append(os.fstat(descriptor).st_ino)

        def fsync(descriptor):
            is_read_only = control(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if name == "win32" and is_read_only:
                raise OSError(errno.EBADF, "Bad file descriptor")
            if name == "win32" or refusal:
                flushed.append(os.fstat(descriptor).st_ino)

        def open_no_folder(path, flags):
            if os.path.isdir(path):
                raise PermissionError(errno.EACCES, "Permission denied")
            return os.open(path, flags)

        calls = {"fsync": fsync} | ({"open": open_no_folder} if name == "win32" else {})
        monkeypatch.setattr(files, "os", SimpleNamespace(**vars(os) | calls))
        monkeypatch.setattr(files, "sys", SimpleNamespace(platform=name))
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", full_fsync)
        return flushed

    return become


@pytest.mark.parametrize(
    ("name", "refusal"),
    [("darwin", None), ("darwin", errno.ENOTSUP), ("win32", None)],
    ids=["macOS", "a share on macOS", "Windows"],
)
def test_every_file_of_a_run_and_a_shard_reaches_the_drive(system, name, refusal):
    flushed, run = system(name, refusal), RunFolder(Path("run"))
    run.create(Config(model=GPT2), byte_tokenizer(), {})
    save_arrays(run, 1, {"parameters": {"a.b": np.ones(5000)}})
    metrics, shards = MetricsLog(run.metrics, 0), ShardWriter(run.path, "a", 257, 0)
    metrics.record({"step": 1})
    metrics.sync()
    metrics.close()
    shards.write(np.arange(9))
    shards.close()
    written = [path for path, data in snapshot("run").items() if data]
    assert run.checkpoint(1) / COMMIT_FILE in written
    assert [path for path in written if path.stat().st_ino not in flushed] == []


def test_a_drive_that_fails_on_macos_is_not_taken_for_a_share(system):
    system("darwin", errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        files.sync(write("a", "b"))


def test_a_lease_does_not_wait_for_the_drive(system):
    flushed = system("darwin")
    with locks.locked(Path("run")):
        files.write_text(Path("run/a"), "b")
    assert flushed == [Path("run/a").stat().st_ino]
