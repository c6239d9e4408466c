"""Shallow models through NVIDIA's and Google's real compilers. `make test-compile` runs these."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import lm
from bench.compiled import MODELLED
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.model.kernels import cudnn
from lm.runs.folder import RunFolder
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import (
    NO_LIBTPU,
    import_plugin,
    reviews,
    save_arrays,
    write,
    write_pairs,
    write_rows,
)
from tests.test_pricing import check_price

ATTENTION = {
    "h100x8": ["__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"],
    "v5e-8": ["splash_mha_fwd", "splash_mha_dkv"],
}
MESH = {"parallel.mode": "mesh"}
# The preset, changes to it, and the collectives that must and must not carry more than scalars.
# A preset with no changes is compiled whole for H100s, and priced.
LAYOUTS = {
    "pmap": (
        "gpt2-124m",
        {"parallel.shard_optimizer": False},
        {"all-reduce"},
        {"all-gather", "reduce-scatter", "all-to-all"},
    ),
    "sharded optimizer": ("fast-124m", {}, {"reduce-scatter", "all-gather", "all-to-all"}, set()),
    "sharded AdamW": ("gpt2-124m", {}, {"reduce-scatter", "all-gather"}, {"all-to-all"}),
    "full sharding": ("gpt2-124m", MESH, {"reduce-scatter", "all-gather"}, set()),
    "tensor": ("fast-124m", MESH | {"parallel.tensor": 2}, {"all-reduce", "all-gather"}, set()),
    "scan": (
        "gpt2-774m",
        MESH | {"model.layers": 26, "train.remat": True, "train.microbatches": 4},
        {"reduce-scatter", "all-gather"},
        set(),
    ),
}


@pytest.fixture(autouse=True)
def plan_for_the_compilers_jax(monkeypatch):
    monkeypatch.setattr(cudnn, "COMPUTES_MASK_GRADIENT", False)


def skip_without_libtpu(hardware):
    has_libtpu = any(Path(os.environ["LM_COMPILERS"]).glob("lib/*/site-packages/libtpu"))
    if hardware.startswith("v") and not has_libtpu:
        pytest.skip(NO_LIBTPU)


def compile_plan(hardware, preset, settings, is_whole=False):
    skip_without_libtpu(hardware)
    options = {
        "hardware": hardware,
        "overrides": settings if is_whole else {"model.layers": 2} | settings,
    }
    compiled = lm.plan(preset, save_hlo="step.hlo", **options).figures
    assert compiled["memory_source"] == "compiler"
    ratio = lm.plan(preset, **options).figures["memory_bytes"] / compiled["memory_bytes"]
    return ratio, Path("step.hlo").read_text()


def run_of(objective):
    """A preset, and the settings that it needs."""
    if objective == "causal":
        return "gpt2-124m", {}
    if objective == "seq2seq":
        return "transformer-base", {"data.pairs": write_pairs(20)}
    settings = {"data.tokenizer": "gpt2", "train.objective": objective}
    if objective == "permutation":
        settings |= {"model.positions": "relative", "model.token_types": 0}
    elif objective == "classify":
        table = str(write_rows("a.jsonl", reviews(20)))
        settings |= {"data.sources": table, "data.column": "review", "data.label": "mood"}
    return "bert-base", settings


def matmul_inputs(hlo):
    """Their types. A TPU rounds a convolution's inputs to bfloat16, unless told not to."""
    if " convolution(" in hlo:
        return {"f32" if "operand_precision={highest" in hlo else "bf16"}
    types = dict(re.findall(r"%([\w.-]+) = (\w+)\[", hlo))
    calls = re.findall(r' custom-call\((.*?)\), custom_call_target="__cublas', hlo)
    calls += re.findall(r" dot\((.*?)\)", hlo)
    return {types[name] for call in calls for name in re.findall(r"%([\w.-]+)", call)[:2]}


