"""Whole training steps: as planned against plain, on all devices against one, and over a save."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from lm.checking.measures import Finding, Gap, Inapplicable, limit_of, relative_error
from lm.checking.rig import PLAIN, ROWS, Rig, random_weights
from lm.config.schema import Config
from lm.data.batches import Batch
from lm.errors import some
from lm.model.parameters import FLOAT32
from lm.runs.checkpoints import Arrays
from lm.runs.folder import RunFolder
from lm.runtime.devices import true_precision
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.compilation.lowering import build_parallel
from lm.training.control.saver import Saver
from lm.training.parallel.base import Parallel, ParallelStep
from lm.training.state import TrainState
from lm.training.step import train_step

STEPS = 3
MICROBATCHES = 2  # on each of all the devices
LOSS_ROUNDINGS = 2
GRADIENT_ROUNDINGS = 16
UPDATE_ROUNDINGS = 48
OPTIMIZER = {
    "optimizer.clip_norm": 0,  # which would hide a gradient of the wrong size
    # Otherwise Adam's first update is the gradient's sign, which rounding flips where it is small.
    "optimizer.epsilon": 1e-3,
    "optimizer.embedding_multiplier": 1,
}


class FewSteps(NamedTuple):
    losses: Float[np.ndarray, " steps"]
    gradients: Arrays  # of the first step, times a constant
    updates: Arrays  # of all steps together


def check_precision(rig: Rig) -> Finding:
    """The steps run even with nothing to compare, to prove that a remedy lets them run."""
    config = _config(rig)
    layout, planned = rig.layout(config), _train(rig, config, devices=1)
    if layout.dtype == FLOAT32:
        raise Inapplicable("training is in float32 here")
    plain = _train(rig, config.changed(PLAIN), devices=1)
    path = f"{STEPS} steps with {layout.attention} attention"
    return Finding(path, _gaps(planned, plain, layout.dtype))


def check_devices(rig: Rig) -> Finding:
    config, count = _config(rig), len(rig.devices)
    on_one = _train(rig, config, devices=1)
    if count == 1:
        raise Inapplicable("there is only one device")
    gaps = _gaps(_train(rig, config, count), on_one, rig.layout(config).dtype)
    return Finding(f"{STEPS} steps on {count} devices", gaps)


def check_checkpoint(rig: Rig) -> Finding:
    """As in training, the next step overwrites the state while it is being saved."""
    step = _step(rig, _config(rig), len(rig.devices))
    parallel, config = step.parallel, step.parallel.config
    state, _ = _advance(step, parallel.start(random_weights(config.model)), 1)
    saved = parallel.fetch(state)
    with tempfile.TemporaryDirectory(prefix="lm-check-") as folder:
        run = RunFolder(Path(folder))
        run.create(config, byte_tokenizer(), {})
        with Saver(run, config.checkpoint, None, lambda: None) as saver:
            saver.save(1, parallel.saved_groups(state))
            _, uninterrupted = _advance(step, state, 2)
        groups = run.checkpoints().load(1, parallel.saved_group_names, parallel.saved_placement)
    state = parallel.state_of(groups)
    restored = parallel.fetch(state)
    _, resumed = _advance(step, state, 2)

    changed = sum(
        not np.array_equal(array, restored[group][name])
        for group, arrays in saved.items()
        for name, array in arrays.items()
    )
    limit = limit_of(LOSS_ROUNDINGS, parallel.layout.dtype)
    gaps = [
        Gap("changed arrays", changed, 0),
        Gap("the next loss", relative_error(resumed, uninterrupted), limit),
    ]
    return Finding(f"saved and restored on {some(len(rig.devices), 'device')}", gaps)


def random_batch(parallel: Parallel, seed: int) -> Batch:
    """Random bytes. A tenth are not scored, so that no two rows weigh the same."""
    rows, random = parallel.config.batch_rows, np.random.default_rng(seed)
    batch = parallel.context.objective.empty_batch(rows)
    shape = batch["inputs"].shape
    batch["inputs"][:], batch["targets"][:] = random.integers(256, size=(2, *shape))
    batch["loss_mask"][:] = random.random(shape) < 0.9
    batch["text_bytes"][:] = batch["loss_mask"].sum(axis=1)
    return parallel.split(batch | {"example_index": np.arange(rows, dtype=np.int32)})


def _config(rig: Rig) -> Config:
    return rig.config(OPTIMIZER | {"train.batch_size": len(rig.devices) * MICROBATCHES * ROWS})


def _step(rig: Rig, config: Config, devices: int) -> ParallelStep:
    """A micro-batch has one shape on any number of devices, so a GPU tunes its kernels once."""
    key = config.model_dump_json(), devices
    if key not in rig.steps:
        config = config.changed({"train.microbatches": config.batch_rows // (devices * ROWS)})
        parallel = build_parallel(config, rig.layout(config, devices))
        rig.steps[key] = ParallelStep(train_step, parallel)
    return rig.steps[key]


def _advance(step: ParallelStep, state: TrainState, number: int) -> tuple[TrainState, float]:
    layout = step.parallel.layout
    with true_precision(layout.dtype, layout.platform):
        state, metrics, _ = step(state, random_batch(step.parallel, seed=number), number)
    if not metrics.applied:
        raise FloatingPointError(f"Step {number} had a loss or a gradient that is not finite.")
    return state, float(metrics.loss)


def _train(rig: Rig, config: Config, devices: int) -> FewSteps:
    step, start = _step(rig, config, devices), random_weights(config.model)
    state, loss = _advance(step, step.parallel.start(start), 1)
    losses, averages = [loss], step.parallel.fetch(state)["optimizer"]
    for number in range(2, STEPS + 1):
        state, loss = _advance(step, state, number)
        losses.append(loss)
    end = step.parallel.fetch(state, optimizer=False)["parameters"]
    # After one step, a running mean holds only that step's gradient.
    gradients = {name: averages[f"mu.{name}"] for name in start}
    return FewSteps(np.array(losses), gradients, {name: end[name] - start[name] for name in start})


def _gaps(found: FewSteps, expected: FewSteps, dtype: jnp.dtype) -> list[Gap]:
    def of_each(kind: str, ours: Arrays, plain: Arrays, roundings: int) -> list[Gap]:
        limit = limit_of(roundings, dtype)
        errors = {name: relative_error(ours[name].ravel(), plain[name].ravel()) for name in plain}
        return [Gap(f"the {kind} of {name}", error, limit) for name, error in errors.items()]

    loss = relative_error(found.losses, expected.losses)
    return [
        Gap("the losses", loss, limit_of(LOSS_ROUNDINGS, dtype)),
        *of_each("gradient", found.gradients, expected.gradients, GRADIENT_ROUNDINGS),
        *of_each("update", found.updates, expected.updates, UPDATE_ROUNDINGS),
    ]
