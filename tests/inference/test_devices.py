"""Inference on cards that others use, on TPUs, and on several devices. All are stand-ins."""

import ctypes
import os
import threading
import time
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from lm.inference import capacity, programs
from lm.inference.requests import GenerationRequest
from lm.runtime.free_memory import free_memory_bytes
from tests.helpers import MODERN, make_engine

GB = 10**9
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class Driver:
    """Like NVIDIA's, it answers only for a card whose context is current."""

    def __init__(self, unclaimed):
        self.unclaimed, self.current, self.retained = unclaimed, [], 0

    def __getattr__(self, function):
        def call(first, second=None):
            if function == "cuDeviceGet":
                first._obj.value = second
            elif function == "cuDevicePrimaryCtxRetain":
                first._obj.value = 1 + second.value
                self.retained += 1
            elif function == "cuDevicePrimaryCtxRelease_v2":
                self.retained -= 1
            elif function == "cuCtxPushCurrent_v2":
                self.current.append(first.value - 1)
            elif function == "cuCtxPopCurrent_v2":
                self.current.pop()
            else:
                assert function == "cuMemGetInfo_v2"
                first._obj.value = self.unclaimed[self.current[-1]]
            return 0

        return call


def card(ordinal, in_use, pool):
    counts = {"bytes_limit": 60 * GB, "bytes_in_use": in_use * GB, "pool_bytes": pool * GB}
    return SimpleNamespace(
        platform="gpu",
        device_kind="NVIDIA H100 80GB HBM3",
        compute_capability="9.0",
        local_hardware_id=ordinal,
        memory_stats=lambda: counts,
    )


@pytest.mark.parametrize(
    ("cards", "unclaimed", "free"),
    [
        ([card(0, in_use=3, pool=4)], [76], 57),  # alone, up to JAX's limit
        ([card(0, in_use=3, pool=4)], [2], 3),  # beside training
        ([card(0, in_use=3, pool=60)], [0], 57),  # A program has preallocated.
        ([card(0, 3, 4), card(1, 0, 0)], [76, 7], 4),  # The second has yet to get its weights.
    ],
)
def test_free_memory_leaves_out_what_other_processes_hold(monkeypatch, cards, unclaimed, free):
    driver = Driver([each * GB for each in unclaimed])
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    assert free_memory_bytes(cards, known=3 * GB) == free * GB
    assert not driver.current and not driver.retained


@pytest.mark.parametrize(
    "command",
    [
        "sample",
        "score",
        "zeroshot",
        "attention a --out a.html",
        "classify a",
        "fill a",
        "export out",
    ],
)
def test_a_command_that_does_not_train_claims_no_memory_ahead(run_here, monkeypatch, command):
    name, *arguments = command.split()
    for own, expected in (({}, "false"), ({PREALLOCATE: "true"}, "true")):
        others = {key: value for key, value in os.environ.items() if key != PREALLOCATE}
        monkeypatch.setattr(os, "environ", others | own)
        run_here(name, "./missing", *arguments)
        assert os.environ[PREALLOCATE] == expected


@pytest.mark.parametrize(
    ("platform", "head", "stored"), [("gpu", 64, 64), ("tpu", 64, 128), ("tpu", 160, 256)]
)
def test_a_tpu_pads_each_head_of_the_cache(platform, head, stored):
    config = MODERN.model_copy(update={"head_size": head, "layers": 3, "kv_heads": 2})
    keys = 3 * 2 * stored * 2
    assert capacity.slot_bytes(config, jnp.dtype("bfloat16"), platform) == 2 * keys


def test_one_device_compiles_a_program_before_the_others_start_it(monkeypatch):
    decode, events = programs.decode, []

    def slow_at_first(*arguments):
        events.append(("start", threading.get_ident()))
        if len(events) == 1:
            time.sleep(0.3)  # The other device arrives meanwhile.
        result = decode(*arguments)
        events.append(("end", threading.get_ident()))
        return result

    monkeypatch.setattr(programs, "decode", slow_at_first)
    requests = [GenerationRequest((n,), 2) for n in range(2)]
    assert len(list(make_engine(devices=2).generate(requests, batch_size=1))) == 2
    assert [kind for kind, _ in events[:2]] == ["start", "end"]
    assert len({thread for _, thread in events}) == 2
