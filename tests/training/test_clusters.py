"""Slurm, TPU pods and real cards, from made-up variables and devices. Nothing is contacted."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import jax
import numpy as np
import pytest
import typer

import lm
from lm.cli import COMMANDS
from lm.objectives.settings import load_config
from lm.planning import layout
from lm.runtime import allocator, devices, hosts, machine
from lm.runtime.allocator import HeapTrimmer
from lm.training.parallel import mesh
from tests.helpers import ROOT, write


@pytest.fixture
def host(monkeypatch):
    """Gives this process other variables and devices, and returns the calls to join a cluster."""

    def become(variables, gpus=0, tpus=0):
        for path in [*(f"gpus/{n}" for n in range(gpus)), *(f"accel{n}" for n in range(tpus))]:
            write(path, "")
        calls = []
        monkeypatch.setattr(os, "environ", {"LM_CACHE": os.environ["LM_CACHE"], **variables})
        monkeypatch.setattr(machine, "_NVIDIA_GPUS", Path("gpus"))
        monkeypatch.setattr(machine, "_WSL_GPUS", Path("dxg"))
        monkeypatch.setattr(machine, "_TPU_CHIPS", ["accel*"])
        monkeypatch.setattr(machine, "find_spec", lambda name: name != "libtpu" or tpus or None)
        monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
        return calls

    return become


def step(tasks, nodes=1, rank=0, sees=None, **more):
    named = {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes, "LOCALID": rank} | more
    variables = {f"SLURM_{name}": str(value) for name, value in named.items()}
    return variables | ({} if sees is None else {"CUDA_VISIBLE_DEVICES": sees})


EIGHT = "0,1,2,3,4,5,6,7"


@pytest.mark.parametrize(
    ("variables", "gpus", "expected"),
    [
        (step(16, 2, rank=5, sees=EIGHT), 8, [5]),
        (step(8, rank=5, sees="0", GPUS_PER_TASK=1), 8, [0]),
        (step(8, rank=5, sees="5"), 8, [0]),
        (step(2, 2, sees="0,1"), 8, [0, 1]),
        (step(2, 2), 4, [0, 1, 2, 3]),
        (step(2, rank=1, sees=EIGHT, GPUS_ON_NODE=8), 8, [4, 5, 6, 7]),
        (step(2, rank=1, sees="0,1,2,3", GPUS_PER_TASK="h100:4"), 8, [0, 1, 2, 3]),
        (step(2, rank=1, sees="4,5,6,7", GPUS_ON_NODE=8), 8, [0, 1, 2, 3]),
        (step(10, 3, rank=1, STEP_TASKS_PER_NODE="4(x2),2", NODEID=2), 4, [2, 3]),
        (step(8, rank=3, sees="0", PTY_PORT=1, TASK_PID="this"), 8, [0]),
        (step(3, rank=2, sees=EIGHT), 8, [4, 5]),
        (step(2) | {"JAX_LOCAL_DEVICE_IDS": "3"}, 8, None),
        (step(8, rank=3), 0, None),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_gpus(host, variables, gpus, expected):
    calls = host({k: v.replace("this", str(os.getpid())) for k, v in variables.items()}, gpus)
    hosts.connect(None, None, None, heartbeat_seconds=60)
    assert [call["local_device_ids"] for call in calls] == [expected]


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_a_script_that_srun_starts_from_a_shell_has_peers_and_the_shell_has_none(host):
    terminal = os.openpty()
    for stdin, joins in ((terminal[1], False), (subprocess.PIPE, True)):
        with subprocess.Popen(["/bin/sleep", "60"], stdin=stdin) as task:
            calls = host(step(8, PTY_PORT=40_000, TASK_PID=task.pid))
            hosts.connect(None, None, None, heartbeat_seconds=60)
            task.kill()
        assert len(calls) == joins
    for end in terminal:
        os.close(end)


def test_tasks_that_cannot_share_the_gpus_are_refused(host):
    host(step(9, sees=EIGHT))
    with pytest.raises(lm.UserError, match=r"9 Slurm tasks.*8 GPUs"):
        hosts.connect(None, None, None, heartbeat_seconds=60)


@pytest.mark.parametrize(
    ("variables", "tpus", "joins"),
    [
        ({}, 0, False),
        ({"SLURM_NTASKS": "8"}, 0, False),
        (step(1), 0, False),
        (step(8), 0, True),
        (step(8, PTY_PORT=40_000, TASK_PID=0), 0, False),
        ({}, 4, True),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, 4, True),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, 4, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "JAX_PLATFORMS": "cpu"}, 4, False),
    ],
)
def test_a_cluster_is_recognised(host, variables, tpus, joins):
    calls = host(variables, tpus=tpus)
    hosts.connect(None, None, None, heartbeat_seconds=60)
    assert [call["heartbeat_timeout_seconds"] for call in calls] == [60] * joins
    hosts.connect(None, 1, None, heartbeat_seconds=60)
    assert len(calls) == joins


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("sample", "missing a"),
        ("zeroshot", "missing --demo"),
        ("export", "missing out"),
        ("attention", "missing a --out maps.html"),
        ("train", "missing --dry-run"),
    ],
)
def test_a_command_for_one_host_does_not_wait_for_the_pod(host, monkeypatch, command, arguments):
    monkeypatch.setattr(allocator, "glibc", lambda: None)
    host({"TPU_WORKER_HOSTNAMES": "a,b", "JAX_COMPILATION_CACHE_DIR": "unused"}, tpus=4)
    (app := typer.Typer()).command()(COMMANDS[command])
    with pytest.raises(lm.UserError, match="missing"):
        app(arguments.split(), standalone_mode=False)
    assert os.environ["TPU_PROCESS_BOUNDS"] == "1,1,1"
    assert os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "2,2,1"


def test_the_harness_does_not_wait_for_the_pod(host, monkeypatch):
    host({"TPU_WORKER_HOSTNAMES": "a,b", "JAX_COMPILATION_CACHE_DIR": "unused"}, tpus=4)
    harness, bounds = MagicMock(LM=object), []
    harness.cli_evaluate = lambda: bounds.append(os.environ.get("TPU_PROCESS_BOUNDS"))
    for part in ("__main__", "api.instance", "api.model", "api.registry", "models.utils"):
        monkeypatch.setitem(sys.modules, f"lm_eval.{part}", harness)
    monkeypatch.setattr("lm.cli.process.run", lambda command: command())
    runpy.run_path(str(ROOT / "lm/harness.py"), run_name="__main__")
    assert bounds == ["1,1,1"]


@pytest.mark.parametrize(
    ("files", "gpus"),
    [
        (["dxg", "wsl/lib/libcuda.so.1"], 1),
        (["dxg", "wsl/drivers/nv_dispi.inf_amd64/libcuda.so.1.1"], 1),
        (["dxg", "wsl/lib/libd3d12.so"], 0),
        (["wsl/lib/libcuda.so.1"], 0),
    ],
    ids=["NVIDIA's", "in a container", "another make", "switched off"],
)
def test_a_gpu_is_found_under_wsl2(host, monkeypatch, capsys, files, gpus):
    host({})
    monkeypatch.setattr(machine, "_WSL_DRIVERS", Path("wsl"))
    for path in files:
        write(path, "")
    assert machine.nvidia_gpus() == machine.has_accelerator() == gpus
    devices.local_devices()
    assert capsys.readouterr().err.count("JAX runs on the CPU") == gpus


@pytest.mark.parametrize(("variables", "tpus"), [({}, 8), ({}, 0), ({"TPU_VISIBLE_CHIPS": "0"}, 4)])
def test_a_lone_host_and_a_choice_of_chips_are_left_alone(host, variables, tpus):
    host(variables, tpus=tpus)
    machine.use_own_tpus_only()
    assert "TPU_PROCESS_BOUNDS" not in os.environ


@pytest.mark.parametrize(
    ("variables", "chips", "tunes"),
    [
        ({}, {}, True),
        ({}, {"gpus": 1}, False),
        ({}, {"tpus": 4}, False),
        ({"JAX_PLATFORMS": "cpu"}, {"gpus": 1}, True),
        ({"CUDA_VISIBLE_DEVICES": ""}, {"gpus": 1}, True),
    ],
)
def test_the_allocator_is_tuned_only_for_a_cpu(host, monkeypatch, variables, chips, tunes):
    asked = []
    host(variables, **chips)
    monkeypatch.setattr(allocator, "glibc", lambda: asked.append("glibc"))
    lm.tune_process(cache=False)
    assert bool(asked) == tunes and HeapTrimmer("gpu")._libc is None


@pytest.mark.parametrize(
    "own", [{}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}]
)
def test_training_claims_nine_tenths_of_a_card_unless_the_user_has_chosen(host, own):
    host(own)
    devices.configure_xla(deterministic=False)
    found = {name: value for name, value in os.environ.items() if "MEM_FRACTION" in name}
    assert found == (own or {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"})


def test_a_card_that_reports_no_memory_is_not_given_the_whole_batch():
    def rows(kind):
        card = SimpleNamespace(
            platform="gpu",
            device_kind=kind,
            compute_capability="8.9",
            process_index=0,
            memory_stats=lambda: None,
        )
        config = load_config("gpt2-124m", {"model.vocab_size": 50257})
        return layout.choose_layout(config, [card], devices.memory_bytes([card])).microbatch_size

    assert rows("NVIDIA GeForce RTX 4090") == 32 and rows("Unheard of") == 4


class Chip(SimpleNamespace):
    __hash__ = object.__hash__


def test_devices_that_split_a_layer_are_neighbours_on_the_torus(monkeypatch):
    # A v4 slice of 4 x 4 x 4, numbered host by host; each host has a 2 x 2 x 1 corner.
    places = sorted(np.ndindex(4, 4, 4), key=lambda c: (c[2], c[1] // 2, c[0] // 2))
    common = {"platform": "tpu", "device_kind": "TPU v4", "core_on_chip": 0}
    chips = [Chip(id=n, process_index=n // 4, coords=c, **common) for n, c in enumerate(places)]
    settings = {"model.vocab_size": 50257, "parallel.mode": "mesh", "parallel.tensor": 4}
    monkeypatch.setattr(mesh, "Mesh", lambda arranged, _: arranged)
    arranged = mesh.arrange(layout.choose_layout(load_config("gpt2-124m", settings), chips, None))
    assert arranged.shape == (1, 16, 4)
    for ring in arranged[0]:  # A whole side of the torus, which a reshape does not give.
        assert sorted(len({chip.coords[axis] for chip in ring}) for axis in range(3)) == [1, 1, 4]


def recipe(containing):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)


def run_with_stubs(script, status=0):
    """Each of Slurm's and Google's programs only notes its arguments, a line each."""
    for name in ("srun", "scontrol", "gcloud", "git"):
        code = status if name == "srun" else 0
        stub = f'#!/bin/sh\nprintf "%s\\n" {name} "$@" >> calls\nexit {code}\n'
        write(f"bin/{name}", stub).chmod(0o755)
    variables = {"PATH": str(Path("bin").absolute()), "SLURM_JOB_ID": "7"}
    done = subprocess.run(["/bin/bash", "-c", script], env=variables, capture_output=True)
    assert not done.stderr
    return done.returncode, Path("calls").read_text().splitlines()


def plan_of(words, hardware):
    preset, *rest = words[words.index("train") + 1 :]
    overrides = dict(word.split("=") for word in rest if "=" in word)
    return lm.plan(preset, overrides=overrides, hardware=hardware).figures


@pytest.mark.parametrize(("status", "requeues"), [(0, False), (2, False), (143, True)])
def test_the_sbatch_recipe_requeues_only_a_job_that_was_told_to_stop(status, requeues):
    script = recipe("#SBATCH")
    assert all(f"--{flag}" in script for flag in ("cpus-per-task=", "mem=", "time=", "signal=TERM"))
    found, calls = run_with_stubs(script, status)
    assert found == status and (calls[-3:] == ["scontrol", "requeue", "7"]) == requeues
    assert plan_of(calls, "a100-40x16")["fits"]


def test_the_pod_recipe_installs_and_starts_a_run_that_outlives_the_connection():
    status, calls = run_with_stubs(recipe("gcloud"))
    commands = [line.removeprefix("--command=") for line in calls if line.startswith("--command=")]
    assert status == 0 and "EXTRAS=tpu" in "".join(commands) and "chmod" in "".join(commands)
    assert any(re.match(r"gcsfuse .*negative-ttl-secs=0 my-bucket /shared", c) for c in commands)
    training = next(command for command in commands if " train " in command)
    assert training.startswith("nohup") and training.endswith("&")
    for pod in ("v5e-64", "v5e-128", "v5e-256"):
        assert plan_of(shlex.split(training), pod)["fits"]
