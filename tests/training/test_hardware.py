"""Plans for hardware that is not attached, and the check against the compiled step."""

import json
import os
import sys
from pathlib import Path

import jax
import pytest

import lm
from lm.planning import description, layout
from lm.runs.folder import RunFolder
from lm.runtime import devices, hosts
from lm.runtime.hardware import GPUS, TPUS, find_hardware, torus
from lm.training import launching
from lm.training.compilation import compilers, lowering
from tests.helpers import QUICK, column, finish, prose, start, train_quickly, write


def test_the_command_prices_gpt2_on_eight_h100s_as_one_would_by_hand():
    command = ["train", "gpt2-124m", "--dry-run", "--hardware", "h100x8", "--price", 24, "--json"]
    found = json.loads(finish(start("lm", *command))[0])
    tokens = 19_073 * 524_288
    flops = tokens * (6 * (12 * 12 * 768**2 + 50257 * 768) + 12 * 12 * 768 * 1024)
    hours = flops / (0.4 * 8 * 989e12) / 3600
    expected = {"parameters": 124_439_808, "tokens": tokens, "flops": flops, "microbatches": 1}
    expected |= {"remat": False, "attention": "cudnn", "memory_source": "estimate"}
    expected |= {"hours": pytest.approx(hours), "cost": pytest.approx(24 * hours)}
    assert {key: found[key] for key in expected} == expected and not os.listdir()
    text = lm.plan("gpt2-124m", hardware="h100x8", price=24, mfu=0.5)
    assert "0.60 hours, if it reaches 50% of the peak (MFU); $14.40 at $24.00 an hour" in text


@pytest.mark.parametrize(
    ("name", "hosts", "expected"),
    [
        ("a100-80x1", None, "1 x NVIDIA A100-SXM4-80GB in bfloat16, on 1 host"),
        ("RTX4090x2", None, "2 x NVIDIA GeForce RTX 4090 in bfloat16, on 1 host"),
        ("h100x32", None, "32 x NVIDIA H100 80GB HBM3 in bfloat16, on 4 hosts"),
        ("l40sx4", 3, "12 x NVIDIA L40S in bfloat16, on 3 hosts"),
        ("v5litepod-8", None, "8 x TPU v5 lite in bfloat16, on 1 host"),
        ("v5p-64", None, "32 x TPU v5 in bfloat16, on 8 hosts"),
        ("tpu7x-16", None, "16 x TPU7x in bfloat16, on 2 hosts"),
    ],
)
def test_a_name_gives_its_devices_and_their_kernel(name, hosts, expected):
    plan = lm.plan("gpt2-124m", hardware=name, hosts=hosts)
    assert expected in plan and plan.figures["fits"] and plan.figures["hours"]
    assert plan.figures["attention"] == ("splash" if "TPU" in expected else "cudnn")


def test_slices_have_googles_shapes():
    assert [torus(chips, 2) for chips in (1, 8, 64)] == [(1, 1), (2, 4), (8, 8)]
    assert [torus(chips, 3) for chips in (4, 16, 32)] == [(2, 2, 1), (2, 2, 4), (2, 4, 4)]
    named = ("h100-nvl", "b200", "l40s", "a10", "rtx4090", "rtx5090", "tpu7x-8")
    assert all(find_hardware(name).chip.tflops > 100 for name in named)


def test_the_plan_says_what_will_lower_the_utilisation():
    assert "computes 1,024 sequences for a batch of 512" in lm.plan(
        "gpt2-124m", hardware="h100x1024"
    )
    assert "Warning" not in lm.plan("gpt2-124m", hardware="h100x24")
    plan = lm.plan("gpt2-124m", hardware="h100x8", overrides={"train.remat": True})
    assert "rematerialisation makes harder" in plan


