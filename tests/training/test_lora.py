import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.errors import UserError
from lm.exchange.models import find_model
from lm.model import lora
from lm.model.layers import NO_DROPOUT
from lm.model.masks import CAUSAL
from lm.model.stacking import stack_layers
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.forward import TrainingForward
from tests import reference
from tests.helpers import (
    GPT2,
    LAYOUTS,
    column,
    edit_json,
    make_parallel,
    prose,
    random_parameters,
    random_run,
    saved,
    write,
)

SETTINGS = {"lora.rank": 2, "train.steps": 4, "train.sequence_length": 16, "train.eval_every": 2}


@pytest.fixture
def base():
    write("corpus.txt", prose(500))
    return random_run("base", GPT2, byte_tokenizer())


def tune(out="run", init="base", stop_at=None, devices=1, **changes):
    overrides = SETTINGS | {key.replace("__", "."): value for key, value in changes.items()}
    options = {"stop_at": stop_at, "devices": devices}
    return lm.train(init=init, data="corpus.txt", out=out, overrides=overrides, **options)


@pytest.mark.parametrize(("scan", "precision"), [(False, "float32"), (True, "bfloat16")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_adapters_apart_compute_the_model_with_their_product_added(layout, scan, precision):
    model, random = LAYOUTS[layout], np.random.default_rng(0)
    settings = {"lora.rank": 3, "lora.alpha": 6, "lora.targets": "query,value,down"}
    settings |= {"train.init": "x", "train.scan": scan, "train.precision": precision}
    settings |= {"lora.tokens": "5,256"}
    config, frozen = Config(model=model).changed(settings), random_parameters(model)
    shapes = lora.adapter_shapes(model, config.lora)
    adapters = {name: random.normal(0, 0.15, shape).astype("f4") for name, shape in shapes.items()}
    merged = dict(frozen)
    for table in ["tokens"] if model.tied_head else ["tokens", "head"]:
        merged[f"{table}.embedding"] = np.array(frozen[f"{table}.embedding"])
        merged[f"{table}.embedding"][[5, 256]] += adapters[f"{table}.lora_rows"]
    for layer in {name.rpartition(".")[0] for name in adapters if name.startswith("blocks")}:
        merged[f"{layer}.kernel"] = (
            frozen[f"{layer}.kernel"]
            + 2 * adapters[f"{layer}.lora_a"] @ adapters[f"{layer}.lora_b"]
        )
    ids, everything = random.integers(257, size=(1, 9)), frozen | adapters
    ids[0, 3] = 5
    forward = TrainingForward(
        make_parallel(config).context, stack_layers(everything) if scan else everything
    )
    logits = forward.logits(forward.hidden_states(ids, CAUSAL, NO_DROPOUT))[0]
    expected, tolerance = (
        reference.logits(model, merged, ids[0]),
        1e-4 if precision == "float32" else 0.3,
    )
    np.testing.assert_allclose(logits, expected, atol=tolerance)
    assert (
        len(adapters) > 12 and np.abs(reference.logits(model, frozen, ids[0]) - expected).max() > 1
    )
    jax.tree.map(np.testing.assert_allclose, lora.merge(everything, config.lora), merged)


def test_only_adapters_have_state_and_are_stored_and_sampling_merges_them(base):
    run, groups = tune(), saved("run")[1]
    assert all(map(lora.is_adapter, groups["parameters"])) and len(groups["parameters"]) == 24
    assert len(groups["optimizer"]) == 2 * 24 + 1
    assert lm.score("run")["loss"] == pytest.approx(run.val_loss, abs=1e-4)
    for name, value in find_model("run").read_parameters().items():
        change = (
            np.linalg.matrix_rank(value - base[name], 1e-5)
            if value.ndim == 2
            else np.any(value != base[name])
        )
        assert change == (2 if name.endswith(".kernel") else 0), name


def test_the_plan_counts_no_gradients_or_averages_of_frozen_weights(base):
    edit_json("base/config.json", "model.width", 4096)

    def plan(rank, precision):
        settings = SETTINGS | {"lora.rank": rank, "train.precision": precision}
        return lm.plan(init="base", data="corpus.txt", overrides=settings)

    full, adapted = plan(0, "float32"), plan(2, "float32")
    weights = 4 * full.figures["parameters"]
    assert (
        weights < adapted.figures["memory_bytes"] < 2 * weights < full.figures["memory_bytes"] / 2
    )
    rounded_copy = plan(2, "bfloat16").figures["memory_bytes"] - adapted.figures["memory_bytes"]
    assert 0.49 * weights < rounded_copy <= weights
    assert adapted.figures["trained_parameters"] == 2 * 2 * (4 * 2 + 2 * 5) * 4096
    assert "The frozen weights have no gradient" in adapted


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        {"parallel__shard_optimizer": True},
        {"parallel__mode": "mesh", "parallel__tensor": 2, "train__scan": True},
    ],
)
def test_it_resumes_and_branches_under_any_layout(base, how):
    tune("whole", log__sample_every=2)
    tune(stop_at=2)
    lm.train(branch="run/checkpoints/2", out="branch", devices=1)
    tune(devices=4, **how)
    assert column("run", "loss") == pytest.approx(column("whole", "loss"), abs=1e-4)
    assert column("branch", "loss") == column("whole", "loss")[2:]
    assert lm.score("run")["loss"] == pytest.approx(column("whole", "val_loss")[-1], abs=1e-3)
    assert Path("whole/samples.jsonl").read_text().count("text") == 2
    with pytest.raises(UserError, match=r"lora\.rank was 2"):
        tune(lora__rank=4)


