"""What every objective must do. One that is registered, here or in examples/, gets these tests."""

from pathlib import Path

import numpy as np
import pytest

import lm
from lm.config.presets import presets, read_config
from lm.exchange.models import find_model
from lm.objectives import OBJECTIVES
from lm.runs.folder import RunFolder
from tests.helpers import (
    QUICK,
    ROOT,
    column,
    import_plugin,
    prose,
    reviews,
    saved,
    write,
    write_pairs,
    write_rows,
)

for example in sorted(ROOT.glob("examples/*.py")):
    if "plugin.objective(" in example.read_text("utf-8"):
        import_plugin(example)

pytestmark = [pytest.mark.parametrize("name", list(OBJECTIVES)), pytest.mark.slow]
SMALL = QUICK | {"model.context": 64, "train.steps": 4, "optimizer.warmup_steps": 1}
SMALL |= {"train.sequence_length": 64, "model.dropout": 0.1, "train.eval_every": 2}


def corpora():
    """One of each form. A new example format adds its own."""
    rows = [
        {"prompt": f"{n}: {prose(2, n)}", "chosen": prose(2, n + 1), "rejected": prose(3, n + 2)}
        for n in range(60)
    ]
    labelled = {"data.column": "review", "data.label": "mood"}
    yield {"data.sources": str(write("text.txt", prose(2000)))}
    yield {"data.pairs": write_pairs(100), "data.sources": ()}
    yield {"data.sources": str(write_rows("reviews.jsonl", reviews(100)))} | labelled
    yield {"data.sources": str(write_rows("preferences.jsonl", rows)), "data.prompt": "{prompt}"}


def preset_for(name):
    """The smallest that trains such a model from the start."""
    objective = OBJECTIVES[name].kind.objective
    configs = {preset: read_config(preset) for preset in presets()}
    fitting = [
        preset
        for preset, config in configs.items()
        if config.train.objective == objective and config.train.init is None
    ]
    return min(fitting, key=lambda preset: configs[preset].model.width, default="tiny")


@pytest.fixture
def settings(name):
    """With the first corpus that the objective accepts."""
    refusals = []
    for corpus in corpora():
        chosen = SMALL | corpus | {"train.objective": name}
        try:
            lm.plan(preset_for(name), overrides=chosen)
        except lm.UserError as error:
            refusals.append(str(error))
        else:
            return chosen
    pytest.fail(f"{name} takes none of the corpora: {refusals}")


def train(name, settings, out, devices=1, **options):
    return lm.train(preset_for(name), overrides=settings, out=out, devices=devices, **options)


def test_it_trains_as_planned_resumes_and_branches_exactly_and_exports(name, settings):
    whole = train(name, settings, "whole")
    losses = column("whole", "loss")
    assert len(losses) == 4 and np.isfinite([*losses, whole.val_loss]).all()
    assert min(column("whole", "gradient_norm")) > 0

    train(name, settings, "parts", stop_at=1)
    branch = lm.train(branch="parts/checkpoints/1", out="branch", devices=1)
    assert branch.val_loss == whole.val_loss
    resumed = train(name, settings, "parts")
    assert (column("parts", "loss"), resumed.val_loss) == (losses, whole.val_loss)
    np.testing.assert_equal(saved("parts"), saved("whole"))

    figures = lm.plan(preset_for(name), overrides=settings, out="whole", devices=1).figures
    parameters = saved("whole")[1]["parameters"]
    assert figures["parameters"] == sum(array.size for array in parameters.values())
    assert figures["tokens"] == 4 * RunFolder(Path("whole")).config().tokens_per_step

    exported = find_model(lm.export("whole", "exported"))
    assert exported.config.labels == find_model("whole").config.labels
    name_of_a_matrix = "blocks.0.feed_forward.down.kernel"
    np.testing.assert_array_equal(
        exported.read_parameters()[name_of_a_matrix], parameters[name_of_a_matrix]
    )


def test_a_mesh_and_micro_batches_give_the_same_losses(name, settings):
    plain = train(name, settings, "plain")
    mesh = {"parallel.mode": "mesh", "parallel.tensor": 2, "train.microbatches": 2}
    split = train(name, settings | mesh | {"train.scan": True}, "mesh", devices=4)
    for metric in ("loss", "gradient_norm"):
        np.testing.assert_allclose(column("mesh", metric), column("plain", metric), rtol=2e-3)
    assert split.val_loss == pytest.approx(plain.val_loss, rel=2e-3)


@pytest.mark.both_jaxes
def test_bfloat16_on_a_cpu_gives_nearly_the_same_losses(name, settings):
    settings |= {"model.context": 128, "train.sequence_length": 128, "model.dropout": 0}
    settings |= {"train.batch_size": 8, "train.eval_every": 0}
    train(name, settings | {"train.attention": "plain"}, "exact")
    # A mesh gives each of its devices thinner matrices than the program shows.
    rounded = settings | {"train.precision": "bfloat16", "parallel.mode": "mesh"}
    train(name, rounded, "rounded", devices=4)
    assert column("rounded", "gradient_norm") != column("exact", "gradient_norm")
    for metric, tolerance in (("loss", 5e-3), ("gradient_norm", 5e-2)):
        np.testing.assert_allclose(column("rounded", metric), column("exact", metric), tolerance)


def test_it_can_be_planned_for_a_pod(name, settings):
    here = lm.plan(preset_for(name), overrides=settings, devices=1).figures
    pod = lm.plan(preset_for(name), overrides=settings, hardware="v5e-8").figures
    assert pod["devices"] == 8 and pod["fits"] and pod["hours"] > 0
    assert (pod["parameters"], pod["flops"]) == (here["parameters"], here["flops"])
