"""The GPU and TPU paths: chosen and lowered on a CPU. tests/checking runs them on a real GPU."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from lm.config.schema import Config
from lm.errors import UserError
from lm.model import kernels
from lm.objectives import objective_of
from lm.objectives.settings import load_config
from lm.planning.layout import choose_layout
from lm.runtime import devices, machine
from tests.helpers import make_parallel, parallel_step

H100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 PCIe", compute_capability="9.0")
T4 = SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
TPU = SimpleNamespace(platform="tpu", device_kind="TPU v4")
OLD_TPU = SimpleNamespace(platform="tpu", device_kind="TPU v3")


@pytest.mark.parametrize(
    ("device", "settings", "expected", "reason"),
    [
        (H100, {}, "cudnn", "allow"),
        (H100, {"model.head_size": 256}, "cudnn", "allow"),
        (H100, {"model.head_size": 12}, "plain", "multiple of 8"),
        (H100, {"model.context": 99}, "plain", "even"),
        (H100, {"model.dropout": 0.1}, "plain", "dropout"),
        (H100, {"train.precision": "float32"}, "plain", "bfloat16"),
        (H100, {"train.deterministic": True}, "plain", "deterministic"),
        (T4, {}, "plain", "A100"),
        (TPU, {}, "splash", "allow"),
        (TPU, {"model.context": 64}, "plain", "128"),
        (OLD_TPU, {}, "plain", "v4 or later"),
    ],
)
def test_the_choice_of_attention(device, settings, expected, reason):
    config = Config().changed(settings)
    dtype = devices.compute_dtype(config.train.precision, device)
    name, why = kernels.choose_kernel(config, objective_of(config).geometry, device, dtype)
    assert name == expected and reason in why
    assert (dtype == jnp.float32) == (device is T4 or "train.precision" in settings)
    if name == "plain":
        kernel = "splash" if device.platform == "tpu" else "cudnn"
        forced = config.changed({"train.attention": kernel})
        with pytest.raises(UserError, match=reason):
            kernels.choose_kernel(forced, objective_of(forced).geometry, device, dtype)


@pytest.mark.parametrize(
    ("platform", "attention", "calls"),
    [("cuda", "cudnn", "__cudnn$fmhaSoftmaxBackward"), ("tpu", "splash", "tpu_custom_call")],
)
@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("gpt2-124m", {"train.scan": True}),
        ("fast-124m", {"model.layers": 2}),
        ("fast-124m", {"parallel.mode": "mesh", "parallel.tensor": 2, "train.remat": True}),
    ],
)
@pytest.mark.slow
def test_the_whole_124m_step_lowers(monkeypatch, platform, attention, calls, preset, settings):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    settings = settings | {"train.precision": "bfloat16", "train.microbatches": 4}
    config = load_config(preset, settings | {"model.vocab_size": 50257})
    parallel = make_parallel(config, 4, 50257, attention=attention, padded_ids=50304)
    step = parallel_step(parallel)
    traced = jax.jit(step.transformed).trace(*step.arguments())
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert calls in text
    tokens = parallel.layout.microbatch_size * 1024 // config.parallel.tensor
    chunk = tokens // parallel.layout.loss_chunks
    assert f"<{chunk}x50304xbf16>" in text and f"<{tokens}x50304x" not in text
    # Splash's backward pass takes a dot product of each row with one other, which is no matmul.
    rowwise = "batching_dims = [0, 1, 2] x [0, 1, 2], contracting_dims = [3] x [3]"
    for product in re.findall(r"dot_general.*: \(tensor<[\dx]*xf32>", text):
        assert attention == "splash" and rowwise in product
        assert re.search(r"tensor<(\d+x){4}f32>$", product)


def test_xla_knows_the_deterministic_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=3")
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    devices.configure_xla(deterministic=True)
    assert "deterministic" in os.environ["XLA_FLAGS"]
    code = "import jax; print(jax.device_count('cpu'))"  # An unknown flag would kill it.
    found = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    assert found.strip() == b"3"


def test_an_unused_gpu_gets_a_warning(monkeypatch, tmp_path, capsys):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "_WSL_GPUS", tmp_path / "none")
    (tmp_path / "0000:01:00.0").mkdir()
    for gpus, warns in ((tmp_path / "none", False), (tmp_path, True)):
        monkeypatch.setattr(machine, "_NVIDIA_GPUS", gpus)
        devices.local_devices()
        assert ("EXTRAS=cuda12" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"train.init": "pythia"}, jnp.float32),
        ({"train.init": "pythia", "train.precision": "bfloat16"}, jnp.bfloat16),
        ({"train.init": "other", "model.parallel_block": False}, jnp.bfloat16),
        ({}, jnp.bfloat16),
    ],
)
def test_pythias_weights_are_tuned_in_float32_unless_asked_otherwise(settings, dtype):
    layout = {"model.parallel_block": True, "model.rotary_fraction": 0.25, "model.vocab_size": 256}
    config = load_config("tiny", layout | settings)
    assert choose_layout(config, devices.stand_in_devices(1, 1, H100)).dtype == dtype