def collectives(hlo):
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all"
    found = set(re.findall(rf" = .*\[[\d,]*\d{{3}}.* ({kinds})(?:-start)?\(", hlo))
    return found | ({"reduce-scatter"} if "all-reduce-scatter" in hlo else set())  # a TPU's fusion


@pytest.mark.parametrize("hardware", ATTENTION)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_step_compiles_as_it_should(hardware, layout, capsys):
    preset, settings, wanted, unwanted = LAYOUTS[layout]
    is_priced = hardware == "h100x8" and not settings
    ratio, hlo = compile_plan(hardware, preset, settings, is_whole=is_priced)
    assert all(kernel in hlo for kernel in ATTENTION[hardware])
    assert wanted <= collectives(hlo) and not unwanted & collectives(hlo)
    assert matmul_inputs(hlo) == {"bf16"}
    assert "reshard" not in capsys.readouterr().err
    assert 1 <= ratio <= 1.3
    if is_priced:
        check_price(preset, hlo)


def test_each_priced_preset_is_among_the_layouts():
    assert {preset for preset, settings, *_ in LAYOUTS.values() if not settings} == set(MODELLED)


@pytest.mark.parametrize("hardware", ATTENTION)
@pytest.mark.parametrize("mode", [{}, MESH | {"parallel.tensor": 2}], ids=["pmap", "mesh"])
def test_isolated_documents_keep_the_fused_kernel(hardware, mode):
    ratio, hlo = compile_plan(hardware, "gpt2-124m", {"train.isolate_documents": True} | mode)
    with_mask = ["__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"]
    assert all(k in hlo for k in (with_mask if hardware == "h100x8" else ATTENTION[hardware]))
    assert 1 <= ratio <= 1.3


@pytest.mark.parametrize("hardware", ATTENTION)
@pytest.mark.parametrize("how", [{}, MESH | {"lora.rank": 8}], ids=["all weights", "LoRA"])
def test_answers_alone_compile_with_the_fused_kernel(hardware, how):
    shape = ModelConfig(layers=2, vocab_size=50_304)
    RunFolder(Path("base")).create(Config(model=shape), byte_tokenizer(), {})
    save_arrays(RunFolder(Path("base")), 1, {"parameters": {"only its shape is read": np.ones(1)}})
    write_rows("a.jsonl", [{"prompt": prompt, "completion": "c"} for prompt in "ab"])
    settings = {"train.init": "base", "data.sources": "a.jsonl", "train.batch_size": 256} | how
    ratio, hlo = compile_plan(hardware, "instruct", settings)
    assert ("fmha" if hardware == "h100x8" else "splash_mha_fwd") in hlo and " conditional(" in hlo
    assert 1 <= ratio <= 1.6


@pytest.mark.parametrize("hardware", ATTENTION)
@pytest.mark.parametrize("mode", [{}, MESH | {"parallel.tensor": 2}], ids=["pmap", "mesh"])
def test_the_2017_base_model_compiles_with_the_fused_kernel(hardware, mode, capsys):
    ratio, hlo = compile_plan(hardware, "transformer-base", {"data.pairs": write_pairs(20)} | mode)
    assert ("fmhaScaleBiasSoftmaxBackward" if hardware == "h100x8" else "splash_mha_dkv") in hlo
    assert matmul_inputs(hlo) == {"bf16"} and "all-reduce" in collectives(hlo)
    assert "reshard" not in capsys.readouterr().err
    assert 1 <= ratio <= 1.3


