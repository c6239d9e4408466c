"""Checking a layout against the compiled step's own count of memory."""

from collections.abc import Callable
from dataclasses import replace

import jax

from lm.config import Config
from lm.devices import true_precision
from lm.errors import UserError, log
from lm.training.layout import Layout, fits, smaller_layout
from lm.training.mesh import Meshed
from lm.training.parallel import Parallel, TokenBytes
from lm.training.pmap import Pmap
from lm.training.step import TrainState


def build_parallel(config: Config, layout: Layout, token_bytes: TokenBytes) -> Parallel:
    return (Meshed if config.parallel.mode == "mesh" else Pmap)(config, layout, token_bytes)


def compile_step(parallel: Parallel, state: TrainState | None = None) -> jax.stages.Compiled | None:
    """None if the compiler finds that it cannot fit, as a TPU's does."""
    try:
        with true_precision(parallel.layout.dtype, parallel.layout.platform):
            return parallel.lower(state).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


def counted_bytes(compiled: jax.stages.Compiled) -> int:
    """A device's. The results take the place of the donated arguments."""
    counts = compiled.memory_analysis()
    parts = ("argument", "temp", "generated_code")
    return sum(getattr(counts, f"{part}_size_in_bytes", 0) for part in parts)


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
            advice = "Raise train.microbatches" if layout.rows > 1 else "Use more devices"
            raise UserError(
                f"The compiler finds that a step does not fit in a device's memory. {advice}, or "
                "choose a smaller model."
            )
        log.info(
            "The compiled step does not fit as %s, so it tries %s.", layout.pieces, smaller.pieces
        )
        layout = smaller
