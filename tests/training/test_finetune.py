import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.runs.folder import RunFolder
from tests.helpers import column, prose, saved, train_quickly, write

SHORT = {"train.steps": 4, "train.sequence_length": 8, "optimizer.warmup_steps": 0}


@pytest.fixture(autouse=True)
def corpus():
    return write("corpus.txt", prose(200, seed=5))


def test_it_starts_from_the_models_weights_and_tokenizer_with_a_fresh_optimizer(trained_run):
    shutil.copytree(trained_run, "base")
    options = {"init": "base", "data": "corpus.txt", "overrides": SHORT, "devices": 1}
    run = lm.train(stop_at=1, **options)
    assert run.path == Path("runs/finetune-corpus") and run.load().context == 64
    assert column(run.path, "loss")[0] < column("base", "loss")[0] - 1
    before, after = saved("base")[1], saved(run.path)[1]
    assert after["optimizer"]["count"] == 1
    for name, weights in after["parameters"].items():
        assert 0 < np.abs(weights - before["parameters"][name]).max() < 2e-4
    shutil.rmtree("base")  # A run that has started no longer needs it.
    assert lm.train(**options | {"init": "./base/"}).step == 4
    with pytest.raises(lm.UserError, match=r"different run.*train.init"):
        lm.train(**options | {"init": trained_run})


@pytest.mark.slow
def test_a_shorter_context_keeps_the_first_positions():
    train_quickly("base", model__positions="learned")
    overrides = SHORT | {"model.context": 8, "model.dropout": 0.1}
    run = lm.train(init="base", data="corpus.txt", overrides=overrides, devices=1)
    old, new = (saved(r)[1]["parameters"]["positions.embedding"] for r in ("base", run.path))
    np.testing.assert_allclose(new, old[:8], atol=1e-3)
    assert RunFolder(run.path).config().model.dropout == 0.1


@pytest.mark.parametrize(
    ("key", "value"),
    [("model.layers", 5), ("model.positions", "learned"), ("data.tokenizer", "char")],
)
def test_a_setting_that_the_model_decides_is_refused(trained_run, key, value):
    with pytest.raises(lm.UserError, match=f"{key} is {value}, but --init"):
        lm.train(init=trained_run, data="corpus.txt", overrides={key: value})
    with pytest.raises(lm.UserError, match=f"{key} is {value}, but --init"):
        lm.plan(write("mine.toml", f"{key} = {value!r}"), init=trained_run, data="corpus.txt")
