"""The engine's programs, with a cache of 262,144 tokens, through the real compilers."""

import json
import math
import os
import re
import subprocess
from pathlib import Path

import pytest

from lm.objectives.settings import load_config
from lm.runtime.hardware import find_hardware
from lm.training.compilation import compilers
from tests.compile.test_compilers import matmul_inputs, skip_without_libtpu


@pytest.mark.parametrize("hardware", ["h100x1", "v5e-1"])
@pytest.mark.parametrize("preset", ["gpt2-124m", "fast-124m", "transformer-base"])
def test_prefill_and_decoding_update_the_cache_in_place(hardware, preset, tmp_path):
    skip_without_libtpu(hardware)
    config = load_config(preset, {"model.layers": 2, "model.vocab_size": 50304})
    python, script = compilers._interpreter(), Path(__file__).with_name("inference_programs.py")
    (tmp_path / "lm").symlink_to(compilers.PACKAGE)
    (tmp_path / "mps").mkdir()
    variables = compilers._variables(find_hardware(hardware), config, python.parents[1], tmp_path)
    command = [*compilers.NO_NETWORK, python, script, hardware, config.model.model_dump_json()]
    subprocess.run(command, env=os.environ | variables, cwd=tmp_path, check=True)

    answer = json.loads((tmp_path / "answer.json").read_text())
    pages, heads, size, width = answer["pages"]
    one_array = 2 * math.prod(answer["pages"])  # a layer's keys, in bfloat16
    whole = rf"\[({pages},{heads},{size}|{pages * heads * size}),{width}\]\S* "
    assert len(answer["programs"]) == 3
    for name, program in answer["programs"].items():
        assert program["aliased"] >= 4 * one_array, name
        assert program["temporary"] < one_array, name  # There is no room for a copy.
        assert re.search(whole, program["hlo"]), name
        assert not re.search(rf"{whole}copy", program["hlo"]), name
        assert matmul_inputs(program["hlo"]) == {"bf16"}, name
