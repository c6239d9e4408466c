"""`log.layers`: the sizes against NumPy's, in every layout, and their log through a run's life."""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.model import lora
from lm.model.side_inputs import OutputSize
from lm.model.sizes import layer_depths, layer_of
from lm.runs.folder import RunFolder
from lm.runs.layer_log import by_layer, read_layer_history
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.compilation.lowering import lower_step
from lm.training.logs import monitor
from lm.training.parallel.collectives import Collectives
from tests import reference
from tests.helpers import (
    BERT,
    GPT2,
    MODERN,
    TRANSLATOR,
    XLNET,
    causal_batch,
    column,
    make_parallel,
    parallel_step,
    prose,
    random_parameters,
    read_rows,
    save_arrays,
    train_quickly,
    write,
)

IDS = np.random.default_rng(0).integers(256, size=(5, 17)).astype(np.int32)
SCORED = np.arange(16) < np.array([3, 12, 7, 0, 16])[:, None]
BATCH = causal_batch(IDS, SCORED)
CLIP = 0.5
SETTINGS = {"log.layers": True, "train.batch_size": 5, "train.sequence_length": 16}
# Without a large epsilon, Adam's first update is a sign, which near zero is rounding.
SETTINGS |= {"optimizer.clip_norm": CLIP, "optimizer.epsilon": 1e-3, "optimizer.warmup_steps": 1}
SETTINGS |= {"optimizer.learning_rate": 0.1}


def step_of(model, settings=(), devices=1, batch=BATCH, parameters=None):
    """The sizes by figure and layer, the step's metrics, and the state after it."""
    parallel = make_parallel(Config(model=model).changed(SETTINGS | dict(settings)), devices)
    start = parallel.start(parameters or random_parameters(model))
    state, metrics, _ = parallel_step(parallel)(start, parallel.split(batch), 1)
    sizes = {
        figure: {layer: float(square) ** 0.5 for layer, square in by_layer(by_kind)}
        for figure, by_kind in jax.device_get(metrics.sizes)._asdict().items()
    }
    return sizes, metrics, parallel.fetch(state)


@cache
def plain():
    return step_of(MODERN)


def owner(parameter):
    parts = parameter.replace("_norm", "").split(".")
    if "blocks" in parts:
        return ".".join(parts[: parts.index("blocks") + 3])
    return {"tokens": "embedding", "encoder": "encoder.final_norm"}.get(parts[0], "head")


def expected_norms(before, metrics, state, layers):
    """After one step, Adam's mean is a tenth of the clipped gradient."""
    squares = {figure: dict.fromkeys(layers, 0.0) for figure in ("gradient", "update")}
    for name, after in state["parameters"].items():
        if (mean := state["optimizer"].get(f"mu.{name}")) is not None:
            gradient = 10 * mean.astype(float) * max(1, float(metrics.gradient_norm) / CLIP)
            squares["gradient"][owner(name)] += (gradient**2).sum()
            squares["update"][owner(name)] += ((after.astype(float) - before[name]) ** 2).sum()
    return {figure: {k: v**0.5 for k, v in each.items()} for figure, each in squares.items()}


def expected_activations(model, parameters, sources=(None,) * 5):
    """A row counts as often as it has scored tokens."""
    squares, weights = defaultdict(list), defaultdict(list)
    for ids, source, scored in zip(IDS[:, :-1], sources, SCORED.sum(axis=1), strict=True):
        reference.logits(model, parameters, ids, source=source, outputs=(outputs := []))
        for name, output in outputs:
            layer = "head" if name == "final_norm" else name.replace("cross.attention", "cross")
            squares[layer].append(np.mean(output**2))
            weights[layer].append(scored)
    return {layer: np.average(squares[layer], weights=weights[layer]) ** 0.5 for layer in squares}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for figure in expected:
        assert found[figure] == pytest.approx(expected[figure], rel=1e-4), figure


@pytest.mark.slow
@pytest.mark.both_jaxes
def test_the_sizes_are_those_of_the_formulas_and_of_the_state():
    sizes, metrics, state = plain()
    before = random_parameters(MODERN)
    activations = expected_activations(MODERN, before)
    expected = expected_norms(before, metrics, state, activations)
    assert_same(sizes, expected | {"activation": activations})
    assert metrics.gradient_norm > CLIP


@pytest.mark.slow
def test_an_encoder_and_cross_attention_have_their_own():
    model = TRANSLATOR.model_copy(update={"norm_position": "pre", "layers": 1, "encoder_layers": 2})
    ones, positions = np.ones((5, 16), "i4"), np.tile(np.arange(16, dtype="i4"), (5, 1))
    batch = BATCH | {"source": IDS[::-1, 1:], "segment_ids": ones, "source_segment_ids": ones}
    batch |= {"positions": positions, "source_positions": positions}
    sizes, metrics, state = step_of(model, {"train.objective": "seq2seq"}, batch=batch)
    before = random_parameters(model)
    activations = expected_activations(model, before, batch["source"])
    expected = expected_norms(before, metrics, state, activations)
    assert_same(sizes, expected | {"activation": activations})
    assert [layer for layer, _ in by_layer(in_order(model))] == list(activations)


def in_order(model):
    return {kind: range(depth) for kind, depth in layer_depths(model).items()}


