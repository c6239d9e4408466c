"""An edit to a plug-in stops a run's use if it changes a result, and only then."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lm
from lm import registry
from lm.config.schema import Config
from lm.inference.engine import Engine
from lm.model.parameters import assemble, initial_parameters
from lm.objectives import objective_of
from lm.runs.probes import NumericProbe, model_probes, seeded
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.setup import edits
from tests.helpers import (
    BERT,
    MODERN,
    QUICK,
    ROOT,
    TRANSLATOR,
    XLNET,
    column,
    prose,
    train_quickly,
    write,
)
from tests.test_plugins import OPTIMIZER, SCALED, forget  # noqa: F401  Each test starts with none.

LAYER = """
import jax
import jax.numpy as jnp
from lm import plugin

@plugin.feed_forward("mine")
class Mine(plugin.FeedForward):
    def __init__(self, config, dtype):
        self.up = plugin.linear(config.width, 24, plugin.FROM_STREAM, dtype)
        self.down = plugin.linear(24, config.width, plugin.TO_STREAM, dtype)

    def transform(self, x, sequences):
        hidden = jax.nn.relu(self.up(x))
        loss = 0.01 * hidden.reshape(sequences, -1).mean(axis=1)
        return self.down(hidden), plugin.Auxiliary(loss)
"""
MASK = """
from lm import plugin

@plugin.mask("near")
class Near(plugin.MaskRule):
    def sees(self, query, key):
        return abs(query - key) < 5
"""
MOE = (ROOT / "examples/mixture_of_experts.py").read_text("utf-8")
SPARE = "\n# A comment.\nclass Spare:\n    pass\n"
WITH_LAYER = MODERN.model_copy(update={"feed_forward": "mine"})
EDITED = "no longer computes what it did"


@pytest.fixture
def load(forget):  # noqa: F811
    """As a new process would, with one stretch of the code replaced."""

    def load(code, old="", new=""):
        assert old in code
        forget()
        # Python would take its compiled copy, after an edit of the same length in the same second.
        for compiled in Path().glob("__pycache__/*"):
            compiled.unlink()
        registry.load_plugin(str(write("mine.py", code.replace(old, new) if old else code)))

    return load


def probe_of(model):
    [probe] = model_probes(model).values()
    return probe


def is_noticed(load, model, code, old, new):
    load(code)
    stored = probe_of(model).stored()
    load(code, old, new)
    return not probe_of(model).matches(stored)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("new", "noticed"),
    [
        ("jnp.maximum(x @ self.up.kernel[...], 0)", False),
        ("jax.nn.relu(self.up(3 * x)) / 3", False),  # It rounds differently.
        ("jax.nn.gelu(self.up(x))", True),
        ("jax.nn.relu6(self.up(x))", True),
        ("1.01 * jax.nn.relu(self.up(x))", True),
    ],
)
def test_a_layer_is_known_by_its_results(load, new, noticed):
    assert is_noticed(load, WITH_LAYER, LAYER, "jax.nn.relu(self.up(x))", new) == noticed


@pytest.mark.slow
def test_the_probe_reaches_every_expert(load):
    model = MODERN.model_copy(update={"feed_forward": "moe", "moe.experts": 64, "moe.top_k": 1})
    load(MOE)
    probe = probe_of(model)
    router = np.asarray(probe.constants.router[...])
    assert len(set((probe.inputs @ router).argmax(axis=-1).ravel())) == 64
    old = "probabilities * is_chosen"
    assert is_noticed(load, model, MOE, old, f"({old}).at[:, 41].multiply(1.1)")


def test_a_stored_probe_holds_in_every_version(load):
    """The numbers are from NumPy alone, so JAX's version and the device cannot matter."""
    load(LAYER)
    x = np.geomspace(0.5, 8, 256)[:, None] * seeded("tokens", (256, 32))
    hidden = np.maximum(x @ seeded("up.kernel", (32, 24)) / 32**0.5, 0)
    outputs = hidden @ seeded("down.kernel", (24, 32)) / 24**0.5
    expected = outputs @ seeded("projection", (32,)) / 32**0.5
    assert probe_of(WITH_LAYER).matches(expected.tolist())
    np.testing.assert_allclose(expected[[0, -1]], [0.0044804, -6.76085], rtol=1e-5)


