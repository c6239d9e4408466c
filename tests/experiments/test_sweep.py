import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from filelock import SoftFileLease

import lm
from lm import locks
from lm.cli.sweep import _grid_and_overrides
from lm.config.data import DataConfig
from lm.data.prepare import prepare_corpus
from lm.experiments.sweep import CLAIMS, SweepCommand, SweepWorker
from lm.locks import locked
from lm.runs import outcome
from lm.runs.folder import RunFolder
from tests.helpers import QUICK, ROOT, prose, read_rows, write, write_pairs

RATE = "optimizer.learning_rate"
TYPED = [f"{key}={value}" for key, value in QUICK.items()]


def names(grid, seeds=1, **overrides):
    settings = {key.replace("__", "."): value for key, value in overrides.items()}
    trials = SweepCommand("tiny", settings, None, Path("out")).trials(grid, seeds, record=True)
    return [trial.run.path.name for trial in trials]


def sweep(grid, seeds=1, **overrides):
    if not Path("text.txt").exists():
        write("text.txt", prose(3000))
    settings = {k: v for k, v in (QUICK | overrides).items() if k not in grid}
    return lm.sweep(
        "tiny", grid, data="text.txt", out="out", seeds=seeds, overrides=settings, devices=1
    )


def test_commas_make_a_list_only_of_what_holds_one_value():
    typed = ["model.width=8,16", "data.weights=3,1", r"train.sample_prompt=Yes\, sir"]
    typed += ["lora.targets=key,up", "lora.targets=query", "model.layers+train.steps=1+1e+1,2+1k"]
    assert _grid_and_overrides([each.split("=") for each in typed]) == (
        {
            "model.width": ["8", "16"],
            "lora.targets": ["key,up", "query"],
            ("model.layers", "train.steps"): [("1", "1e+1"), ("2", "1k")],
        },
        {"data.weights": "3,1", "train.sample_prompt": "Yes, sir"},
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.width=64,"], "empty value"),
        (["model.context=2,048"], "no commas"),
        (["model.width=64,x"], "model.width is 'x'"),
        (["model.widht=64,128"], "Did you mean model.width"),
        (["model.width+train.steps=64+5,128"], "takes 2 values at a time"),
        (["train.seed=1,2", "--seeds", "2"], "not both"),
        (["data.tokenizer=char,bytes", "--tokenizer", "gpt2"], "given twice"),
        (["--seeds", "100000"], "10,000 at most"),
        (["--price", "3"], "--dry-run"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_made(run_here, arguments, message):
    status, _, errors = run_here("sweep", "tiny", *arguments, "--out", "out")
    assert status == 2 and message in errors and not Path("out").exists()


def test_a_folder_of_other_things_is_refused():
    write("out/notes.txt", "mine")
    with pytest.raises(lm.UserError, match="no sweep"):
        names({})
    assert os.listdir("out") == ["notes.txt"]


def test_a_longer_grid_knows_its_runs_however_they_are_spelled():
    first = [f"{RATE}=0.01,seed=0", f"{RATE}=0.02,seed=0"]
    assert names({RATE: [0.01, 0.02, "1e-2"]}) == first
    assert names({RATE: ["2e-2"]}, 2, log__sample_every=5) == [first[1], f"{RATE}=0.02,seed=1"]
    both = names({RATE: [0.01], "model.qk_norm": [True, False]})  # The preset has it on.
    assert both == [first[0], f"{RATE}=0.01,model.qk_norm=false,seed=0"]
    assert names({RATE: [0.01]}, train__steps=7)[0] not in both


def test_names_are_safe_and_distinct():
    found = names({"train.sample_prompt": ["../a b", "../A b", "$(x)/" * 99]})
    assert len({name.lower() for name in found}) == 3
    assert all(len(name) < 200 and not set(name) & set("/ $") for name in found)


def test_an_edited_file_of_settings_gives_other_runs():
    def name_with(steps):
        write("mine.toml", f'preset = "tiny"\n[train]\nsteps = {steps}\n')
        return SweepCommand("mine.toml", {}, None, Path("out")).trials({}, 1, record=True)[0].run

    assert name_with(5) != name_with(9) != name_with(5) == name_with(5)


@pytest.mark.slow
def test_a_sweep_is_its_runs_and_goes_on_past_one_that_diverges(run_here):
    write("text.txt", prose(3000))
    command = ["sweep", "tiny", *TYPED[:-2], "train.batch_size=4", "train.steps=30", "--json"]
    command += ["--data", "text.txt", "--out", "out", "--devices", "1", "--seeds", "2"]
    planned = json.loads(run_here(*command, f"{RATE}=100,0.01", "--dry-run")[1])
    assert (planned["runs_left"], planned["tokens"]) == (4, 4 * 30 * 4 * 16)
    assert not Path("out").exists()

    status, out, _ = run_here(*command, f"{RATE}=100,0.01")
    [group], [lost] = json.loads(out)["groups"], json.loads(out)["left_out"]
    assert not status and lost["diverged"] and lost["settings"] == {RATE: 100}
    settings = QUICK | {"train.steps": 30, RATE: 0.01, "train.seed": 1}
    alone = lm.train("tiny", data="text.txt", out="alone", overrides=settings, devices=1)
    assert group["by_seed"][1] == pytest.approx(alone.val_loss, abs=1e-9)
    assert group["flops"] * 4 == pytest.approx(planned["flops"])

    for checkpoints in Path("out").glob("*/checkpoints"):  # The sweep needs none.
        shutil.rmtree(checkpoints)
    before = {path: path.stat().st_mtime_ns for path in Path("out").glob("*/*.json*")}
    planned = json.loads(run_here(*command, f"{RATE}=100,0.01,0.003", "--dry-run")[1])
    status, out, _ = run_here(*command, f"{RATE}=100,0.01,0.003")
    assert planned["runs_left"] == 2 and json.loads(out)["groups"][1]["interval"]
    assert before == {path: path.stat().st_mtime_ns for path in before}

    write("text.txt", prose(2000))
    status, _, errors = run_here(*command, f"{RATE}=0.5")
    assert status == 2 and "its corpus had" in errors


@pytest.mark.slow
def test_blocks_hold_the_loss_of_their_own_text_at_any_batch_size():
    runs = sweep({"train.batch_size": [4, 3]}, **{"train.eval_every": 6}).finished
    four, three = (np.array(RunFolder(run).outcome().sources[0].blocks) for run in runs)
    np.testing.assert_array_equal(four[:, 1:], three[:, 1:])
    rows = -(-int(four[:, 1].sum()) // 16)
    first = lm.score(runs[0], limit=rows // 16)  # by the inference engine
    assert (first["loss"], first["tokens"]) == pytest.approx((four[0, 0] / four[0, 1], four[0, 1]))

    # A run gains them if it has none or may score more, and loses them if it is trained further.
    sweep({"train.batch_size": [3]}, **{"train.eval_every": 6, "train.final_eval_tokens": 10**7})
    assert RunFolder(runs[1]).outcome().max_tokens == 10**7
    (runs[0] / "outcome.json").unlink()
    sweep({"train.batch_size": [4]}, **{"train.eval_every": 6})
    np.testing.assert_allclose(RunFolder(runs[0]).outcome().sources[0].blocks, four)
    longer = QUICK | {"train.steps": 9}
    lm.train("tiny", data="text.txt", out=runs[0], overrides=longer, stop_at=8, devices=1)
    assert RunFolder(runs[0]).outcome() is None


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"parallel.shard_optimizer": True}])
def test_a_run_that_stopped_early_is_compared_by_its_best_step(layout):
    write("text.txt", prose(3000)), write("other.txt", "0123456789 " * 200)
    settings = QUICK | {"train.steps": 200, "train.eval_every": 5, "train.patience": 2}
    settings |= {"data.val": "other.txt"} | layout
    run = lm.train("tiny", data="text.txt", out="run", overrides=settings, devices=2)
    last = read_rows(run.path / "metrics.jsonl")[-1]["val_loss"]
    assert lm.compare("run")["groups"][0]["val_loss"] == pytest.approx(run.val_loss) != last
    assert RunFolder(run.path).outcome().step == run.best_step < run.step


@pytest.mark.slow
def test_real_tokenizers_share_a_text_and_other_text_does_not():
    sweep({"data.tokenizer": ["bytes", "bpe:300"]})
    found = lm.compare("out")
    for group in found["groups"]:
        logged = read_rows(Path("out", group["runs"][0], "metrics.jsonl"))[-1]
        assert group["val_bits_per_byte"] == pytest.approx(logged["val_bits_per_byte"])
    assert list(found["groups"][0]["settings"]) == ["data.tokenizer"]
    write("other.txt", prose(3000)[::-1])
    lm.train("tiny", data="other.txt", out="other", overrides=QUICK, devices=1)
    with pytest.raises(lm.UserError, match="different text"):
        lm.compare(["out", "other"])


@pytest.mark.slow
def test_one_that_cannot_be_trained_and_text_that_changes_midway(monkeypatch):
    done = sweep({"model.context": [100_000, 16], RATE: [0.01, 0.02]})
    assert (len(done.finished), len(done.failed)) == (2, 2)
    shutil.rmtree("out")
    monkeypatch.setattr(
        SweepWorker, "_announce", lambda _, t: write("text.txt", prose(3000 + t.seed))
    )
    with pytest.raises(lm.UserError, match="text has changed"):
        sweep({}, seeds=2)


@pytest.mark.slow
def test_a_start_that_has_trained_on_is_not_taken_for_another_seed():
    write("text.txt", prose(3000))
    base = partial(lm.train, "tiny", data="text.txt", out="base", overrides=QUICK, devices=1)
    tune = partial(lm.sweep, data="text.txt", init="base", out="out", devices=1)
    base(stop_at=3)
    tune(seeds=1, overrides={"train.steps": 2})
    base()
    with pytest.raises(lm.UserError, match="--init names has changed"):
        tune(seeds=2, overrides={"train.steps": 2})


@pytest.mark.slow
def test_a_sketch_knows_the_held_out_text_and_which_side_is_scored(monkeypatch):
    def sketch(**data):
        return outcome.sketches_of(prepare_corpus(DataConfig(tokenizer="bytes", **data)))[0]

    monkeypatch.setattr(outcome, "SKETCHED_BYTES", 2000)
    a, b = write("a.txt", prose(300)), write("b.txt", prose(300).upper()[::-1])
    held_out = [str(write("v.txt", "".join(f"This is line {n}. " for n in range(300))))]
    assert sketch(sources=[str(a)], val=held_out) == sketch(sources=[str(a), str(b)], val=held_out)
    pairs, val = write_pairs(100), write_pairs(5, "val", seed=1)
    one_way = sketch(pairs=pairs, val_pairs=val)
    assert outcome.overlap(one_way, sketch(pairs=pairs[::-1], val_pairs=val[::-1])) < 0.1


@pytest.mark.slow
def test_a_live_claim_is_passed_over_and_a_lost_machines_is_taken(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)
    lost = Path("out", CLAIMS, "seed=1")
    lost.mkdir(parents=True)
    with SoftFileLease(lost / locks.LEASE_FILE, lease_duration=1):
        marker = (lost / locks.LEASE_FILE).read_text()
    (lost / locks.LEASE_FILE).write_text(marker.replace(os.uname().nodename, "another-machine"))
    with locked(Path("out", CLAIMS, "seed=0")):
        done = sweep({}, seeds=2)
    assert (done.elsewhere, done.finished) == ([Path("out/seed=0")], [Path("out/seed=1")])


@pytest.mark.slow
def test_two_copies_train_each_run_once():
    write("text.txt", prose(3000))
    command = [sys.executable, "-m", "lm", "sweep", "tiny", *TYPED, "--data", "text.txt"]
    command += ["--out", "out", "--seeds", "6", "--devices", "1"]
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    copies = [subprocess.Popen(command, **options) for _ in range(2)]
    outputs = [copy.communicate() for copy in copies]
    assert [copy.returncode for copy in copies] == [0, 0], outputs
    counts = [errors.count("Its validation loss") for _, errors in outputs]
    assert sum(counts) == 6 and min(counts) > 0
    assert any("Validation loss in nats" in out for out, _ in outputs)
