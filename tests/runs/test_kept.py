"""What a run needs of another run outlives that run's pruning."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.exchange.models import find_model
from lm.model import lora
from lm.runs import kept
from lm.runs.checkpoints import load
from lm.runs.folder import RunFolder
from lm.tokenizer.bpe import byte_tokenizer
from lm.training import launching
from tests.helpers import (
    GPT2,
    ROOT,
    prose,
    random_parameters,
    random_run,
    save_arrays,
    saved,
    snapshot,
    train_quickly,
    write,
)


def train_on(name):
    """As if it had been trained further, which prunes its checkpoints."""
    run = RunFolder(Path(name))
    step = run.steps()[-1] + 1
    save_arrays(run, step, {"parameters": random_parameters(GPT2, step)}, keep=1)


def lora_run(name, base):
    run, base = RunFolder(Path(name)), find_model(base)
    config = Config(model=GPT2).changed({"lora.rank": 1, "train.init": "x"})
    run.create(config, byte_tokenizer(), {}, base=base.as_base(run.path))
    kept.keep_base(run, Path(base.locate()[0]))
    shapes = lora.adapter_shapes(GPT2, config.lora)
    save_arrays(run, 1, {"parameters": {k: np.full(v, 0.1, "f4") for k, v in shapes.items()}})
    return find_model(name).read_parameters()


@pytest.mark.parametrize("can_link", [True, False])
def test_a_lora_run_and_one_on_top_of_it_outlive_their_bases(can_link, monkeypatch):
    def across_disks(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not can_link:
        monkeypatch.setattr(os, "link", across_disks)
    random_run("base", GPT2, byte_tokenizer())
    before = snapshot("base")
    first, second = lora_run("first", "base"), lora_run("second", "first")
    weights = max(before, key=lambda path: len(before[path]))
    assert snapshot("base") == before and weights.stat().st_nlink == (3 if can_link else 1)
    train_on("base")
    assert not weights.exists()
    np.testing.assert_equal(find_model("first").read_parameters(), first)
    shutil.copytree("second", "elsewhere/copy")
    for name in ("base", "first", "second"):
        shutil.rmtree(name)
    np.testing.assert_equal(find_model("elsewhere/copy").read_parameters(), second)

    weights = Path("elsewhere/copy", kept.BASE, kept.BASE, *weights.parts[1:])
    write(weights, weights.read_bytes()[:-4] + b"four")
    with pytest.raises(lm.UserError, match=r"is missing.*own copy.*has changed since"):
        find_model("elsewhere/copy").read_parameters()


def test_the_base_of_an_earlier_releases_lora_run_is_never_pruned():
    for name in ("lora", "muon"):
        shutil.copytree(ROOT / "tests/released/02684ca" / name, name)
    base, before = RunFolder(Path("muon")), find_model("lora").read_parameters()
    for step in (4, 5):
        save_arrays(base, step, {"parameters": base.load_parameters()[1]}, keep=1)
    assert base.steps() == [3, 5]
    np.testing.assert_equal(find_model("lora").read_parameters(), before)


@pytest.mark.parametrize("name", ["base", "base/checkpoints/1"])
def test_what_is_pruned_while_it_is_read_does_not_count(name, monkeypatch, capsys):
    random_run("base", GPT2, byte_tokenizer())
    model, read = find_model(name), load._load

    def overtaken(folder, *rest):
        arrays = read(folder, *rest)
        if folder.name == "1":
            train_on("base")
        return arrays

    monkeypatch.setattr(load, "_load", overtaken)
    if name == "base":
        np.testing.assert_equal(model.read(None), (2, random_parameters(GPT2, 2)))
        assert not capsys.readouterr().err
    else:
        with pytest.raises(lm.UserError, match="checkpoints/1 is gone"):
            model.read(None)


@pytest.mark.slow
def test_runs_begin_from_what_was_pruned_while_they_prepared_or_after_they_were_killed(monkeypatch):
    write("corpus.txt", prose(150))
    settings = {"checkpoint.keep": 1, "checkpoint.keep_best": False}
    train_quickly("base", stop_at=3, **settings)
    start, weights = "base/checkpoints/3", saved("base")[1]["parameters"]
    still = {"optimizer.learning_rate": 1e-30, "train.steps": 1, "train.batch_size": 4}
    commands = {
        "branch": {"branch": start},
        "lora": {"init": start, "data": "corpus.txt", "overrides": still | {"lora.rank": 1}},
    }
    with monkeypatch.context() as patch:
        patch.setattr(launching, "_prepare", lambda *_: 1 / 0)
        for out, command in commands.items():
            with pytest.raises(ZeroDivisionError):
                lm.train(out=out, devices=1, **command)
    train_quickly("base", **settings)
    assert RunFolder(Path("base")).steps() == [6]
    for out, command in commands.items():
        lm.train(out=out, devices=1, **command)
        assert not Path(out, kept.START).exists()
    np.testing.assert_equal(saved("branch"), saved("base"))
    assert RunFolder(Path("lora")).record().base.name == os.path.abspath(start)
    shutil.rmtree("base")
    for name, value in find_model("lora").read_parameters().items():
        np.testing.assert_allclose(value, weights[name], atol=1e-20)