@pytest.mark.slow
def test_another_devices_tie_and_rounding_are_no_edit():
    x = seeded("x", (256, 32))
    x[7, 1] = x[7, 0]

    def routed(error):
        def function(_, x):
            return [jnp.where(x[:, :1] + error > x[:, 1:2], x, -x)]

        return NumericProbe(function, None, x)

    assert routed(1e-6).stored() != routed(-1e-6).stored()
    assert routed(1e-6).matches(routed(-1e-6).stored())
    assert not routed(0.1).matches(routed(0).stored())

    def multiplied(dtype, factor=1):
        def function(matrix, x):
            return [factor * jnp.tanh(x.astype(dtype)) @ matrix.astype(dtype)]

        return NumericProbe(function, seeded("matrix", (32, 32)), x)

    assert multiplied(jnp.bfloat16).matches(multiplied(jnp.float32).stored())
    assert not multiplied(jnp.bfloat16, 1.25).matches(multiplied(jnp.bfloat16).stored())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "context", "new", "noticed"),
    [
        (MODERN, 64, "query - key < 5", False),  # A causal model sees no later token anyway.
        (BERT, 64, "query - key < 5", True),
        (TRANSLATOR, 64, "query - key < 5", True),
        (MODERN, 3000, "(abs(query - key) < 5) | ((query == 2345) & (key == 17))", True),
        (MODERN, 100_000, "(abs(query - key) < 5) | (query - key == 99_999)", True),
    ],
)
def test_a_mask_is_known_by_its_pattern(load, model, context, new, noticed):
    model = model.model_copy(update={"mask": "near", "context": context})
    assert is_noticed(load, model, MASK, "abs(query - key) < 5", new) == noticed


@pytest.mark.parametrize(
    ("model", "objective"),
    [
        (BERT, "masked"),
        (XLNET, "permutation"),
        (TRANSLATOR, "seq2seq"),
        (BERT.model_copy(update={"labels": ("a", "b", "c")}), "classify"),
    ],
)
def test_the_stand_in_model_serves_every_kind_of_loss(model, objective):
    config = Config(model=model).changed({"train.objective": objective})
    if model.labels:
        config = config.changed({"train.row_examples": 2, "train.row_length": 64})
    batch, weights = objective_of(config).batch_spec(3), np.ones((edits.TABLE_ROWS, 8), "float32")
    results = jax.eval_shape(lambda x: edits._losses(config, 257, x, weights), batch)
    assert [each.shape for each in results] == [(3, 1), (3, 1), (3, weights.size)]


def branch(out="branch"):
    return lm.train(branch="run/checkpoints/3", out=out, stop_at=4, devices=1)


def tune(out="tuned", **settings):
    settings |= {"train.steps": 2, "train.batch_size": 4}
    text = write("new.txt", prose(900, 1))
    return lm.train(init="run", data=text, out=out, overrides=settings, devices=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "settings", "edit"),
    [
        (LAYER, {"model__feed_forward": "mine"}, ("nn.relu", "nn.gelu")),
        (MASK, {"model__mask": "near"}, ("< 5", "< 6")),
    ],
    ids=["layer", "mask"],
)
def test_no_use_of_the_weights_gets_another_model(load, run_here, code, settings, edit):
    load(code)
    train_quickly(stop_at=3, train__precision="bfloat16", **settings)
    tune("lora", **{"lora.rank": 2})
    loss, stored = lm.score("run")["loss"], Path("run/config.json").read_text()

    load(code, *edit)
    for command in (
        ["sample", "run", "a"],
        ["sample", "run/checkpoints/3", "a"],
        ["sample", "lora", "a"],
        ["score", "run"],
        ["zeroshot", "run", "--demo"],
    ):
        status, _, said = run_here(*command)
        assert status == 2 and EDITED in said
    for use in (
        lambda: lm.load("run"),
        lambda: lm.attention("run", "the cat"),
        lambda: train_quickly(**settings),
        lambda: tune(**{"lora.rank": 2}),
        tune,
        branch,
    ):
        with pytest.raises(lm.UserError, match=EDITED):
            use()
    assert not Path("tuned").exists() and not Path("branch").exists()
    assert Path("run/config.json").read_text() == stored

    load(code + SPARE)
    status, shown, said = run_here("score", "run", "--json")
    assert not status and json.loads(shown)["loss"] == loss and "changed" not in said
    assert not run_here("sample", "lora", "a")[0]
    train_quickly(train__precision="float32", **settings)
    assert len(column("run", "loss")) == 6


