"""Timing the training step of a 124M model on all devices."""

import time
from collections import deque

import numpy as np

from lm.checking.measures import Finding, Gap, Inapplicable, Speed
from lm.checking.rig import GPT2_IDS, Rig
from lm.checking.steps import random_batch
from lm.config.schema import Config
from lm.objectives.settings import load_config
from lm.planning.flops import flops_per_token
from lm.planning.layout import fits
from lm.runtime.devices import peak_flops, true_precision
from lm.training.compilation.lowering import build_parallel, compile_to_fit
from lm.training.parallel.base import ParallelStep
from lm.training.step import StepMetrics, train_step

# A device's sequences and their length, so that a step takes a few seconds at most.
ON_A_CPU = (2, 256)
ON_A_FAST_CARD = (64, 1024)  # as the preset has on each of eight
ON_OTHER_CARDS = (8, 1024)  # which may be as slow as a T4
FAST_FLOPS = 50e12
WARM_UP_STEPS = 2
FEWEST_STEPS, MOST_STEPS = 5, 30
SECONDS = 5
# The batch has 256 of the vocabulary's ids, which a working step learns at once.
MOST_LOSS_LEFT = 0.99
DOES_NOT_FIT = "it does not fit in memory"


def check_speed(rig: Rig, preset: str = "gpt2-124m") -> Finding:
    config = _config(rig, preset)
    layout = rig.layout(config, len(rig.devices))
    if not fits(config, layout):
        raise Inapplicable(DOES_NOT_FIT)
    parallel = build_parallel(config, layout)
    state = parallel.start()
    step = compile_to_fit(ParallelStep(train_step, parallel), state)
    layout, batch = step.parallel.layout, random_batch(step.parallel, seed=0)

    # As in training, an accelerator has its next step before the last one's loss is read.
    queued: deque[StepMetrics] = deque()
    losses: list[float] = []
    ends: list[float] = []
    with true_precision(layout.dtype, layout.platform):
        for number in range(1, MOST_STEPS + 1):
            state, metrics, _ = step(state, batch, number)
            queued.append(metrics)
            if len(queued) > layout.steps_ahead:
                losses.append(_loss_of(queued.popleft()))
                ends.append(time.perf_counter())
            if len(ends) >= FEWEST_STEPS and ends[-1] - ends[0] > SECONDS:
                break
    losses += map(_loss_of, queued)

    speed = config.tokens_per_step / float(np.median(np.diff(ends[WARM_UP_STEPS - 1 :])))
    peak = peak_flops(layout.devices, layout.dtype)
    mfu = speed * flops_per_token(config) / peak if peak else None
    left = losses[-1] / losses[0] if np.isfinite(losses).all() else np.nan
    batch_shape = f"{config.batch_rows} x {config.sequence_length}"
    return Finding(
        f"{batch_shape} in {layout.dtype}, with {layout.attention} attention",
        [Gap("last loss over first", left, MOST_LOSS_LEFT)],
        Speed(speed, mfu),
    )


def _config(rig: Rig, preset: str) -> Config:
    own = {"model.vocab_size": GPT2_IDS, "optimizer.warmup_steps": 0}
    layout = rig.layout(load_config(preset, {**own, **rig.settings}))
    if layout.platform == "cpu":
        rows, length = ON_A_CPU
    else:
        peak = peak_flops(layout.devices, layout.dtype) or 0  # of one device
        rows, length = ON_A_FAST_CARD if peak > FAST_FLOPS else ON_OTHER_CARDS
    own |= {"train.batch_size": rows * len(rig.devices), "train.sequence_length": length}
    return load_config(preset, {**own, **rig.settings})


def _loss_of(metrics: StepMetrics) -> float:
    """NaN for a step that was skipped."""
    return float(metrics.loss) if metrics.applied else np.nan
