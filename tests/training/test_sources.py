"""Runs on several sources, and attention that stays inside each document."""

import json
import shutil
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.errors import UserError
from lm.model.layers import NO_DROPOUT
from lm.model.parameters import assemble
from lm.objectives.causal import Causal
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.forward import TrainingForward
from tests.helpers import (
    LAYOUTS,
    QUICK,
    column,
    make_parallel,
    prepare,
    prose,
    random_parameters,
    write,
)

WEIGHTED = QUICK | {"data.weights": "3,1", "train.eval_every": 3}


@pytest.fixture(autouse=True)
def sources():
    write("words.txt", prose(900))
    write("<digits>.txt", "0123456789 " * 20)


def train(out="run", data=("words.txt", "<digits>.txt"), stop_at=None, devices=1, **changes):
    overrides = WEIGHTED | {key.replace("__", "."): value for key, value in changes.items()}
    return lm.train(data=data, out=out, overrides=overrides, stop_at=stop_at, devices=devices)


def test_the_plan_shows_each_sources_repeats_and_warns_past_four():
    settings = WEIGHTED | {"train.steps": 60}
    prepare("words.txt", "<digits>.txt", out="store")
    plan = lm.plan(data="store", overrides=settings)
    epochs = 60 * 4 * 16 / 4 / 198
    assert f"<digits>.txt: 25.0% of the tokens, about {epochs:.2f} epochs" in plan
    assert "memorise <digits>.txt" in plan and "memorise words.txt" not in plan
    assert plan.figures["sources"][1]["epochs"] == pytest.approx(epochs)
    guessed = lm.plan(data=["words.txt", "<digits>.txt"], overrides=settings).figures["sources"]
    assert guessed[1]["epochs"] == pytest.approx(epochs, rel=0.02)


@pytest.mark.slow
def test_each_sources_loss_is_logged_scored_and_drawn():
    run = train()
    each = [column("run", f"val_loss/{name}")[-1] for name in ("words.txt", "<digits>.txt")]
    assert run.val_loss == pytest.approx(0.75 * each[0] + 0.25 * each[1])
    scores = lm.score("run")
    assert [source["loss"] for source in scores["sources"]] == pytest.approx(each, abs=1e-4)
    assert scores["loss"] == pytest.approx(run.val_loss, abs=1e-4)
    assert scores["bits_per_byte"] == pytest.approx(
        column("run", "val_bits_per_byte")[-1], abs=1e-4
    )
    assert scores["tokens"] == column("run", "val_tokens")[-1]
    page = lm.report("run").read_text("utf-8")
    assert f"&lt;digits&gt;.txt</bdi></th><td>{each[1]:.4f}" in page
    assert "&lt;digits&gt;.txt" in lm.report("run", out="a.svg").read_text("utf-8")


@pytest.mark.slow
def test_a_mixture_resumes_exactly_on_other_devices_and_from_other_paths():
    train("whole")
    train(stop_at=3)
    with pytest.raises(UserError, match=r"data\.weights was"):
        train(data__weights="1,1")
    shutil.move("words.txt", "moved.txt")
    train(data=["moved.txt", "<digits>.txt"], devices=2)
    for key in ("loss", "val_loss/words.txt"):
        assert column("run", key) == pytest.approx(column("whole", key), abs=1e-5)


@pytest.mark.slow
def test_stores_mix_as_their_text_does():
    train("text")
    for name in ("words.txt", "<digits>.txt"):
        prepare(name, out=f"{name}.store")
    prepare("words.txt", "<digits>.txt", out="both")
    train("stores", ["words.txt.store", "<digits>.txt.store"])
    train("one", "both")
    assert column("stores", "loss") == column("one", "loss") == column("text", "loss")


@pytest.mark.slow
def test_a_branch_with_other_weights_goes_on_where_each_source_was():
    train(stop_at=3)
    overrides = {"data.weights": "0,1"}
    lm.train(branch="run/checkpoints/3", out="branch", overrides=overrides, devices=1)
    parent = json.loads(Path("branch/config.json").read_text())["parent"]
    assert (parent["by_source"], parent["examples"]) == ([9, 3], 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_isolated_documents_get_the_loss_and_gradient_that_each_has_alone(layout):
    model, tokenizer = LAYOUTS[layout], byte_tokenizer()
    config = Config(model=model).changed({"train.isolate_documents": True, "train.batch_size": 2})
    random = np.random.default_rng(0)
    rows, cuts = random.integers(256, size=(2, 65)), [[0, 20, 21, 50, 64], [0, 63, 64]]
    rows[0, [20, 21, 50]] = rows[1, [0, 63]] = tokenizer.end_of_text
    batch = Causal(config).make_batch([{"tokens": row} for row in rows], None, tokenizer)
    context, parameters = make_parallel(config).context, random_parameters(model)

    def packed(parameters, batch):
        return (
            Causal(config)
            .summed_loss(TrainingForward(context, parameters), batch, NO_DROPOUT)
            .total
        )

    def alone(parameters):
        total = 0
        for row, edges in zip(rows, cuts, strict=True):
            for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                padded = np.resize(row[start:end], (1, 64))  # What follows cannot be seen.
                logprobs = jax.nn.log_softmax(assemble(model, parameters)(padded)[0])
                total -= logprobs[np.arange(end - start), row[start + 1 : end + 1]].sum()
        return total

    ours, theirs = (
        jax.jit(jax.value_and_grad(f))(parameters) for f in (partial(packed, batch=batch), alone)
    )
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-3), ours, theirs)
    joined = {name: x for name, x in batch.items() if name not in ("segment_ids", "positions")}
    assert abs(packed(parameters, joined) - ours[0]) > 0.1


@pytest.mark.slow
def test_isolated_documents_train_alike_on_a_mesh_and_are_scored_as_they_were_validated():
    write("rows.txt", "|".join(prose(3, seed) + str(seed) for seed in range(150)))
    settings = {"train__isolate_documents": True, "data__weights": "1", "data__split_on": "|"}
    run = train("one", "rows.txt", **settings)
    train("mesh", "rows.txt", devices=4, parallel__mode="mesh", parallel__tensor=2, **settings)
    assert column("mesh", "loss") == pytest.approx(column("one", "loss"), abs=1e-4)
    assert lm.score("one")["loss"] == pytest.approx(run.val_loss, abs=2e-5)


@pytest.mark.parametrize(
    ("hardware", "changes", "line"),
    [
        ("h100x8", {}, "cudnn, because the shapes and types allow it; it takes no segment ids, so"),
        ("v5e-8", {}, "splash, because the shapes and types allow it; segment ids keep"),
        (
            "v5e-8",
            {"model.dropout": 0.1},
            "plain, because splash needs model.attention_dropout to be 0",
        ),
    ],
)
def test_the_plan_says_how_documents_are_kept_apart(hardware, changes, line):
    settings = {"train.isolate_documents": True} | changes
    assert line in lm.plan("gpt2-124m", hardware=hardware, overrides=settings)
