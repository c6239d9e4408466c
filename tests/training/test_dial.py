"""--depth, --minutes, --budget and --fastest. The machine's speed and its clock are made up."""

import json
import math
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.config.presets import read_config
from lm.data import estimate
from lm.data.estimate import CorpusSize
from lm.planning import laws, speed
from lm.runs.folder import RunFolder
from lm.runtime import clock
from lm.runtime.hardware import find_hardware
from lm.training import dry_run, launching
from lm.training.parallel.base import Parallel
from lm.training.setup.resolve import resolve_run
from tests.helpers import QUICK, column, prepare, prose, saved, write

H100S = {"hardware": "h100x8"}
REAL_PROBE = speed.probe
SMALL = {"model.width": 16, "model.context": 16, "data.tokenizer": "bytes", "train.batch_size": 4}
SMALL |= {"model.layers": 1, "train.eval_tokens": 64}
SECONDS_A_BATCH = 0.25


@pytest.fixture(autouse=True)
def laptop(monkeypatch):
    monkeypatch.setattr(speed, "probe", lambda dtype: (1 / 4e11, 3e-10))
    write("corpus.txt", prose(3000))


@pytest.fixture
def seconds(monkeypatch):
    """A clock that moves only when a batch is made, for a step or for validation."""
    ticks, split = [], Parallel.split

    def timed_split(parallel, batch):
        ticks.append(SECONDS_A_BATCH)
        return split(parallel, batch)

    monkeypatch.setattr(Parallel, "split", timed_split)
    monkeypatch.setattr(clock, "now", lambda: sum(ticks))
    return clock.now


def chosen(settings, data=None, preset=None):
    """The settings of a run on eight H100s."""
    launch = resolve_run(preset, data, None, None, settings, is_rented=True)
    machine = dry_run.machine_for(launch, find_hardware("h100x8"), None, None, 0.4)
    return dry_run.with_the_dial(launch, machine).config


def sized(tokens, monkeypatch):
    """Stands in for corpora of so many tokens."""

    def made_up(example_format, *_):
        name, limit = example_format.data.tokenizer, example_format.data.max_tokens or math.inf
        sources = {f"source{n}": min(size, limit) for n, size in enumerate(tokens)}
        size = CorpusSize.exactly(int(name.removeprefix("bpe:")), sources)
        return replace(size, bytes_to_store=2 * sum(sources.values()))

    monkeypatch.setattr(dry_run, "estimate_corpus", made_up)


def train(out="run", **options):
    options["overrides"] = SMALL | options.get("overrides", {})
    return lm.train(**{"data": "corpus.txt", "out": out, "devices": 1} | options)


def assert_same_run(first, second):
    for name in ("loss", "learning_rate"):
        assert column(first, name) == column(second, name)
    assert column(first, "val_loss")[-1] == column(second, "val_loss")[-1]
    jax.tree.map(np.testing.assert_array_equal, saved(first), saved(second))


# The laws


@pytest.mark.parametrize(("depth", "width"), [(12, 768), (13, 896), (24, 1536)])
def test_deep_models_follow_nanochats_laws(depth, width):
    config = chosen({"dial.depth": depth})
    model, batch = config.model, config.tokens_per_step
    tokens = config.train.steps * batch
    assert (model.layers, model.width, model.head_width, model.context) == (depth, width, 128, 2048)
    assert config.data.tokenizer == "bpe:32768"
    assert 8 * 0.99 <= tokens / (12 * depth * width**2 + 32768 * width) <= 12 * 1.02
    assert batch == 2 ** round(math.log2(2**19 * (tokens / 1.32e9) ** 0.383))
    reference, root = chosen({"dial.depth": 12}).optimizer, math.sqrt(batch / 2**19)
    assert reference.weight_decay == pytest.approx(0.28, rel=0.02) and reference.muon_cautious_decay
    assert (reference.muon_learning_rate, reference.learning_rate) == (0.02, 0.008)
    assert reference.embedding_multiplier * 0.008 == pytest.approx(0.3) and model.embedding_norm
    for name, factor in [
        ("muon_learning_rate", root),
        ("learning_rate", root * math.sqrt(768 / width)),
        ("weight_decay", root * 1.32e9 / tokens),
    ]:
        expected = getattr(reference, name) * factor
        assert getattr(config.optimizer, name) == pytest.approx(expected, rel=0.01)
    assert config.data.sources == ("hf:HuggingFaceFW/fineweb-edu:sample-10BT",)
    assert 1.01 * tokens < config.data.max_tokens < 1.15 * tokens


