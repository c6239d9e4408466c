"""Faster ways to compute `attention.attend`, a file each.

A kernel honours the mask, dropout and similarity that it is given, or refuses them.
"""

import jax.numpy as jnp

from lm.config.geometry import Geometry
from lm.config.schema import Config
from lm.errors import UserError
from lm.model.attention import Attend, attend
from lm.model.kernels import blocked, cudnn, splash
from lm.runtime.devices import Device

# A fused kernel's module has `attend`; `needs`, which says when it can be used; and `notes`, which
# tell the plan how it applies the run's mask.
FUSED = {"blocked": blocked, "cudnn": cudnn, "splash": splash}
BY_PLATFORM = {"cpu": "blocked", "gpu": "cudnn", "tpu": "splash"}


def find_kernel(name: str) -> Attend:
    return attend if name == "plain" else FUSED[name].attend


def choose_kernel(
    config: Config, geometry: Geometry, device: Device, dtype: jnp.dtype
) -> tuple[str, str]:
    """The name of the kernel to train with, and why."""
    wanted = config.train.attention
    if wanted == "plain":
        return wanted, "train.attention asks for it"
    name = BY_PLATFORM.get(device.platform) if wanted == "auto" else wanted
    if name is None:
        return "plain", "this kind of device has no fused kernel"
    needs = FUSED[name].needs(config, geometry, device, dtype)
    needs["model.attention_dropout to be 0"] = config.model.attention_dropout_rate == 0
    needs["model.similarity to be scaled_dot"] = config.model.similarity == "scaled_dot"
    needs["positions that are not relative"] = config.model.positions != "relative"
    unmet = next((need for need, met in needs.items() if not met), None)
    if unmet is None:
        reasons = ["the shapes and types allow it", *FUSED[name].notes(config, geometry)]
        return name, "; ".join(reasons)
    if wanted != "auto":
        raise UserError(f"train.attention is {name}, which needs {unmet}. Set it to auto.")
    return "plain", f"{name} needs {unmet}"