@pytest.mark.slow
def test_int8_rounds_the_weights_with_their_adapters(base):
    tune(optimizer__learning_rate=0.05)

    def first(name, precision):
        model = lm.load(name, precision=precision)
        return model.sample("the cat", max_tokens=1, temperature=0)[0].logprobs[0]

    exact = first("run", "float32")
    assert abs(first("run", "int8") - exact) < abs(first("base", "float32") - exact) / 4


@pytest.mark.slow
def test_a_tuned_run_can_be_tuned_again(base):
    first = tune(model__context=32)
    for rank in (0, 2):
        tune(f"next-{rank}", "run", lora__rank=rank, optimizer__learning_rate=1e-12)
        assert lm.score(f"next-{rank}")["loss"] == pytest.approx(first.val_loss, abs=1e-4)


def test_a_missing_or_changed_base_is_named(base):
    Path("here").mkdir()
    lm.export("base", "here/base")
    loss = tune("here/run", "here/base", stop_at=2).val_loss
    shutil.move("here", "there")
    assert lm.score("there/run")["loss"] == pytest.approx(loss, abs=1e-4)
    shutil.move("there/base", "apart")
    with pytest.raises(UserError, match=r"adapters for .*here/base.*is missing.*base\.name"):
        lm.load("there/run")
    with pytest.raises(UserError, match="is missing"):
        tune("there/run", "here/base")
    name = json.loads(Path("there/run/config.json").read_text())["base"]["name"]
    edit_json("there/run/config.json", "base.name", name.replace("here/base", "apart"))
    assert lm.score("there/run")["loss"] == pytest.approx(loss, abs=1e-4)
    assert tune("there/run", "apart", stop_at=2).step == 2
    weights = max(filter(Path.is_file, Path("apart").rglob("*")), key=lambda p: p.stat().st_size)
    write(weights, weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match=r"apart.*has changed since"):
        lm.load("there/run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.rank": 4}, "needs --init"),
        ({"lora.alpha": 4}, r"need lora\.rank"),
        ({"lora.rank": 4, "train.init": "base", "lora.tokens": "257"}, "has no such id"),
        ({"lora.rank": 4, "train.init": "base", "lora.targets": "q_proj"}, "'query', 'key'"),
        (
            {"lora.rank": 4, "train.init": "base", "lora.targets": "gate"},
            "has none of the matrices",
        ),
    ],
)
def test_bad_settings(base, settings, message):
    with pytest.raises(UserError, match=message):
        lm.plan("tiny", overrides=settings)


def test_only_a_lora_run_has_an_adapter(base):
    with pytest.raises(UserError, match="has no adapter"):
        lm.export("base", "out", adapter=True)
