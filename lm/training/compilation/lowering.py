"""From settings and devices to a lowered step, and from the compiled step to its memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from lm.config.schema import Config
from lm.errors import UserError, log
from lm.model.lora import adapter_shapes
from lm.model.parameters import parameter_shapes
from lm.model.stacking import stack_layers
from lm.objectives import objective_of
from lm.planning.description import describe_memory, memory_advice
from lm.planning.layout import Layout, fits, smaller_layout
from lm.runtime import hosts
from lm.runtime.devices import true_precision
from lm.runtime.progress import Activity
from lm.training.parallel.base import Parallel, ParallelStep
from lm.training.parallel.mesh import Meshed
from lm.training.parallel.pmap import Pmap
from lm.training.state import TrainState
from lm.training.step import initial_state, train_step


def build_parallel(config: Config, layout: Layout) -> Parallel:
    objective, shapes = objective_of(config), parameter_shapes(config.model)
    shapes |= adapter_shapes(config.model, config.lora)
    arrays: Any = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    if layout.scan:
        arrays = stack_layers(arrays, lambda of: of[0].update(shape=(len(of), *of[0].shape)))
    abstract_state = jax.eval_shape(partial(initial_state, objective), arrays)
    return (Meshed if config.parallel.mode == "mesh" else Pmap)(objective, layout, abstract_state)


def lower_step(config: Config, layout: Layout) -> jax.stages.Lowered:
    """The step that training would run. Nothing is allocated, and no device need be attached."""
    return _lower(ParallelStep(train_step, build_parallel(config, layout)), None)


def _lower(step: ParallelStep, state: TrainState | None) -> jax.stages.Lowered:
    with true_precision(step.parallel.layout.dtype, step.parallel.layout.platform):
        return step.transformed.lower(*step.arguments(state))  # type: ignore[no-any-return]


def compile_step(lowered: jax.stages.Lowered, keep_hlo: bool = False) -> tuple[int | None, str]:
    """Its bytes on a device, or None if the compiler finds it too large; and its HLO."""
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None, ""
    counts = compiled.memory_analysis()
    parts = ("argument", "temp", "generated_code")  # Results replace the donated arguments.
    total = sum(getattr(counts, f"{part}_size_in_bytes", 0) for part in parts)
    return total, (keep_hlo and compiled.as_text()) or ""


def fit_to_compiler(
    config: Config, layout: Layout, count: Callable[[Layout], int | None]
) -> Layout:
    """Steps down until the step fits. `count` compiles one, and gives its bytes if it can."""
    while True:
        layout = replace(layout, compiled_bytes=(counted := count(layout)))
        if counted is not None and fits(config, layout):
            return layout
        if (smaller := smaller_layout(config, layout)) is None:
            if counted is not None:
                return layout
            can_shrink = layout.microbatch_size > 1
            advice = "Raise train.microbatches" if can_shrink else "Use more devices"
            raise UserError(
                f"The compiler finds that a step does not fit in a device's memory. {advice}, or "
                "choose a smaller model."
            )
        tried = (layout.microbatching, smaller.microbatching)
        log.info("The compiled step does not fit as %s, so it tries %s.", *tried)
        layout = smaller


def compile_to_fit(step: ParallelStep, state: TrainState) -> ParallelStep:
    """An estimate chose the micro-batches, and the compiler has the last word, on every host."""
    config, planned = step.parallel.config, step.parallel.layout

    def count(layout: Layout) -> int | None:
        nonlocal step
        if layout != planned:
            step = build_parallel(config, layout).step(step.function)
        with Activity("compiling"):
            counted, _ = compile_step(_lower(step, state))  # The first call finds it compiled.
        kilobytes = hosts.gather(-1 if counted is None else counted >> 10)
        return int(kilobytes.max()) << 10 if kilobytes.min() >= 0 else None

    layout = fit_to_compiler(config, planned, count)
    if layout.platform != "cpu" or layout.microbatching != planned.microbatching:
        log.info("%s", describe_memory(config, layout))
    if not fits(config, layout):
        log.warning("Warning: %s", memory_advice(config, layout))
    return step