@pytest.mark.slow
def test_a_notebook_may_run_a_cell_again_but_not_change_what_it_calls():
    cell = {"__name__": "__main__", "reach": 5}
    exec(MASK.replace("< 5", "< reach"), cell)
    train_quickly(stop_at=3, model__mask="near")
    exec(MASK.replace("< 5", "< reach"), cell)
    assert lm.load("run").parameter_count
    cell["reach"] = 6
    with pytest.raises(lm.UserError, match=f"The mask near {EDITED}"):
        lm.load("run")


def test_a_loaded_model_keeps_its_layer_when_a_cell_is_run_again():
    first, second = {"__name__": "__main__"}, {"__name__": "__main__"}
    exec(LAYER, first)
    decoder = assemble(WITH_LAYER, initial_parameters(WITH_LAYER, 0), jnp.dtype("bfloat16"))
    engine = Engine(decoder, byte_tokenizer(), jax.devices()[:1])
    exec(LAYER, second)
    assert type(engine.in_float32().decoder.blocks[0].feed_forward) is first["Mine"]


@pytest.mark.slow
def test_a_run_with_no_probe_is_warned_of_and_gains_one_as_it_resumes(load, capsys):
    load(MASK)
    train_quickly(stop_at=3, model__mask="near")
    record = json.loads(Path("run/config.json").read_text())
    del record["probes"]
    write("run/config.json", json.dumps(record))
    load(MASK, "< 5", "< 6")
    train_quickly(model__mask="near")
    assert "may have changed since" in capsys.readouterr().err
    load(MASK)
    with pytest.raises(lm.UserError, match=EDITED):
        lm.load("run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "settings", "edit"),
    [
        (SCALED, {"train__objective": "scaled"}, ("factor * total", "factor * total / 2")),
        (LAYER, {"model__feed_forward": "mine"}, ("0.01", "0.02")),
    ],
    ids=["objective", "auxiliary loss"],
)
def test_another_loss_needs_a_branch(load, code, settings, edit):
    load(code)
    train_quickly(stop_at=3, **settings)
    load(code, *edit)
    with pytest.raises(lm.UserError, match=f"{EDITED}.*--branch"):
        train_quickly(**settings)
    assert len(column("run", "loss")) == 3 and lm.load("run").parameter_count
    assert branch().step == 4
    load(code + SPARE)
    assert train_quickly(**settings).step == QUICK["train.steps"]


@pytest.mark.slow
def test_another_optimizer_cannot_take_over_the_state(load):
    code = OPTIMIZER.format("optax.lion(0.01, b2=0.99, weight_decay=0.1)")
    load(code)
    train_quickly(stop_at=3, optimizer__name="mine")
    for edit in (("0.99", "0.9"), ("decay=0.1", "decay=0.2")):
        load(code, *edit)
        for use in (lambda: train_quickly(optimizer__name="mine"), branch):
            with pytest.raises(lm.UserError, match=f"The optimizer mine {EDITED}.*--init"):
                use()
    assert lm.load("run").parameter_count
    load(code + SPARE)
    assert train_quickly(optimizer__name="mine").step == QUICK["train.steps"]