@pytest.mark.parametrize("hardware", ATTENTION)
@pytest.mark.parametrize("mode", [{}, MESH | {"parallel.tensor": 2}], ids=["pmap", "mesh"])
@pytest.mark.parametrize("objective", ["masked", "permutation", "classify"])
def test_the_other_objectives_compile(hardware, mode, objective, capsys):
    preset, settings = run_of(objective)
    ratio, hlo = compile_plan(hardware, preset, settings | mode)
    assert (("fmha" if hardware == "h100x8" else "splash_mha_dkv") in hlo) == (
        objective != "permutation"
    )
    assert ("fmhaScaleBias" in hlo) == (hardware == "h100x8" and objective == "classify")
    assert matmul_inputs(hlo) == {"bf16"}
    assert ("all-reduce" if mode else "reduce-scatter") in collectives(hlo)
    assert "reshard" not in capsys.readouterr().err
    assert 1 <= ratio <= 2


@pytest.mark.parametrize("objective", ["causal", "seq2seq", "masked", "permutation", "classify"])
def test_a_deterministic_step_neither_sorts_its_updates_nor_loops_over_them(objective):
    """Those are XLA's two ways to make a scatter repeat its results."""
    preset, settings = run_of(objective)
    if objective != "permutation":  # Only with two does a block take its whole stream as queries.
        settings["model.layers"] = 1
    if objective == "seq2seq":
        settings["model.encoder_layers"] = 1
    ratio, hlo = compile_plan("h100x8", preset, settings | {"train.deterministic": True})
    loops = re.findall(r".* while\(.*", hlo)
    trips = re.findall(r'"known_trip_count":{"n":"(\d+)"', hlo)
    assert " sort(" not in hlo
    assert len(trips) == len(loops) and max(map(int, trips), default=0) <= 64
    assert matmul_inputs(hlo) == {"bf16"} and 1 <= ratio <= 2


# The compilers' JAX computes the gradient of a bias, just as an older one does that of a mask.
MASK_AS_BIAS = """
import jax
from lm import plugin

attention = jax.nn.dot_product_attention

def with_bias(*heads, mask, **options):
    return attention(*heads, bias=jax.numpy.where(mask, 0, -1e9).astype("bfloat16"), **options)

if jax.config.jax_num_cpu_devices < 1:  # Only in the compiler's process, and not in pytest's.
    jax.nn.dot_product_attention = with_bias

@plugin.mask("as_bias")
class Near(plugin.MaskRule):
    def sees(self, query, key):
        return query - key < 100
"""


def test_the_estimate_covers_the_masks_gradient_of_an_older_jax(monkeypatch):
    import_plugin(write("as_bias.py", MASK_AS_BIAS))
    settings = {"model.layers": 1, "model.mask": "as_bias", "model.context": 8192}
    settings |= {"train.batch_size": 8, "train.isolate_documents": True}
    options = {"hardware": "h100x1", "overrides": settings}
    counted = lm.plan("gpt2-124m", compile=True, **options).figures["memory_bytes"]
    assert lm.plan("gpt2-124m", **options).figures["memory_bytes"] < counted
    monkeypatch.setattr(cudnn, "COMPUTES_MASK_GRADIENT", True)
    assert 1 <= lm.plan("gpt2-124m", **options).figures["memory_bytes"] / counted <= 1.3


def test_float32_shows_as_float32_on_another_card():
    settings = {"train.precision": "float32", "train.batch_size": 8, "model.layers": 1}
    ratio, hlo = compile_plan("rtx4090x1", "gpt2-124m", settings)
    assert matmul_inputs(hlo) == {"f32"} and "fmha" not in hlo and not collectives(hlo)
    assert 1 <= ratio <= 1.3


def test_two_hosts_of_a100s_compile_too():
    ratio, hlo = compile_plan("a100-80x16", "gpt2-124m", {"model.layers": 1})
    assert "num_partitions=16" in hlo and "fmha" in hlo and 1 <= ratio <= 1.3


def test_the_dials_depth_24_fits_eight_h100s():
    """Its layers are in a scan here, which compiles sooner."""
    plan = lm.plan(depth=24, hardware="h100x8", compile=True, overrides={"train.scan": True})
    assert plan.fits and not plan.warnings
    assert (plan.figures["memory_source"], plan.figures["attention"]) == ("compiler", "cudnn")
