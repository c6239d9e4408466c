"""Two real processes on loopback, with cluster detection off."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from bench.workbench import loopback_address
from lm.runtime import hosts
from tests.helpers import (
    QUICK,
    ROOT,
    as_arguments,
    column,
    finish,
    prose,
    saved,
    start,
    train_quickly,
    wait_for_steps,
    write,
)

pytestmark = pytest.mark.slow

# 37 windows for validation, and a batch that does not divide among the devices.
SETTINGS = {"model.dropout": 0.1, "train.batch_size": 7, "data.val": "val.txt", "train.steps": 4}


@pytest.fixture(autouse=True)
def corpus():
    write("corpus.txt", prose(150))
    write("val.txt", prose(200, seed=1)[: 37 * 16])


@pytest.fixture
def two_hosts():
    running = []

    def launch(settings, *options, second=(), hosts=(0, 1), **environment):
        address = loopback_address()
        command = ["train.py", *as_arguments(QUICK | SETTINGS | settings), "--data", "corpus.txt"]
        command += ["--out", "run", "--coordinator", address, "--hosts", 2, *options]
        running.extend(
            start(*command, "--host-id", n, *(second if n else ()), **environment) for n in hosts
        )
        return running[-len(hosts) :]

    yield launch
    for process in running:
        process.kill()
        process.communicate()


def test_two_hosts_train_as_one_device_does_in_either_mode(two_hosts):
    sharded = {"parallel.shard_optimizer": True, "log.sample_every": 2}
    mesh = {"parallel.mode": "mesh", "parallel.tensor": 2}
    for settings, stop_at in ((sharded, 2), (mesh, 4)):
        first, second = two_hosts(settings, "--devices", 2, "--stop-at", stop_at)
        assert "4 x cpu in float32, on 2 hosts" in finish(first)[1]
        out, err = finish(second)
        assert "Validation" not in out and "Plan" not in err
    train_quickly("alone", **SETTINGS)
    np.testing.assert_allclose(column("run", "loss"), column("alone", "loss"), atol=1e-5)
    np.testing.assert_allclose(
        column("run", "gradient_norm"), column("alone", "gradient_norm"), 1e-4
    )
    assert column("run", "val_tokens") == [None, 37 * 16, None, 37 * 16]
    assert column("run", "val_loss")[-1] == pytest.approx(column("alone", "val_loss")[-1], abs=1e-5)
    found = saved("run")[1]["optimizer"]
    for name, average in saved("alone")[1]["optimizer"].items():
        np.testing.assert_allclose(found[name], average, atol=1e-5)


def test_a_dead_host_ends_the_job_and_a_signal_to_one_saves_on_both(two_hosts):
    settings = {"train.steps": 10**6, "checkpoint.every": 10, "parallel.heartbeat_seconds": 10}
    first, second = two_hosts(settings)
    wait_for_steps(first, "run", 25)
    second.kill()
    assert "Traceback" not in first.communicate(timeout=120)[1] and first.returncode
    resumed_at, logged = saved("run")[0], len(column("run", "step"))

    first, second = two_hosts(settings)
    wait_for_steps(first, "run", logged + 3)
    second.terminate()
    _, err = finish(first, status=128 + signal.SIGTERM)
    finish(second, status=128 + signal.SIGTERM)
    step = saved("run")[0]
    assert f"Resuming run, at step {resumed_at}" in err and f"saved at step {step}" in err
    assert column("run", "step") == list(range(1, step + 1))
    assert train_quickly(stop_at=step + 1, **SETTINGS | settings).step == step + 1


def test_hosts_that_share_no_disk_are_refused(two_hosts):
    first, second = two_hosts({"parallel.heartbeat_seconds": 5}, second=("--out", "elsewhere"))
    errors = first.communicate(timeout=120)[1] + second.communicate(timeout=120)[1]
    assert first.returncode and second.returncode and "disk that all hosts share" in errors


def one_plain_line(process, status=2):
    _, err = finish(process, status)
    [line] = [line for line in err.splitlines() if line.startswith("Error: ")]
    assert "Traceback" not in err and err.rstrip().endswith(line)
    return line


def test_each_host_writes_its_shards_and_a_run_goes_from_one_host_to_two_and_back(two_hosts):
    settings = {"train.steps": 6, "checkpoint.keep": "all", "model.layers": 2}
    mesh = settings | {"parallel.mode": "mesh", "train.scan": True}
    train_quickly(stop_at=2, **SETTINGS | settings)
    Path("mounted [elsewhere]").symlink_to("run")
    for process in two_hosts(mesh, "--stop-at", 4, second=("--out", "mounted [elsewhere]")):
        finish(process)
    for host in (0, 1):
        own = json.loads(Path(f"run/checkpoints/4/optimizer/lm-checksums-{host}.json").read_text())
        theirs = [name for name in own["files"] if f"process_{1 - host}" in name]
        assert not theirs and any(f"ocdbt.process_{host}/" in name for name in own["files"])
    train_quickly(**SETTINGS | settings)
    train_quickly("alone", **SETTINGS | settings)
    np.testing.assert_allclose(column("run", "loss"), column("alone", "loss"), atol=1e-5)

    shutil.rmtree("run/checkpoints/6")
    victim = Path("run/checkpoints/4/optimizer/ocdbt.process_1/manifest.ocdbt")
    write(victim, victim.read_bytes()[:-1] + bytes([victim.read_bytes()[-1] ^ 1]))
    first, second = two_hosts(settings | {"parallel.shard_optimizer": True})
    err, _ = finish(first)[1], finish(second)
    assert "process_1/manifest.ocdbt fails its checksum" in err and "at step 2." in err
    np.testing.assert_allclose(column("run", "loss"), column("alone", "loss"), atol=1e-5)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_host_that_is_killed_during_a_save_costs_no_bit(two_hosts, victim):
    settings = {"train.steps": 24, "parallel.mode": "mesh", "parallel.heartbeat_seconds": 10}
    for process in two_hosts(settings, "--out", "alone"):
        finish(process)
    processes = two_hosts(settings | {"checkpoint.every": 1})
    wait_for_steps(processes[0], "run", 6)
    while processes[0].poll() is None and not list(Path("run").glob("checkpoints/.*finished")):
        pass
    processes[victim].kill()
    assert all(process.wait(timeout=120) for process in processes)
    for process in two_hosts(settings):
        finish(process)
    assert column("run", "loss") == column("alone", "loss")
    np.testing.assert_equal(saved("run"), saved("alone"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (("--data", "missing.txt"), "No file or folder matches missing.txt"),
        (("train.stepz=3",), "Unknown setting train.stepz"),
        (("--devices", 2), "how many devices"),
    ],
)
def test_a_mistake_on_one_host_is_one_plain_line_on_each(two_hosts, mistake, message):
    first, second = map(one_plain_line, two_hosts({}, second=mistake))
    assert message in first and message in second
    assert "Host 1 stopped" in first or "devices" in message


def test_tokens_that_vanish_in_mid_run_stop_both_hosts_plainly(two_hosts):
    write("ids/train.bin", (np.arange(3000) % 251).astype("<u2").tobytes())
    first, second = two_hosts({"train.steps": 10**6, "checkpoint.every": 5}, "--data", "ids")
    wait_for_steps(first, "run", 12)
    write("ids/train.bin", "")
    assert all("train.bin was changed" in one_plain_line(process) for process in (first, second))
    assert saved("run")[0] >= 10


def test_a_host_that_waits_alone_obeys_ctrl_c(two_hosts):
    [alone] = two_hosts({}, hosts=[0])
    assert "Waiting for the other hosts" in alone.stderr.readline()
    time.sleep(1)  # until it listens
    alone.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(alone, status=130)[1]


def test_a_host_that_waits_in_vain_says_so(monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: never.wait())
    monkeypatch.setattr(hosts, "JOIN_SECONDS", 0.05)
    with pytest.raises(lm.UserError, match=r"not all came within 0\.05 s"):
        hosts.connect("127.0.0.1:1", 2, 0, heartbeat_seconds=5)
    never.set()


@pytest.mark.parametrize(
    ("host", "target"),
    [(1, "runs.checkpoints.save.write_checksums"), (0, "runs.metrics._storable")],
)
def test_a_disk_that_fills_on_one_host_stops_both_plainly(two_hosts, host, target):
    module, name = f"lm.{target}".rsplit(".", 1)
    patch = f"""
import sys
if sys.orig_argv[-1] == "{host}":
    import {module} as module
    def full(*_):
        raise OSError(28, "No space left on device")
    module.{name} = full
"""
    folder = write("patch/sitecustomize.py", patch).parent.absolute()
    processes = two_hosts({"checkpoint.every": 1}, PYTHONPATH=f"{folder}{os.pathsep}{ROOT}")
    assert all("No space left" in one_plain_line(process) for process in processes)


def test_two_hosts_agree_on_what_their_minutes_buy():
    """The corpus is so small that its passes end the run, however slow the machine is."""
    shape = {"model.width": 16, "model.context": 16, "data.tokenizer": "bytes"}
    command = ["train.py", *as_arguments(shape), "--data", "corpus.txt", "--out", "run"]
    command += ["--minutes", 60, "--coordinator", loopback_address(), "--hosts", 2]
    first, second = (start(*command, "--host-id", n, "--devices", 1) for n in range(2))
    try:
        assert "steps that were timed" in finish(first)[1]
        finish(second)
    finally:
        for process in (first, second):
            process.kill()
    assert column("run", "val_loss")[-1] < column("run", "loss")[0]
