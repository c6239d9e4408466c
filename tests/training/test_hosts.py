"""Two real processes on loopback, with cluster detection off."""

import signal
import socket

import numpy as np
import pytest

from tests.helpers import (
    QUICK,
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

# 37 windows for validation, and a batch that does not divide among the devices.
SETTINGS = {"model.dropout": 0.1, "train.batch_size": 7, "data.val": "val.txt", "train.steps": 4}


@pytest.fixture(autouse=True)
def corpus():
    write("corpus.txt", prose(150))
    write("val.txt", prose(200, seed=1)[: 37 * 16])


@pytest.fixture
def two_hosts():
    running = []

    def launch(settings, *options, second=()):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = ["train.py", *as_arguments(QUICK | SETTINGS | settings), "--data", "corpus.txt"]
        command += ["--out", "run", "--coordinator", address, "--hosts", 2, *options]
        running.extend(start(*command, "--host-id", n, *(second if n else ())) for n in range(2))
        return running[-2:]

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
    assert first.wait(timeout=120) != 0
    resumed_at, logged = saved("run")[0], len(column("run", "step"))

    first, second = two_hosts(settings)
    wait_for_steps(first, "run", logged + 3)
    second.terminate()
    _, err = finish(first, status=128 + signal.SIGTERM)
    assert second.wait(timeout=120) != 0
    step = saved("run")[0]
    assert f"Resuming run, at step {resumed_at}" in err and f"saved at step {step}" in err
    assert column("run", "step") == list(range(1, step + 1))
    assert train_quickly(stop_at=step + 1, **SETTINGS | settings).step == step + 1


def test_hosts_that_share_no_disk_are_refused(two_hosts):
    first, second = two_hosts({"parallel.heartbeat_seconds": 5}, second=("--out", "elsewhere"))
    errors = first.communicate(timeout=120)[1] + second.communicate(timeout=120)[1]
    assert first.returncode and second.returncode and "disk that all hosts share" in errors
