"""What every plug-in that changes the model must do, whatever its formula."""

from pathlib import Path

import jax
import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.model.layers import NO_DROPOUT
from lm.model.masks import CAUSAL
from lm.training.forward import TrainingForward
from tests.helpers import QUICK, as_arguments, column, make_parallel, saved


def logits_in_training(model, parameters, ids, precision):
    """As the step computes them. In bfloat16, that is with the norms folded."""
    context = make_parallel(Config(model=model).changed({"train.precision": precision})).context

    def logits(parameters):
        forward = TrainingForward(context, parameters)
        return forward.logits(forward.hidden_states(ids, CAUSAL, NO_DROPOUT))

    return np.asarray(jax.jit(logits)(parameters))


def check_life_of_a_run(plugin, settings, run_here, forget):
    """It trains, resumes exactly, scores and samples, and nothing runs it without the plug-in."""
    overrides = QUICK | {"train.steps": 12, "model.dropout": 0.1} | settings
    train = ["train", *as_arguments(overrides), "--data", "corpus.txt", "--devices", "1", "--out"]
    for arguments in (["whole"], ["run", "--stop-at", "5"], ["run"]):
        status, _, said = run_here("--plugin", plugin, *train, *arguments)
        assert not status, said
    losses = column("run", "loss")
    assert losses == column("whole", "loss") and losses[-1] < losses[0] - 0.5
    np.testing.assert_equal(saved("run"), saved("whole"))

    assert lm.score("run")["loss"] == pytest.approx(column("run", "val_loss")[-1], abs=1e-4)
    status, shown, _ = run_here("--plugin", plugin, "sample", "run", "the cat")
    assert not status and "the cat" in shown

    chooser = next(iter(settings))
    status, _, said = run_here("--plugin", plugin, "export", "run", "exported")
    assert status == 2 and chooser in said and not Path("exported").exists()

    forget()
    tune = ["train", "--init", "run", "--data", "corpus.txt", "--out", "tuned"]
    for command in ([*train, "run"], ["sample", "run", "a"], ["score", "run"], tune):
        status, _, said = run_here(*command)
        assert status == 2 and f"from the plug-in {Path(plugin).name}" in said
