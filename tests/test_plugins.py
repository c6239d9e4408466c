"""Plug-ins: loading them, their settings, and what a run does without the ones that it needs."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import lm
from lm import registry
from lm.objectives import OBJECTIVES
from lm.training.setup.resolve import resolve_run
from tests.helpers import QUICK, as_arguments, column, prose, saved, train_quickly, write

SCALED = """
from pathlib import Path
from lm import plugin

Path("imported").touch()

class ScaledSettings(plugin.Settings):
    factor: float = 2.0

@plugin.objective("scaled", ScaledSettings)
class Scaled(plugin.Causal):
    def summed_loss(self, model, batch, dropout):
        total, logged = super().summed_loss(model, batch, dropout)
        settings = self.config.train.settings_of("scaled", ScaledSettings)
        return plugin.Loss(settings.factor * total, logged)
"""
OPTIMIZER = """
import optax
from lm import plugin

@plugin.optimizer("mine")
class Mine(plugin.Optimizer):
    def for_matrices(self, map_matrices, dtype):
        return {}
"""


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Call it to be as a new process, which has loaded no plug-in."""
    import lm.plugin  # noqa: F401  It makes all the registries.

    parts = [dict(each._parts) for each in registry._registries]
    plugged, modules = dict(registry._plugged), set(sys.modules)

    def restore():
        for each, own in zip(registry._registries, parts, strict=True):
            monkeypatch.setattr(each, "_parts", dict(own))
        monkeypatch.setattr(registry, "_plugged", dict(plugged))
        monkeypatch.setattr(registry, "_arguments", [])
        for name in set(sys.modules) - modules:
            if name.startswith("lm_plugin_"):
                del sys.modules[name]

    write("corpus.txt", prose(1000))
    restore()
    yield restore
    restore()  # so that the next test can load the same file


def resolved(out="run", preset="tiny", **changes):
    settings = {key.replace("__", "."): value for key, value in changes.items()}
    return resolve_run(preset, "corpus.txt", out, None, QUICK | settings).config


def test_a_plugins_settings_are_typed_and_their_defaults_written_out():
    registry.load_plugin(str(write("scaled.py", SCALED)))
    assert resolved(train__objective="scaled").flat()["train.scaled.factor"] == 2.0
    given = resolved(train__objective="scaled", train__scaled__factor="3")
    assert given.flat()["train.scaled.factor"] == 3.0
    file = write("my.toml", '[train]\nobjective = "scaled"\n[train.scaled]\nfactor = 4\n')
    assert resolved(preset=file).flat()["train.scaled.factor"] == 4.0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__objective": "scaled", "train__scaled__fator": 1}, "Did you mean factor"),
        ({"train__objective": "scaled", "train__scaled__factor": "x"}, "train.scaled: factor is"),
        ({"train__scaled__factor": 1}, "Unknown setting train.scaled.factor"),
        ({"data__scaled__factor": 1}, "Unknown setting data.scaled.factor"),
        ({"optimizer__name": "sgd"}, "no optimizer sgd.*adamw, muon.*--plugin"),
    ],
)
def test_a_setting_that_nothing_would_read_is_refused(settings, message):
    registry.load_plugin(str(write("scaled.py", SCALED)))
    with pytest.raises(lm.UserError, match=message):
        resolved(**settings)


def test_a_name_has_one_owner_and_a_missing_plugin_is_named():
    registry.load_plugin(str(write("a/scaled.py", SCALED)))
    registry.load_plugin("a/../a/scaled.py")
    with pytest.raises(lm.UserError, match=r"other.py adds the objective scaled, and scaled.py"):
        registry.load_plugin(str(write("other.py", SCALED)))
    with pytest.raises(lm.UserError, match="objective causal, and lm has one already"):
        registry.load_plugin(str(write("causal.py", SCALED.replace('"scaled"', '"causal"'))))
    for name in ("absent.py", "absent", "absent.inner", "a/scaled", ".scaled"):
        with pytest.raises(lm.UserError, match="--plugin names"):
            registry.load_plugin(name)


def test_a_package_that_the_plugin_lacks_is_not_blamed_on_its_name(monkeypatch):
    monkeypatch.syspath_prepend(write("site/needy.py", "import no_such_package").parent)
    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        registry.load_plugin("needy")


