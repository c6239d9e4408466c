"""The values that parameters start from. NumPy draws them, so nothing has to be compiled."""

import math
from collections.abc import Container, Iterator

import numpy as np
from jaxtyping import Float

from lm.config.model import ModelConfig
from lm.model.parameters import parameter_shapes

GPT2_STD = 0.02


def initial_parameters(config: ModelConfig, seed: int) -> dict[str, Float[np.ndarray, "..."]]:
    return dict(draw_parameters(config, seed))


def draw_parameters(
    config: ModelConfig, seed: int, but: Container[str] = ()
) -> Iterator[tuple[str, Float[np.ndarray, "..."]]]:
    """One at a time, so that a host can keep just its own shard of each."""
    random = np.random.default_rng(seed)

    def start(name: str, shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
        if name.endswith(".scale"):
            return np.ones(shape, np.float32)
        if name.endswith(".bilinear"):  # so that q'Wk starts as the scaled dot product
            return np.tile(
                np.eye(shape[-1], dtype=np.float32) * shape[-1] ** -0.5, (shape[0], 1, 1)
            )
        if std := _deviation(config, name, shape):
            return std * random.standard_normal(shape, np.float32)
        return np.zeros(shape, np.float32)

    shapes = sorted(parameter_shapes(config).items())
    return ((name, start(name, shape)) for name, shape in shapes if name not in but)


def _deviation(config: ModelConfig, name: str, shape: tuple[int, ...]) -> float:
    if name.endswith("bias"):
        return 0
    layer = name.split(".")[-2]
    if layer == "head" and config.head_std is not None:
        return config.head_std
    if layer == "similarity":
        return 1 / math.sqrt(shape[-1])
    if layer in ("relative", "types", "labels", "pooler"):
        return GPT2_STD
    if layer in ("tokens", "blank") and config.scale_embeddings:
        return 1 / math.sqrt(shape[-1])
    if layer in ("tokens", "blank", "positions"):
        # A table that also makes the logits must start small. Others match the sinusoids' size.
        is_large = config.zero_init or config.positions.startswith("sinusoidal")
        return 1 if is_large and not config.tied_head else GPT2_STD
    if config.zero_init:
        # Each block starts as the identity, so training needs no warm-up.
        return 0 if layer in ("output", "down", "head") else 1 / math.sqrt(3 * shape[0])
    # GPT-2 shrinks what joins the residual stream, so that depth does not inflate it.
    return GPT2_STD / math.sqrt(2 * config.layers) if layer in ("output", "down") else GPT2_STD