def test_a_t4_is_planned_in_float32_against_its_float32_peak():
    plan = lm.plan("gpt2-124m", hardware="t4")
    assert "1 x Tesla T4 in float32" in plan and "40% of the float32 peak" in plan
    assert plan.figures["attention"] == "plain" and plan.figures["fits"] and "Warning" not in plan
    assert plan.figures["hours"] == pytest.approx(plan.figures["flops"] / (0.4 * 8.1e12) / 3600)
    plan = lm.plan("gpt2-124m", hardware="t4x2", overrides={"train.precision": "bfloat16"})
    assert "no bfloat16 arithmetic" in plan and plan.figures["hours"] is None
    with pytest.raises(lm.UserError, match="A100's generation"):
        lm.plan("gpt2-124m", hardware="t4", overrides={"train.attention": "cudnn"})


def test_the_plan_counts_each_hosts_memory_for_a_save(monkeypatch):
    monkeypatch.setattr(description, "host_memory_bytes", lambda: 10**8)  # It is not theirs.
    state = 3 * 4 * 124_439_808  # the weights and Adam's two averages, in float32
    one, four = (lm.plan("gpt2-124m", hardware=name) for name in ("h100x8", "h100x32"))
    assert [plan.figures["save_memory_bytes"] for plan in (one, four)] == [state, state // 4]
    assert "Saving: about 1.5 GB of each host's own memory" in one and "Warning" not in one


def test_a_host_that_could_not_hold_a_save_is_refused_before_any_text_is_read(monkeypatch):
    cards = devices.stand_in_devices(1, 1, find_hardware("h100"))
    monkeypatch.setattr(hosts, "all_devices", lambda _: cards)
    monkeypatch.setattr(devices, "stand_in_devices", lambda *_: cards)
    monkeypatch.setattr(description, "host_memory_bytes", lambda: 1000)
    write("corpus.txt", prose(150))
    assert "Warning: A save copies" in lm.plan(data="corpus.txt", overrides=QUICK)
    monkeypatch.setattr(launching, "corpus_for", None)
    with pytest.raises(lm.UserError, match=r"host's own memory, and it has 1\.0 kB"):
        train_quickly()


def test_gpt2_774m_fits_a_24_gb_card():
    assert lm.plan("gpt2-774m", hardware="rtx4090x1").figures["fits"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": "h900x8"}, ".*".join([*GPUS, *TPUS])),
        ({"hardware": "v5e-6"}, "v5e-4, v5e-8"),
        ({"hardware": "h100x0"}, "from 1 to"),
        ({"hardware": "h100x20"}, "h100x5 --hosts 4"),
        ({"hardware": "h100x16", "hosts": 2}, "h100x8 --hosts 2"),
        ({"hardware": "h100x8", "devices": 2}, "Leave out --devices"),
        ({"price": float("nan")}, "dollars an hour"),
        ({"mfu": 40}, "such as 0.4"),
        ({"save_hlo": "missing/step.hlo"}, "folder that exists"),
        ({"compile": True, "hosts": 2}, "h100x16"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(lm.UserError, match=message):
        lm.plan("gpt2-124m", **options)


def test_a_plans_flag_does_not_start_a_real_run():
    _, err = finish(start("lm", "train", "--hardware", "h100x8"), status=2)
    assert "Add --dry-run" in err and not os.listdir()


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for the compilers' Python: it notes what it is given, and answers in turn."""

    def install(*answers, says="", status=0):
        notes = Path("notes").absolute()
        program = f"""#!{sys.executable}
import json, os, sys
with open({str(notes)!r}, "a+") as notes:
    print(json.dumps(dict(os.environ) | json.load(sys.stdin)), file=notes)
    notes.seek(0)
    json.dump({answers!r}[len(notes.readlines()) - 1], open("answer.json", "w"))
print({says!r}, file=sys.stderr)
sys.exit({status})
"""
        write("fake/bin/python", program).chmod(0o755)
        monkeypatch.setenv("LM_COMPILERS", "fake")
        return lambda: [json.loads(line) for line in notes.read_text().splitlines()]

    return install


@pytest.mark.parametrize(("name", "extra"), [("h100x8", "cuda13"), ("v5e-8", "tpu")])
def test_a_missing_compiler_is_named_with_its_command(compiler, monkeypatch, name, extra):
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "0")
    asked = compiler({"installed": False})
    with pytest.raises(lm.UserError, match=rf"make compilers.*pip install 'jax\[{extra}\]'"):
        lm.plan("gpt2-124m", hardware=name, compile=True)
    assert asked()[0]["TPU_SKIP_MDS_QUERY"] == "1" and asked()[0]["JAX_PLATFORMS"] == "cpu"
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "0"


def test_a_compilers_failure_and_its_warning_reach_the_user(compiler, monkeypatch, capsys):
    compiler({}, says="No such kernel", status=1)
    with pytest.raises(lm.UserError, match="status 1:\nNo such kernel"):
        lm.plan("gpt2-124m", hardware="h100x8", compile=True)
    os.remove("notes")
    compiler(
        {"installed": True, "bytes": 10**9, "mask_gradient": False},
        says="[SPMD] Involuntary full rematerialization.",
    )
    monkeypatch.setattr(compilers, "NO_NETWORK", ("false",))
    lm.plan("gpt2-124m", hardware="h100x8", compile=True)
    err = capsys.readouterr().err
    assert "to reshard" in err and "not cut off from the network" in err


@pytest.mark.parametrize("first", [10**11, None], ids=["too large", "refused"])
def test_a_plan_steps_down_until_the_compiler_agrees(compiler, first):
    asked = compiler(
        *(
            {"installed": True, "bytes": count, "mask_gradient": False}
            for count in (first, 5 * 10**10)
        )
    )
    found = lm.plan("gpt2-124m", hardware="h100x8", compile=True).figures
    assert [request["layout"]["microbatch_size"] for request in asked()] == [64, 32]
    assert (found["microbatches"], found["memory_bytes"]) == (2, 5 * 10**10)
    assert found["memory_source"] == "compiler"


def test_the_attached_devices_compile_the_plan_too():
    write("corpus.txt", prose(150))
    plan = lm.plan(data="corpus.txt", overrides=QUICK, devices=2, save_hlo="step.hlo")
    assert "by the compiler's count" in plan and "all-reduce" in Path("step.hlo").read_text()
    assert plan.figures["memory_bytes"] > 4 * 10_000


@pytest.mark.slow
def test_training_steps_down_where_the_estimate_is_too_low(monkeypatch, capsys):
    write("corpus.txt", prose(900))
    settings = {"train.batch_size": 32, "train.steps": 2}
    whole = lm.plan(data="corpus.txt", overrides=QUICK | settings, devices=1, compile=True)
    train_quickly("whole", **settings)
    estimate = layout.memory_needed
    monkeypatch.setattr(layout, "memory_needed", lambda *arguments: estimate(*arguments) // 10)
    small = settings | {"train.memory_gb": 0.8e-9 * whole.figures["memory_bytes"]}
    train_quickly(**small)
    assert "does not fit as 1 x 32 sequences" in capsys.readouterr().err
    assert RunFolder(Path("run")).record().starts[0]["microbatches"] > 1
    assert column("run", "loss") == pytest.approx(column("whole", "loss"), abs=1e-5)
    train_quickly("named", **small, train__microbatches=1, train__remat=False)
    assert "by the compiler's count, a step does not fit" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{}, {"parallel.mode": "mesh"}], ids=str)
@pytest.mark.slow
def test_that_check_costs_no_second_compilation(monkeypatch, settings):
    write("corpus.txt", prose(150))
    compiled, check = [], lowering.compile_step

    def note(event, _, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    def check_and_listen(*arguments):
        result = check(*arguments)
        jax.monitoring.register_event_duration_secs_listener(note)
        return result

    monkeypatch.setattr(lowering, "compile_step", check_and_listen)
    try:
        train_quickly(devices=2, **settings)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    programs = [name for name in compiled if name != "jit(schedule)"]  # That is a single number.
    assert len(programs) == 1  # the validation
