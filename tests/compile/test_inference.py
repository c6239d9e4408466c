"""The engine's programs, with a cache of 262,144 tokens, through the real compilers."""

import json
import math
import os
import re
import subprocess
from pathlib import Path

import jax.numpy as jnp
import pytest

from lm.inference.capacity import slot_bytes
from lm.model.parameters import count_parameters
from lm.objectives.settings import load_config
from lm.runtime.hardware import find_hardware
from lm.training.compilation import compilers
from tests.compile.test_compilers import matmul_inputs, skip_without_libtpu


def compile_programs(hardware, config, precision, tmp_path):
    skip_without_libtpu(hardware)
    python, script = compilers._interpreter(), Path(__file__).with_name("inference_programs.py")
    (tmp_path / "lm").symlink_to(compilers.PACKAGE)
    (tmp_path / "mps").mkdir()
    variables = compilers._variables(find_hardware(hardware), config, python.parents[1], tmp_path)
    command = [
        *compilers.NO_NETWORK,
        python,
        script,
        hardware,
        config.model.model_dump_json(),
        precision,
    ]
    subprocess.run(command, env=os.environ | variables, cwd=tmp_path, check=True)
    return json.loads((tmp_path / "answer.json").read_text())


@pytest.mark.parametrize("hardware", ["h100x1", "v5e-1"])
@pytest.mark.parametrize("preset", ["gpt2-124m", "fast-124m", "transformer-base"])
def test_prefill_and_decoding_update_the_cache_in_place(hardware, preset, tmp_path):
    config = load_config(preset, {"model.layers": 2, "model.vocab_size": 50304})
    answer = compile_programs(hardware, config, "bfloat16", tmp_path)
    pages, heads, size, width = answer["pages"]
    one_array = 2 * math.prod(answer["pages"])  # a layer's keys, in bfloat16
    whole = rf"\[({pages},{heads},{size}|{pages * heads * size}),{width}\]\S* "
    each = slot_bytes(config.model, jnp.dtype("bfloat16"), find_hardware(hardware).platform)
    assert len(answer["programs"]) == (3 if config.model.encoder_layers else 4)
    for name, program in answer["programs"].items():
        assert 4 * one_array <= program["aliased"] <= pages * size * each, name
        assert program["temporary"] < one_array, name  # There is no room for a copy.
        assert re.search(whole, program["hlo"]), name
        assert not re.search(rf"{whole}copy", program["hlo"]), name
        assert matmul_inputs(program["hlo"]) == {"bf16"}, name
        assert program["arguments"] - program["aliased"] < 2.3 * count_parameters(config.model), (
            name
        )


def test_a_gpu_multiplies_int8_weights_as_they_are(tmp_path):
    config = load_config("gpt2-124m", {"model.layers": 2, "model.vocab_size": 50257})
    for name, program in compile_programs("h100x1", config, "int8", tmp_path)["programs"].items():
        assert program["arguments"] - program["aliased"] < 1.15 * count_parameters(config.model), (
            name
        )
        assert "s8" in matmul_inputs(program["hlo"]), name
        assert not re.search(r"(bf16|f32|s32)\[(3072,768|768,3072|5025\d,768)\]", program["hlo"]), (
            name
        )
