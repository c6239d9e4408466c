"""The disks that pods have. `mounts.c` makes the system's own calls fail, for TensorStore too."""

import errno
import fcntl
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lm
from lm import locks
from tests.helpers import (
    QUICK,
    as_arguments,
    finish,
    prose,
    saved,
    start,
    train_quickly,
    wait_for_steps,
    write,
)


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
def test_a_run_prepares_saves_and_resumes_with_no_folder_renames_and_no_locks(faults):
    source, shim = Path(__file__).with_name("mounts.c"), Path("mounts.so").absolute()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, source, "-ldl"], check=True)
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