@pytest.mark.slow
def test_lora_has_its_adapters_sizes_and_the_adapted_activations():
    settings = {"lora.rank": 2, "lora.targets": "down", "train.init": "x", "train.scan": True}
    config, random = Config(model=GPT2).changed(settings), np.random.default_rng(0)
    shapes = lora.adapter_shapes(GPT2, config.lora)
    before = random_parameters(GPT2) | {
        name: random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()
    }
    sizes, metrics, state = step_of(GPT2, settings, parameters=before)
    activations = expected_activations(GPT2, lora.merge(before, config.lora))
    expected = expected_norms(before, metrics, state, activations)
    assert_same(sizes, expected | {"activation": activations})
    assert sizes["gradient"]["blocks.1.feed_forward"] > sizes["gradient"]["blocks.1.attention"] == 0


SHARDED = {"parallel.shard_optimizer": True}


@pytest.mark.slow
@pytest.mark.both_jaxes
@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        (2, SHARDED | {"train.scan": True, "train.microbatches": 2}),  # cut between the layers
        (4, SHARDED | {"train.scan": True, "train.remat": True}),  # cut within them
        (4, {"parallel.mode": "mesh", "parallel.tensor": 2}),
    ],
    ids=["layers", "within", "mesh"],
)
def test_they_do_not_depend_on_how_a_step_is_divided(devices, settings):
    assert_same(step_of(MODERN, settings, devices)[0], plain()[0])


@pytest.mark.parametrize(
    ("model", "parameter", "layer"),
    [
        (GPT2, "positions.embedding", "embedding"),
        (BERT, "input_norm.scale", "embedding"),
        (BERT, "types.embedding", "embedding"),
        (XLNET, "blank.embedding", "embedding"),
        (GPT2, "tokens.lora_rows", "embedding"),
        (BERT, "head_transform.dense.kernel", "head"),
        (BERT, "head_bias", "head"),
        (BERT, "classifier.pooler.kernel", "head"),
    ],
)
def test_the_two_ends_have_the_parameters_outside_the_blocks(model, parameter, layer):
    assert layer_of(model, parameter) == (layer, 0)


@pytest.mark.slow
def test_with_the_setting_off_nothing_is_even_traced(monkeypatch):
    def lowered(**settings):
        parallel = make_parallel(Config(model=GPT2.shallow()).changed(SETTINGS | settings))
        return lower_step(parallel.config, parallel.layout).as_text()

    assert "result[1].sizes" in lowered()
    monkeypatch.delattr(OutputSize, "of")
    monkeypatch.delattr(Collectives, "squared_norms")
    assert "sizes." not in lowered(**{"log.layers": False})


@pytest.mark.slow
def test_a_skipped_step_is_traced_to_the_layer_that_overflowed(capsys):
    parameters, base = random_parameters(GPT2), RunFolder(Path("base"))
    for name in ("up", "down"):
        parameters[f"blocks.0.feed_forward.{name}.kernel"] *= 1e20
    base.create(Config(model=GPT2), byte_tokenizer(), {})
    save_arrays(base, 1, {"parameters": parameters})
    settings = {"log.layers": True, "train.steps": 12, "train.sequence_length": 16}
    with pytest.raises(lm.UserError, match=r"diverged at step 10.*log\.layers=true"):
        lm.train(
            init="base", data=write("a.txt", prose(300)), out="run", overrides=settings, devices=1
        )
    row = read_rows("run/layers.jsonl")[0]
    assert row["activation"]["blocks.*.attention"][0] > 0
    assert row["update"]["blocks.*.attention"] == [0, 0]
    finding = "not finite was the activation of blocks.0.feed_forward. So it was at 9 later steps."
    assert finding in lm.report("run").read_text("utf-8") and finding in capsys.readouterr().err


@pytest.mark.slow
def test_a_resumed_run_may_turn_it_on_and_off(monkeypatch):
    write("corpus.txt", prose(400))
    tracked = {}
    monkeypatch.setattr(monitor, "open_trackers", lambda *_: [tracked.setdefault])
    train_quickly(stop_at=2)
    assert not Path("run/layers.jsonl").exists()
    train_quickly(stop_at=4, log__layers=True)
    with Path("run/layers.jsonl").open("a") as log:  # as a kill would leave it
        log.write('{"step": 5, "loss": 9.0}\n{"step": 6, "lo')
    train_quickly()
    assert [row["step"] for row in read_rows("run/layers.jsonl")] == [3, 4]

    history = read_layer_history(Path("run/layers.jsonl"))
    assert history.layers == ["embedding", "blocks.0.attention", "blocks.0.feed_forward", "head"]
    gradients = history.sizes[:, 1]
    norms = column("run", "gradient_norm")[2:4]
    np.testing.assert_allclose(np.linalg.norm(gradients, axis=1), norms, rtol=5e-3)
    assert tracked[4]["gradient/blocks.0.attention"] == pytest.approx(gradients[1, 1], rel=5e-3)


@pytest.mark.slow
@pytest.mark.both_jaxes
def test_it_changes_no_bit_of_the_state_so_a_spike_can_be_replayed():
    # The suite's older code generator rounds by where the arrays lie. Users have the newer one.
    newer = "xla_cpu_use_fusion_emitters"
    options = {newer: True} if newer in os.environ.get("XLA_FLAGS", "") else {}

    def after_three_steps(is_on):
        settings = SETTINGS | {"log.layers": is_on, "optimizer.name": "muon"}
        parallel = make_parallel(Config(model=MODERN.shallow()).changed(settings))
        step, state = parallel_step(parallel), parallel.start()
        step.transformed = step.transformed.lower(*step.arguments(state)).compile(options)
        for number in (1, 2, 3):
            state, *_ = step(state, parallel.split(BATCH), number)
        return parallel.fetch(state)

    np.testing.assert_equal(after_three_steps(True), after_three_steps(False))
