"""The type in which a run multiplies, and why."""

from typing import NamedTuple

import jax.numpy as jnp

from lm.config.schema import Config
from lm.runtime import machine
from lm.runtime.devices import Device, compute_dtype

# In a narrower model, a CPU spends on rounding the operands what it gains in the matmuls.
NARROWEST_TO_GAIN = 128
# A large head makes up for that, down to half the width, since most of the work is then there.
LARGE_VOCABULARY = 4096


class Float32Reasons(NamedTuple):
    """What else keeps `auto` in float32 on CPUs, besides the model and this host's processor."""

    run_began_in_it: bool = False
    another_host_needs_it: bool = False


NO_REASONS = Float32Reasons()


def choose_precision(
    config: Config, device: Device, reasons: Float32Reasons
) -> tuple[jnp.dtype, str]:
    asked = config.train.precision
    if asked != "auto":
        return compute_dtype(asked, device), "train.precision asks for it"
    if config.train.init and config.model.safe_precision(asked) == "float32":
        return jnp.dtype("float32"), "bfloat16 would change this model's results too much"
    if device.platform != "cpu":
        return compute_dtype(asked, device), "this device multiplies fastest in it"
    if reason := _why_not_bfloat16(config, reasons):
        return jnp.dtype("float32"), reason
    return jnp.dtype("bfloat16"), "this CPU has instructions for it"


def _why_not_bfloat16(config: Config, reasons: Float32Reasons) -> str | None:
    if not machine.cpu_gains_from_bfloat16():
        return "lm knows of no fast bfloat16 instructions in this CPU"
    if reasons.another_host_needs_it:
        return "another host's CPU has no fast bfloat16 instructions"
    has_large_head = (config.model.vocab_size or 0) >= LARGE_VOCABULARY
    if config.model.width < (NARROWEST_TO_GAIN // 2 if has_large_head else NARROWEST_TO_GAIN):
        return "so narrow a model gains nothing from bfloat16"
    return "the run began in it" if reasons.run_began_in_it else None
