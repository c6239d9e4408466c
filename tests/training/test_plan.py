import os
import re
from pathlib import Path

import jax
import pytest

import lm
from lm.config.schema import Config
from lm.objectives.settings import load_config
from lm.planning import layout
from lm.planning.flops import flops_per_token
from lm.training.compilation.lowering import compile_step, lower_step
from tests.helpers import GPT2, QUICK, prepare, prose, train_quickly, write


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("gpt2-124m", 124_439_808),
        ("gpt2-355m", 354_823_168),
        ("gpt2-774m", 774_030_080),
        ("gpt2-1558m", 1_557_611_200),
    ],
)
def test_a_dry_run_counts_the_public_models_parameters_and_allocates_none(preset, parameters):
    before = sum(array.nbytes for array in jax.live_arrays())
    plan = lm.plan(preset, devices=1)
    assert f"{parameters:,} parameters" in plan and "0.99 epochs" in plan
    assert sum(array.nbytes for array in jax.live_arrays()) <= before + 1000
    assert "peak" not in plan and not os.listdir() and not os.listdir(os.environ["LM_CACHE"])


def test_a_dry_run_downloads_nothing(server):
    server.pages["/a.txt"] = (200, {}, b"text")
    assert "epochs unknown" in lm.plan("shakespeare", data=f"{server.url}/a.txt")
    with pytest.raises(lm.UserError, match="dry run downloads nothing"):
        lm.plan(init="gpt2", data=f"{server.url}/a.txt")
    assert not os.listdir(os.environ["LM_CACHE"])


@pytest.mark.slow
def test_a_dry_run_foresees_the_real_plan(capsys):
    write("corpus.txt", prose(900))
    settings = {"data.tokenizer": "char", "train.steps": 100}
    foreseen = lm.plan(data="corpus.txt", out="run", overrides=QUICK | settings, devices=1)
    assert os.listdir() == ["corpus.txt"] and not os.listdir(os.environ["LM_CACHE"])
    train_quickly(stop_at=1, **settings)
    real = capsys.readouterr().err
    assert all(
        line.replace("about ", "") in real.replace("about ", "")
        for line in foreseen.splitlines()
        if not line.startswith(("Time:", "Disk:"))
    )
    assert "would resume run at step 1" in lm.plan(
        data="corpus.txt", out="run", overrides=QUICK | settings
    )
    store = prepare("corpus.txt", out="store")
    plan = lm.plan(data="store", overrides={"train.steps": 10})
    assert f"{10 * 12 * 128 / len(store.train):.2f} epochs" in plan


def test_a_dry_run_plans_for_several_hosts():
    plan = lm.plan("gpt2-1558m", overrides={"parallel.mode": "mesh"}, devices=4, hosts=4)
    assert ", on 4 hosts; a mesh of 1 x 16 x 1" in plan and "16 x cpu in " in plan


def test_flops_follow_the_palm_papers_formula():
    weights = 12 * 12 * 768**2 + 50257 * 768
    config = load_config("gpt2-124m", {"model.vocab_size": 50257})
    assert flops_per_token(config) == 6 * weights + 12 * 12 * 768 * 1024


def test_flops_leave_out_the_last_blocks_adapters_for_tokens_that_predict_nothing():
    def flops(rank):
        settings = {"model.layers": 2, "model.vocab_size": 100, "train.init": "base"}
        return flops_per_token(
            load_config("gpt2-124m", settings).changed(
                {"train.objective": "classify", "lora.rank": rank, "lora.targets": ["query"]}
            )
        )

    # The first block runs for all 1,024 tokens of a text, and the second for one of them.
    adapter_weights = 2 * 768
    assert flops(2) - flops(1) == pytest.approx(6 * adapter_weights * (1024 + 1) / 1024, abs=1)


def chosen(batch_size, rows_that_fit, remat=False):
    config = Config(model=GPT2).changed({"train.batch_size": batch_size, "model.layers": 8})
    fitting = config.changed(
        {"train.batch_size": 2 * rows_that_fit, "train.microbatches": 2, "train.remat": remat}
    )
    needed = layout.memory_needed(fitting, layout.choose_layout(fitting, jax.devices()[:1], None))
    return layout.choose_layout(config, jax.devices()[:1], int(needed / layout.USABLE_MEMORY) + 1)


@pytest.mark.parametrize(
    ("batch_size", "rows_that_fit", "expected"), [(24, 5, (6, 4)), (23, 5, (6, 4)), (4, 9, (1, 4))]
)
def test_micro_batches_fit_memory_and_keep_the_batch(batch_size, rows_that_fit, expected):
    found = chosen(batch_size, rows_that_fit)
    assert (found.microbatches, found.microbatch_size, found.remat) == (*expected, False)


def test_remat_comes_only_when_one_sequence_does_not_fit_and_then_a_refusal():
    assert chosen(4, 1, remat=True).remat
    write("corpus.txt", prose(150))
    with pytest.raises(lm.UserError, match=r"does not fit.*train.microbatches=4"):
        train_quickly(train__memory_gb=1e-5)
    assert not Path("run").exists()
    assert "6 x 4 sequences" in lm.plan(
        data="corpus.txt", overrides={"train.batch_size": 24, "train.microbatches": 6}, devices=1
    )


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("gpt2-124m", {"train.remat": True}),
        ("gpt2-124m", {"train.remat": True, "train.scan": False}),
        ("fast-124m", {"train.microbatches": 2}),
    ],
)
@pytest.mark.slow
def test_the_memory_estimate_is_near_the_compilers_own_count(preset, settings):
    sizes = {"model.layers": 2, "model.vocab_size": 50257, "train.batch_size": 8}
    config = load_config(preset, sizes | settings)
    planned = layout.choose_layout(config, jax.devices()[:1])
    ratio = layout.memory_needed(config, planned) / compile_step(lower_step(config, planned))[0]
    assert 1 <= ratio < 3


@pytest.mark.slow
def test_remat_saves_memory_on_a_cpu():
    def counted(remat):
        settings = {"model.layers": 8, "train.batch_size": 64, "train.remat": remat}
        config = Config(model=GPT2).changed(settings)
        return compile_step(lower_step(config, layout.choose_layout(config, jax.devices()[:1])))[0]

    assert counted(remat=True) < counted(remat=False) / 2


@pytest.mark.slow
def test_utilisation_is_shown_only_where_the_peak_is_known(monkeypatch, capsys):
    from lm.runtime import hardware
    from tests.helpers import column

    write("corpus.txt", prose(150))
    monkeypatch.setitem(hardware.BY_KIND, "cpu", hardware.GPUS["l4"]._replace(tflops=1e-3))
    train_quickly("float32")
    assert column("float32", "utilisation") == [None] * 6
    train_quickly(train__precision="bfloat16")
    flops = float(re.findall(r"(\S+) FLOPs", capsys.readouterr().err)[-1]) / (6 * 4 * 16)
    expected = column("run", "tokens_per_second")[-1] * flops / 1e9
    assert column("run", "utilisation")[-1] == pytest.approx(expected, rel=0.01, abs=1e-4)


def test_a_warm_up_as_long_as_the_run_is_pointed_out():
    for steps, warns in ((400, True), (401, False)):
        text = lm.plan("transformer-2017", data="builtin:python", overrides={"train.steps": steps})
        assert ("warmup_steps is 400. Try 40." in text) == warns