@pytest.mark.slow
def test_a_run_asks_for_its_plugin_to_train_and_never_imports_it(forget, run_here):
    plugin = write("scaled.py", SCALED).absolute()
    command = ["train", *as_arguments(QUICK), "train.objective=scaled", "--data", "corpus.txt"]
    command += ["--out", "run", "--devices", "1"]
    status, shown, _ = run_here("--plugin", plugin, *command, "--stop-at", "3")
    assert not status and f"--plugin {plugin}" in shown
    plain = train_quickly("plain").path
    assert column("run", "loss")[0] == column(plain, "loss")[0]
    assert column("run", "gradient_norm")[0] == pytest.approx(2 * column(plain, "gradient_norm")[0])
    [record] = json.loads(Path("run/config.json").read_text())["plugins"]
    assert (record["plugin"], record["name"]) == ("scaled.py", "scaled")

    forget()
    Path("imported").unlink()
    for refused in (command, ["train", "--branch", "run/checkpoints/3", "--out", "branch"]):
        status, _, said = run_here(*refused)
        assert status == 2 and "needs the objective scaled from the plug-in scaled.py" in said
    for allowed in (["sample", "run", "a"], ["report", "run"], ["export", "run", "exported"]):
        assert not run_here(*allowed)[0]
    card = Path("exported/README.md").read_text()
    assert "the plug-in's objective `scaled`" in card and "nats a token" not in card
    assert resolve_run(None, "corpus.txt", "next", "run", {}).config.train.objective == "causal"
    assert not Path("imported").exists()

    write(plugin, SCALED + "# edited\n")
    status, _, said = run_here(*command, "train.scaled.factor=5", "--plugin", plugin)
    assert status == 2 and "train.scaled.factor was 2.0 and is now 5.0" in said
    status, _, said = run_here(*command, "--plugin", plugin)
    assert not status and "may have changed since" in said and len(column("run", "loss")) == 6
    assert "may have changed since" in run_here(*command, "--plugin", plugin)[2]

    forget()
    shutil.rmtree(os.environ["LM_CACHE"])  # Only the plug-in can now tell what the run has seen.
    for refused in (
        ["score", "run", "corpus.txt"],
        ["train", "--init", "run", "--data", write("more.txt", prose(900, 1)), "train.steps=1"],
    ):
        status, _, said = run_here(*refused)
        assert status == 2 and "needs the objective scaled" in said


@pytest.mark.slow
def test_an_optimizer_follows_its_formula_and_resumes():
    registry.load_plugin(
        str(write("lion.py", OPTIMIZER.format("optax.lion(0.01, weight_decay=0)")))
    )
    settings = {"optimizer__name": "mine", "model__zero_init": False, "optimizer__schedule": "wsd"}
    settings |= {"optimizer__decay_fraction": 0, "optimizer__warmup_steps": 0}
    train_quickly(stop_at=1, **settings)
    before = saved("run")[1]["parameters"]["blocks.0.feed_forward.up.kernel"]
    train_quickly(stop_at=2, **settings)
    groups = saved("run")[1]
    moved = groups["parameters"]["blocks.0.feed_forward.up.kernel"] - before
    np.testing.assert_allclose(abs(moved), 0.01, rtol=1e-4)  # Lion moves by the sign alone.
    assert "nu.blocks.0.feed_forward.up.kernel" not in groups["optimizer"]
    train_quickly(**settings)
    assert column("run", "loss") == column(train_quickly("whole", **settings).path, "loss")


@pytest.mark.parametrize(
    "transformation",
    [
        "optax.adagrad(0.01)",  # It starts at 0.1.
        "optax.adafactor(0.01, min_dim_size_to_factor=2)",  # It keeps rows and columns.
        "optax.chain(optax.trace(0.9), optax.trace(0.5))",  # Both would have one name.
    ],
)
def test_an_optimizer_whose_state_cannot_be_stored_is_refused(transformation):
    registry.load_plugin(str(write("mine.py", OPTIMIZER.format(transformation))))
    with pytest.raises(lm.UserError, match="cannot store the state of the optimizer mine"):
        train_quickly(optimizer__name="mine")
    assert not Path("run").exists()


def test_a_setting_that_is_a_table_is_refused_before_any_work():
    code = SCALED.replace("factor: float = 2.0", "factor: dict = {'a': 1}")
    registry.load_plugin(str(write("scaled.py", code)))
    with pytest.raises(lm.UserError, match=r"train\.scaled\.factor is a table"):
        resolved(train__objective="scaled")