def test_every_depth_gives_a_valid_run_that_is_larger_than_the_last():
    runs = []
    for depth in range(1, 65):
        shape = laws.shape(depth, {})
        size = laws.parameters(shape, int(shape["data.tokenizer"].removeprefix("bpe:")))
        settings = laws.training(depth, shape, laws.best_tokens(depth, size), {})
        config = read_config("dial", shape | settings)
        runs.append((size, config.train.steps * config.tokens_per_step))
    for before, after in pairwise(runs):
        assert all(old < new < 8 * old for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize("depth", [5, 6, 8, 12, 24])
def test_a_short_run_of_a_deep_model_gets_the_batch_that_was_measured_for_so_few_tokens(depth):
    shape = laws.shape(depth, {"model.context": 256})
    settings = laws.training(depth, shape, 1e7, {})
    assert settings["train.batch_size"] * 256 == 5120
    assert settings["optimizer.muon_learning_rate"] == 0.02


@pytest.mark.parametrize(("passes", "depth"), [(3.9, 2), (4.5, 2), (6, 3)])
def test_a_deeper_model_takes_the_spare_time_only_if_it_would_be_the_better(passes, depth):
    """As measured: with two passes, depth 3 loses to depth 2's four."""
    corpus, size = 1e6, passes * 1e6 / 4.3
    candidates = [
        laws.Candidate(2, size, passes * corpus),
        laws.Candidate(3, 2 * size, passes * corpus / 2.2),
    ]
    assert laws.best_depth(candidates, corpus).depth == depth


@pytest.mark.parametrize(
    ("setting", "value", "following"),
    [
        (
            "model.width",
            "1024",
            {"model.heads", "model.hidden", "train.steps", "optimizer.learning_rate"},
        ),
        ("model.width", "100", {"model.heads", "model.hidden", "train.steps"}),
        ("optimizer.muon_cautious_decay", "False", {"optimizer.weight_decay"}),
        ("model.heads", "5", {"model.width"}),
        ("model.kv_heads", "4", {"model.heads"}),
        ("model.vocab_size", "9000", {"data.tokenizer", "train.steps"}),
        ("model.context", "512", {"train.batch_size"}),
        ("data.tokenizer", "bytes", {"train.steps", "data.max_tokens"}),
        ("train.batch_size", "64", {"train.steps", "optimizer.muon_learning_rate"}),
        ("train.steps", "20k", {"train.batch_size", "optimizer.weight_decay", "data.max_tokens"}),
    ],
)
def test_what_depends_on_an_override_follows_it(setting, value, following):
    plain, changed = (chosen({"dial.depth": 12} | each).flat() for each in ({}, {setting: value}))
    assert str(changed[setting]) == value.replace("k", "000")
    assert following <= {key for key in plain if plain[key] != changed[key]}


def test_the_heads_divide_among_the_devices_that_split_a_layer():
    settings = {"dial.depth": 13, "parallel.mode": "mesh", "parallel.tensor": 2}
    assert lm.plan(overrides=settings, **H100S).fits


def test_another_optimizer_is_told_that_the_rates_are_muons():
    def warnings(settings):
        return lm.plan(depth=12, overrides=settings, **H100S).warnings

    adamw = {"optimizer.name": "adamw"}
    assert "rates are those for Muon" in warnings(adamw)[0]
    assert not warnings({}) and not warnings(adamw | {"optimizer.learning_rate": 6e-4})


def test_a_users_file_can_turn_the_dial():
    write("mine.toml", 'preset = "dial"\n[dial]\ndepth = 12\n[model]\nwidth = 640\n')
    assert chosen({}, preset="mine.toml") == chosen({"dial.depth": 12, "model.width": 640})


def test_a_store_brings_its_vocabulary_and_epochs_give_the_length():
    store = prepare("corpus.txt", out="store", tokenizer="bytes")
    figures = lm.plan(data="store", depth=2, overrides={"train.epochs": 7}).figures
    assert figures["tokens"] == pytest.approx(7 * len(store.train), abs=figures["batch_tokens"])
    named = lm.plan(data="corpus.txt", depth=2, overrides={"data.tokenizer": "bytes"})
    assert figures["parameters"] == named.figures["parameters"]


@pytest.mark.slow
def test_flops_give_the_length_and_if_it_is_open_the_depth():
    fixed, free = (
        lm.plan(overrides={"dial.flops": "1.2e18"} | depth, **H100S).figures
        for depth in ({"dial.depth": 8}, {})
    )
    assert (fixed["layers"], free["layers"]) == (8, 12)
    assert [fixed["flops"], free["flops"]] == pytest.approx([1.2e18] * 2, rel=0.001)


# Minutes and dollars


@pytest.mark.slow
def test_a_budget_is_spent_and_more_of_it_buys_a_deeper_model():
    plans = [lm.plan(budget=budget, price=24, **H100S) for budget in (10, 100, 1000)]
    assert [plan.figures["cost"] for plan in plans] == pytest.approx([10, 100, 1000], rel=0.03)
    assert all(plan.fits and "modelled at 40%" in plan for plan in plans)
    small, medium, large = (plan.figures for plan in plans)
    assert small["layers"] < medium["layers"] < large["layers"]
    assert medium["overhead_hours"] > medium["tokens"] / speed.TOKENIZED_A_SECOND / 3600
    assert "runs/100usd-fineweb-edu" in plans[1]
    assert lm.plan(minutes=250, **H100S).figures["flops"] == medium["flops"]
    assert lm.plan(budget=100, price=24, mfu=0.2, **H100S).figures["flops"] < 0.6 * medium["flops"]
    config = chosen({"dial.budget": 1000, "dial.price": 24})
    assert config.data.sources[0].endswith("sample-100BT") and config.data.max_tokens > 1e10


def test_a_preset_that_is_given_minutes_keeps_its_shape_and_reads_only_what_it_needs():
    config, preset = chosen({"dial.minutes": 10}, preset="fast-124m"), read_config("fast-124m")
    assert (config.model, config.optimizer) == (preset.model, preset.optimizer)
    assert config.data.sources == preset.data.sources
    assert 1 < config.data.max_tokens / (config.train.steps * config.tokens_per_step) < 1.15


def test_a_timed_run_reads_all_of_a_local_corpus_or_says_that_it_has_no_time_to(monkeypatch):
    sized([10**9], monkeypatch)
    plan = lm.plan("tiny", data="corpus.txt", minutes=20)
    assert plan.figures["sources"][0]["epochs"] == pytest.approx(plan.figures["tokens"] / 1e9, 0.1)
    with pytest.raises(lm.UserError, match=r"leaves no time to train.* `lm prepare`"):
        lm.plan("tiny", data="corpus.txt", minutes=2)


def test_a_cpus_plan_has_a_time_that_follows_the_machine(monkeypatch):
    def plan():
        return lm.plan("small", data="corpus.txt", price=2, devices=1)

    def in_steps(figures):
        return figures["hours"] - figures["overhead_hours"]

    quick = plan()
    assert "brief test" in quick and quick.figures["cost"] == 2 * quick.figures["hours"]
    assert in_steps(quick.figures) * 3600 > quick.figures["flops"] / 4e11
    monkeypatch.setattr(speed, "probe", lambda dtype: (1 / 4e10, 3e-9))
    assert in_steps(plan().figures) == pytest.approx(10 * in_steps(quick.figures), rel=0.02)
    monkeypatch.setattr(speed, "probe", REAL_PROBE)
    assert 0 < plan().figures["hours"] < math.inf


def test_a_short_plan_on_an_accelerator_gives_its_time_in_seconds():
    plan = lm.plan(depth=7, hardware="h100")
    assert f"Time: {3600 * plan.figures['hours']:.0f} s, if it reaches 40%" in plan


def test_a_plan_says_what_to_expect_only_of_pretraining_to_continue_text():
    assert "Expect: gibberish" in lm.plan(data="corpus.txt", overrides=QUICK)
    assert "smaller GPT-2" in lm.plan(depth=12, **H100S)
    assert "larger GPT-2" in lm.plan(depth=24, **H100S)
    assert "GPT-2 models" not in lm.plan("gpt2-124m", data="corpus.txt", **H100S)
    assert "Expect" not in lm.plan("bert-small", data="corpus.txt", **H100S)


@pytest.mark.slow
def test_a_run_ends_on_time_and_is_the_run_of_its_settings(seconds):
    train(budget=2, price=120)
    assert 0.9 * 60 < seconds() <= 60
    stored = RunFolder(Path("run")).config().flat()
    settings = {key: value for key, value in stored.items() if not key.startswith("dial.")}
    lm.train("tiny", out="plain", overrides=settings, devices=1)
    assert_same_run("run", "plain")


@pytest.mark.slow
def test_resuming_asks_neither_the_clock_nor_the_laws(seconds, monkeypatch):
    write("corpus.txt", prose(30_000))  # Validating all that it holds out would take too long.
    train("whole", minutes=0.5)
    assert seconds() <= 30
    train(minutes=0.5, stop_at=15)
    for module, name in ((speed, "probe"), (launching, "measure_pace"), (laws, "training")):
        monkeypatch.setattr(module, name, None)
    monkeypatch.setattr(laws, "ANCHORS", {1: laws.Anchor(*[0.9] * len(laws.Anchor._fields))})
    train(minutes=0.5)
    assert_same_run("run", "whole")
    for other in ({"minutes": 1}, {"depth": 1}, {"minutes": 0.5, "fastest": True}, {}):
        with pytest.raises(lm.UserError, match=r"begun with --minutes 0\.5,.*another --out"):
            train(**other)
    with pytest.raises(lm.UserError, match=r"train\.batch_size was 4 and is now 2"):
        train(minutes=0.5, overrides={"train.batch_size": 2})

    last = RunFolder(Path("run")).steps()[-1]
    longer = {"train.steps": last + 2}
    assert lm.train(branch=f"run/checkpoints/{last}", overrides=longer, devices=1).step == last + 2


# Small corpora


@pytest.mark.slow
def test_a_timed_run_stops_before_it_learns_a_small_corpus_by_heart(seconds, capsys):
    write("corpus.txt", prose(150))
    free = {key: value for key, value in SMALL.items() if key != "model.layers"}
    run = lm.train(data="corpus.txt", minutes=5, overrides=free, devices=1)
    assert run.path == Path("runs/5min-corpus")
    tokens = RunFolder(run.path).record().corpus["train_tokens"]
    assert 3.8 < run.step * 4 * 16 / tokens <= laws.MOST_PASSES and seconds() < 60
    assert "times as much text" in capsys.readouterr().err


@pytest.mark.slow
def test_less_text_gets_a_smaller_model_and_a_little_less_gets_a_larger_one(monkeypatch):
    def plan(*tokens, minutes=30, **options):
        sized(tokens, monkeypatch)
        return lm.plan(data="corpus.txt", minutes=minutes, devices=1, **options)

    ample = plan(10**8).figures
    notes, play = plan(6000), plan(300_000)
    assert 1 == notes.figures["layers"] < play.figures["layers"] < ample["layers"]
    for small, size in ((notes, 6000), (play, 300_000)):
        assert small.figures["tokens"] <= 4 * size and small.figures["hours"] < 0.1
        assert "times as much text" in small.warnings[0] and len(small.warnings) == 1

    enough = plan(int(ample["tokens"] / 3.4))
    assert enough.figures["layers"] == ample["layers"] and not enough.warnings
    tight = plan(ample["tokens"] // 5)  # The best depth would leave a quarter of its time.
    assert tight.figures["layers"] > ample["layers"] and not tight.warnings
    assert tight.figures["hours"] == pytest.approx(0.5, rel=0.01)

    mixed = plan(10**8, 50_000, overrides={"data.weights": [3, 1]})
    assert 3.9 < mixed.figures["sources"][1]["epochs"] <= 4
    assert "source1 gives only 50,000 tokens" in mixed and "a lower weight" in mixed
    fixed = plan(300_000, overrides={"model.layers": 3})
    assert fixed.figures["hours"] == pytest.approx(0.5, rel=0.01) and "memorise" in fixed


def test_a_depth_keeps_its_shape_on_a_small_corpus_but_not_its_length():
    plan = lm.plan(data="corpus.txt", depth=12, **H100S)
    assert (plan.figures["layers"], plan.figures["width"]) == (12, 768)
    assert plan.figures["sources"][0]["epochs"] <= 4 and "suits --depth 1." in plan


def test_a_plan_limits_the_passes_over_a_corpus_of_which_it_reads_only_the_start(monkeypatch):
    def plan():
        return lm.plan(data="corpus.txt", depth=12, **H100S)

    assert "files' sizes" not in plan()
    monkeypatch.setattr(estimate, "MAX_READ", 1000)
    partly = plan()
    assert partly.figures["sources"][0]["epochs"] <= 4
    assert "times as much text" in partly and "files' sizes" in partly


# --fastest, sweeps and refusals


def test_fastest_adds_its_settings_to_a_modern_layout_in_a_folder_of_its_own(monkeypatch):
    monkeypatch.setattr(laws, "FASTEST", {"model.embedding_norm": True, "model.norm_eps": 0.01})
    asked = {"dial.fastest": True, "model.norm_eps": 0.5}
    for preset, more, name in (("tiny", {}, "tiny"), (None, {"dial.depth": 3}, "depth3")):
        launch = resolve_run(preset, "corpus.txt", None, None, asked | more)
        assert (launch.config.model.embedding_norm, launch.config.model.norm_eps) == (True, 0.5)
        assert launch.run.path == Path(f"runs/{name}-fastest-corpus")


@pytest.mark.slow
def test_a_sweep_turns_the_dial_and_is_compared_by_what_was_asked(run_here):
    command = ["sweep", "dial.depth=1,2", "dial.tokens=2000", "model.context=16", "--seeds", 1]
    command += ["--data", "corpus.txt", "--tokenizer", "bytes", "--out", "grid", "--json"]
    command += ["--devices", 1]
    plan = json.loads(run_here(*command, "--dry-run")[1])
    assert plan["hours"] > 0 and plan["tokens"] == pytest.approx(4000, abs=32)
    for _ in range(2):
        status, out, err = run_here(*command)
        groups = json.loads(out)["groups"]
        assert status == 0 and {json.dumps(each["settings"]) for each in groups} == {
            '{"dial.depth": 1}',
            '{"dial.depth": 2}',
        }
    assert "Passing over 2 runs" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--minutes 0", "above 0, not 0"),
        ("--minutes nan", "above 0, not nan"),
        ("--depth -1", "above 0, not -1"),
        ("--depth 2 model.width=wide", "model.width is 'wide'"),
        ("--minutes 0.05", "leaves no time to train"),
        ("--depth 400", "does not fit"),
        ("--budget 5", "needs --price"),
        ("--budget 5 --price 0", "--price above 0"),
        ("--budget 5 --price 2 --hardware h100x8", "would train on 4 x cpu"),
        ("--budget 5 --price 2 --minutes 3", "each decide"),
        ("--minutes 5 --price 2", "--price is for a plan"),
        ("--depth 5 --hardware h100", "--hardware is for a plan"),
        ("--minutes 5 --depth 3", "set model.layers=3"),
        ("--minutes 5 train.steps=9", "--minutes and train.steps each decide"),
        ("small --minutes 5 train.epochs=1", "--minutes and train.epochs each decide"),
        ("small --depth 3", "takes no preset"),
        ("dial", "needs --depth"),
        ("--depth 2 train.objective=masked", "continue text"),
        ("bert-small --fastest", "continue text"),
        ("gpt2-124m --fastest", "modern layout"),
        ("--minutes 5 --init gpt2", "--minutes is for a new model, and --init"),
        ("--fastest --init gpt2", "--fastest is for a new model, and --init"),
        ("--fastest --branch run/checkpoints/1", "--fastest is for a new model, and --branch"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(run_here, arguments, message):
    status, _, err = run_here("train", *arguments.split(), "--data", "corpus.txt")
    assert status == 2 and message in err
    assert not Path("runs").exists() and "Corpus:" not in err
