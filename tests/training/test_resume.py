"""A run goes on with its own settings, whatever has become of its preset."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.config import presets
from lm.model.stacking import stack_layers
from lm.runs.folder import RunFolder
from tests.helpers import QUICK, ROOT, column, prepare, prose, saved, write

NEW_KEYS = {"model": ["embedding_norm"], "train": ["scan", "z_loss"], "optimizer": ["epsilon"]}


@pytest.fixture(autouse=True)
def own_presets(monkeypatch):
    shutil.copytree(ROOT / "configs", "configs")
    monkeypatch.setattr(presets, "preset_folder", lambda: Path("configs"))
    write("corpus.txt", prose(150))


def train(preset="tiny", out="run", stop_at=None, without=(), **changes):
    overrides = {key: value for key, value in (QUICK | changes).items() if key not in without}
    return lm.train(
        preset, data="corpus.txt", out=out, overrides=overrides, stop_at=stop_at, devices=1
    )


def retune(old, new):
    text = Path("configs/tiny.toml").read_text()
    assert old in text
    write("configs/tiny.toml", text.replace(old, new))


def as_released():
    """Releases 0.1 and 0.2 wrote neither the request nor these keys."""
    record = json.loads(Path("run/config.json").read_text())
    del record["request"]
    record["format_version"] = 1
    for section, keys in NEW_KEYS.items():
        record[section] = {key: v for key, v in record[section].items() if key not in keys}
    write("run/config.json", json.dumps(record))


def stored():
    return RunFolder(Path("run")).config()


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.slow
def test_a_retuned_preset_leaves_a_run_exactly_as_it_would_have_been(is_old, capsys):
    train(out="undisturbed")
    train(stop_at=2)
    if is_old:
        as_released()
    retune("zero_init = true", "zero_init = true\nembedding_norm = true")
    retune("muon_learning_rate = 0.03", "muon_learning_rate = 0.5")
    assert "resume run at step 2" in lm.plan(data="corpus.txt", out="run", overrides=QUICK)
    with pytest.raises(lm.UserError, match=r"run: train.seed was 0 and is now 1\. Undo"):
        train(**{"train.seed": 1})
    train(stop_at=4)
    train()
    assert (
        "model.embedding_norm=False, optimizer.muon_learning_rate=0.03" in capsys.readouterr().err
    )
    np.testing.assert_equal(saved("run"), saved("undisturbed"))


@pytest.mark.slow
def test_a_presets_new_length_does_not_reach_a_run_and_the_users_does():
    retune("steps = 500", "steps = 4")
    train(stop_at=2, without=["train.steps"])
    retune("steps = 4", "steps = 9")
    assert train(without=["train.steps"]).step == 4
    assert train(**{"train.steps": 5, "train.microbatches": 2}).step == 5
    assert train(without=["train.steps"]).step == 9 and stored().train.microbatches is None


@pytest.mark.slow
def test_another_preset_or_an_edited_file_of_ones_own_is_still_refused():
    write("mine.toml", 'preset = "tiny"\n[train]\nz_loss = 1e-4\n')
    train("mine.toml", stop_at=1)
    with pytest.raises(lm.UserError, match=r"muon_learning_rate was 0\.03 and is now 0\.016"):
        train("small")
    write("mine.toml", 'preset = "tiny"\n[train]\nz_loss = 1e-2\n')
    with pytest.raises(lm.UserError, match=r"z_loss was 0\.0001 and is now 0\.01"):
        train("mine.toml")
    as_released()
    with pytest.raises(lm.UserError, match=r"model\.layers was 1 and is now 4"):
        train("small", without=["model.layers"])


def test_a_changed_budget_on_a_store_is_refused_with_the_old_one():
    prepare("corpus.txt", out="store")
    job = {"data": "store", "out": "run", "devices": 1, "stop_at": 1}
    lm.train(overrides=QUICK | {"data.max_tokens": 200}, **job)
    with pytest.raises(lm.UserError, match=r"--data \S+store --max-tokens 200\."):
        lm.train(overrides=QUICK, **job)


@pytest.mark.slow
def test_a_run_goes_in_and_out_of_a_scan():
    eleven = stack_layers({f"mu.blocks.{n}.x": n for n in sorted(range(11), key=str)})
    assert eleven["mu.blocks.*.x"].tolist() == list(range(11))
    deep = {"model.layers": 2, "optimizer.name": "adamw"}
    train(out="scanned", **deep, **{"train.scan": True})
    for stop_at, scan in ((2, True), (4, False), (6, True)):
        train(stop_at=stop_at, **deep, **{"train.scan": scan})
    np.testing.assert_allclose(column("run", "loss"), column("scanned", "loss"), atol=1e-5)