def test_a_notebooks_cell_is_new_code_each_time_and_is_never_run_by_another_process():
    hashes = set()
    for _ in range(2):
        exec(SCALED, {"__name__": "__main__"})
        hashes.add(OBJECTIVES.code_of("scaled"))
    assert len(hashes) == 2
    with pytest.raises(lm.UserError, match="Move it to a file of its own"):
        registry.plugins_to_load(resolved(train__objective="scaled"))


def test_another_process_imports_a_module_by_its_name(monkeypatch):
    site = write("site/lm_test_package/scaled.py", SCALED).parents[1].resolve()
    monkeypatch.syspath_prepend(site)
    registry.load_plugin("lm_test_package.scaled")
    config = resolved(train__objective="scaled")
    assert registry.plugins_to_load(config) == [("lm_test_package.scaled", str(site))]


FREEZING = """
from lm import plugin

@plugin.objective("freezing")
class Freezing(plugin.Causal):
    def trains(self, parameter):
        return parameter.endswith({!r})
"""


def adapt(base, out="run", stop_at=None, **settings):
    overrides = {"train.objective": "freezing", "lora.rank": 2, "train.steps": 4} | settings
    overrides |= {"optimizer.learning_rate": 0.01, "optimizer.warmup_steps": 0}
    return lm.train(
        init=base, data="new.txt", out=out, overrides=overrides, stop_at=stop_at, devices=1
    )


@pytest.mark.slow
def test_frozen_adapters_are_saved_and_merged(trained_run):
    registry.load_plugin(str(write("freezing.py", FREEZING.format("lora_b"))))
    write("new.txt", prose(2000, seed=5).upper())
    adapt(trained_run, stop_at=2)
    run = adapt(trained_run)
    assert lm.score(run.path)["loss"] == pytest.approx(run.val_loss, abs=1e-4)


def test_lora_refuses_to_train_its_base_or_to_ignore_an_optimizer(trained_run):
    registry.load_plugin(str(write("freezing.py", FREEZING.format(("lora_b", "scale")))))
    write("new.txt", prose(2000, seed=5).upper())
    with pytest.raises(lm.UserError, match="LoRA keeps its base as it is"):
        adapt(trained_run)
    with pytest.raises(lm.UserError, match="which LoRA freezes"):
        adapt(trained_run, **{"optimizer.name": "muon"})


LAYER = """
import jax.numpy as jnp
from lm import plugin

@plugin.feed_forward("mine")
class Mine(plugin.FeedForward):
    def __init__(self, config, dtype):
        self.{name} = plugin.linear(config.width, config.width, plugin.TO_STREAM, dtype)

    def transform(self, x, sequences):
        return self.{name}({formula})
"""


@pytest.mark.parametrize("formula", ["x + jnp.roll(x, -1, axis=0)", "x - x.mean(axis=0)"])
def test_a_layer_that_sees_other_tokens_is_refused(formula):
    registry.load_plugin(str(write("mine.py", LAYER.format(name="down", formula=formula))))
    with pytest.raises(lm.UserError, match="depend on other tokens"):
        train_quickly(model__feed_forward="mine")


@pytest.mark.slow
def test_a_layers_new_parameters_are_not_taken_for_damage(forget):
    registry.load_plugin(str(write("mine.py", LAYER.format(name="down", formula="x"))))
    train_quickly(stop_at=1, model__feed_forward="mine", train__scan=True)
    assert lm.load("run").parameter_count
    forget()
    registry.load_plugin(str(write("mine.py", LAYER.format(name="renamed", formula="x"))))
    for use in (lambda: lm.load("run"), lambda: train_quickly(model__feed_forward="mine")):
        with pytest.raises(lm.UserError, match="The plug-in now makes other parameters"):
            use()


OWN_LOSS = """
from lm import plugin

@plugin.objective("own")
class Own(plugin.Causal):
    def summed_loss(self, model, batch, dropout):
        total = model.hidden_states(batch["inputs"], plugin.Mask(causal=True), dropout).sum()
        return {}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("result", "message"),
    [("total", "must return Loss"), ("plugin.Loss(total, total)", "would ignore train.z_loss")],
)
def test_a_loss_must_be_whole_and_must_honour_its_settings(result, message):
    registry.load_plugin(str(write("own.py", OWN_LOSS.format(result))))
    with pytest.raises(lm.UserError, match=message):
        train_quickly(train__objective="own", train__z_loss=0.1)
